//! Keeps each distinct stack once, unnamed, under a small id.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::merge::merge;
use super::own_code::OwnCode;
use crate::analysis::autograd;
use crate::observation::{Fact, Frame, Language, StackId};
use crate::python::{PythonLocation, PythonStack};
use crate::stacks::{Binary, Symbolizer, Unwound};

/// About 40 MiB.
const MAX_STACKS: usize = 80_000;
/// Several times what a large PyTorch job has. A job that generates code could make any number.
const MAX_FRAMES: usize = 200_000;

#[derive(PartialEq, Eq, Hash)]
struct Stack {
    native: Box<[u32]>,
    /// With whether native code called the frame.
    python: Box<[(u32, bool)]>,
    truncated: bool,
    searched: bool,
    /// Set if the Python frames are another thread's: whether the stack is truncated without them.
    borrowed: Option<bool>,
}

#[derive(Default)]
pub struct StackTable {
    /// By the address of the `Binary`, which the value keeps alive.
    native: IndexMap<(usize, u64), Arc<Binary>, FxBuildHasher>,
    python: IndexSet<PythonLocation, FxBuildHasher>,
    stacks: IndexSet<Stack, FxBuildHasher>,
    native_names: HashMap<u32, Vec<Arc<Frame>>>,
    python_names: HashMap<u32, Arc<Frame>>,
    /// The number under which each frame was recorded, by its address in the tables above.
    recorded: HashMap<usize, u32>,
    /// Lower ids were those of earlier tables.
    first_id: u32,
}

impl StackTable {
    /// `None` for a stack without frames, and for a new one once the table is full.
    pub fn intern(&mut self, native: &Unwound, python: &PythonStack) -> Option<StackId> {
        let is_full = self.native.len() + self.python.len() >= MAX_FRAMES;
        let is_known = || {
            native.frames.iter().all(|(binary, address)| {
                self.native
                    .contains_key(&(Arc::as_ptr(binary) as usize, *address))
            }) && python
                .frames
                .iter()
                .all(|frame| self.python.contains(&frame.location))
        };
        if (native.frames.is_empty() && python.frames.is_empty()) || (is_full && !is_known()) {
            return None;
        }
        let mut native_id = |(binary, address): &(&Arc<Binary>, u64)| {
            let entry = self.native.entry((Arc::as_ptr(binary) as usize, *address));
            let index = entry.index();
            entry.or_insert_with(|| Arc::clone(binary));
            index as u32
        };
        let mut python_id = |location: &PythonLocation| {
            self.python
                .get_index_of(location)
                .unwrap_or_else(|| self.python.insert_full(location.clone()).0) as u32
        };
        let stack = Stack {
            native: native.frames.iter().map(&mut native_id).collect(),
            python: python
                .frames
                .iter()
                .map(|frame| (python_id(&frame.location), frame.called_from_native))
                .collect(),
            // Native frames beyond the copied stack are no loss where Python's go on to the root.
            truncated: python.truncated || (python.frames.is_empty() && !native.reached_the_end),
            searched: native.searched,
            borrowed: python.borrowed.then_some(!native.reached_the_end),
        };
        let room = self.stacks.len() < MAX_STACKS;
        let index = if room {
            self.stacks.insert_full(stack).0
        } else {
            self.stacks.get_index_of(&stack)?
        };
        Some(StackId(self.first_id.wrapping_add(index as u32)))
    }

    pub fn len(&self) -> usize {
        self.stacks.len()
    }

    /// Forgets all stacks, but does not use their ids again.
    pub fn clear(&mut self) {
        *self = Self {
            first_id: self.first_id.wrapping_add(self.stacks.len() as u32),
            ..Self::default()
        };
    }

    pub fn is_full(&self) -> bool {
        self.stacks.len() >= MAX_STACKS || self.native.len() + self.python.len() >= MAX_FRAMES
    }

    /// The facts that name a stack: its frames that are new, and then the stack.
    pub fn name(
        &mut self,
        id: StackId,
        symbolizer: &mut Symbolizer,
        own_code: &OwnCode,
    ) -> Vec<Fact> {
        let Some(stack) = self
            .stacks
            .get_index(id.0.wrapping_sub(self.first_id) as usize)
        else {
            return Vec::new();
        };
        for &index in &stack.native {
            self.native_names.entry(index).or_insert_with(|| {
                let ((_, address), binary) = self
                    .native
                    .get_index(index as usize)
                    .expect("indices come from this table");
                let classify = |frame: Frame| {
                    let user_code = own_code.has_native(&binary.path, frame.file.as_deref());
                    Arc::new(Frame { user_code, ..frame })
                };
                symbolizer
                    .frames(binary, *address)
                    .into_iter()
                    .map(classify)
                    .collect()
            });
        }
        let python = stack.python.iter().map(|&(index, called_from_native)| {
            let name = || Arc::new(python_frame(&self.python[index as usize], own_code));
            (
                self.python_names.entry(index).or_insert_with(name).clone(),
                called_from_native,
            )
        });
        let python: Vec<_> = python.collect();
        let native = || {
            stack
                .native
                .iter()
                .flat_map(|index| self.native_names[index].iter().cloned())
        };
        let is_waited_for = || {
            python
                .first()
                .is_some_and(|(frame, _)| autograd::waits_for(frame, native()))
        };
        let (python, truncated) = match stack.borrowed {
            Some(truncated) if !is_waited_for() => (Vec::new(), truncated),
            _ => (python, stack.truncated),
        };
        let (mut facts, mut frames) = (Vec::new(), Vec::new());
        for frame in merge(native(), python, truncated) {
            let next = self.recorded.len() as u32;
            frames.push(
                *self
                    .recorded
                    .entry(Arc::as_ptr(&frame) as usize)
                    .or_insert_with(|| {
                        facts.push(Fact::Frame(Frame::clone(&frame)));
                        next
                    }),
            );
        }
        facts.push(Fact::Stack {
            id,
            frames,
            truncated,
            searched: stack.searched,
        });
        facts
    }
}

fn python_frame(location: &PythonLocation, own_code: &OwnCode) -> Frame {
    Frame {
        language: Language::Python,
        function: location
            .function
            .as_ref()
            .map(|function| function.name.clone()),
        file: location
            .function
            .as_ref()
            .map(|function| function.file.clone()),
        line: location.line,
        module: None,
        user_code: location
            .function
            .as_ref()
            .is_some_and(|function| own_code.has_python(&function.file)),
        offset: None,
    }
}
