//! Keeps each distinct stack once, unnamed, under a small id.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::merge::merge;
use super::{Binary, Symbolizer, Unwound};
use crate::analysis::autograd;
use crate::analysis::site::{NamedStack, is_users_python_code};
use crate::observation::StackId;
use crate::python::{PythonLocation, PythonStack};
use crate::report::{Frame, Language};

/// About 40 MiB.
const MAX_STACKS: usize = 80_000;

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
}

impl StackTable {
    /// `None` for a stack without frames, and for a new one once the table is full.
    pub fn intern(&mut self, native: &Unwound, python: &PythonStack) -> Option<StackId> {
        if native.frames.is_empty() && python.frames.is_empty() {
            return None;
        }
        let mut native_id = |(binary, address): &(&Arc<Binary>, u64)| {
            let entry = self.native.entry((Arc::as_ptr(binary) as usize, *address));
            let index = entry.index();
            entry.or_insert_with(|| Arc::clone(binary));
            index as u32
        };
        let mut python_id = |location: &PythonLocation| {
            self.python.get_index_of(location).unwrap_or_else(|| self.python.insert_full(location.clone()).0) as u32
        };
        let stack = Stack {
            native: native.frames.iter().map(&mut native_id).collect(),
            python: python.frames.iter().map(|frame| (python_id(&frame.location), frame.called_from_native)).collect(),
            // Native frames beyond the copied stack are no loss where Python's go on to the root.
            truncated: python.truncated || (python.frames.is_empty() && !native.reached_the_end),
            searched: native.searched,
            borrowed: python.borrowed.then_some(!native.reached_the_end),
        };
        let room = self.stacks.len() < MAX_STACKS;
        let index = if room { self.stacks.insert_full(stack).0 } else { self.stacks.get_index_of(&stack)? };
        Some(StackId(index as u32))
    }

    pub fn name(
        &self,
        ids: impl IntoIterator<Item = StackId>,
        symbolizer: &mut Symbolizer,
    ) -> HashMap<StackId, NamedStack> {
        let mut native: HashMap<u32, Vec<Arc<Frame>>> = HashMap::new();
        let mut python: HashMap<u32, Arc<Frame>> = HashMap::new();
        let mut name_one = |stack: &Stack| {
            for &id in &stack.native {
                native.entry(id).or_insert_with(|| {
                    let ((_, address), binary) = self.native.get_index(id as usize).expect("ids come from this table");
                    symbolizer.frames(binary, *address).into_iter().map(Arc::new).collect()
                });
            }
            let python = stack.python.iter().map(|&(id, called_from_native)| {
                let frame = python.entry(id).or_insert_with(|| Arc::new(python_frame(&self.python[id as usize])));
                (frame.clone(), called_from_native)
            });
            let python: Vec<_> = python.collect();
            let native = || stack.native.iter().flat_map(|id| native[id].iter().cloned());
            let is_waited_for = || python.first().is_some_and(|(frame, _)| autograd::waits_for(frame, native()));
            let (python, truncated) = match stack.borrowed {
                Some(truncated) if !is_waited_for() => (Vec::new(), truncated),
                _ => (python, stack.truncated),
            };
            NamedStack { searched: stack.searched, ..NamedStack::new(merge(native(), python, truncated), truncated) }
        };
        ids.into_iter().filter_map(|id| Some((id, name_one(self.stacks.get_index(id.0 as usize)?)))).collect()
    }
}

fn python_frame(location: &PythonLocation) -> Frame {
    Frame {
        language: Language::Python,
        function: location.function.as_ref().map(|function| function.name.clone()),
        file: location.function.as_ref().map(|function| function.file.clone()),
        line: location.line,
        module: None,
        user_code: location.function.as_ref().is_some_and(|function| is_users_python_code(&function.file)),
        offset: None,
    }
}
