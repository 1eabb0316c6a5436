//! Where the walk begins, and in which order. The user's code goes first and outer frames before
//! inner ones, so that a container keeps its path from scan to scan, and that path is the user's.

use leakwatch_common::ABSENT;

use super::containers::{self, Entry};
use super::dominators::{NodeId, ROOT};
use super::graph::Origin;
use super::paths::{Binding, NOTHING, Root, Step, TOP};
use super::source::{Freshness, Objects};
use super::types::{LENGTH, Shape};
use super::walk::Walk;
use crate::python::code::string;

const MAX_THREADS: usize = 1024;
const MAX_FRAMES: usize = 1024;
const MAX_FRAMES_IN_ALL: usize = 20_000;
const MAX_NAMES: u64 = 20_000;
const MAX_ENTRIES: u64 = 100_000;
/// CPython 3.14 keeps flags in the low bits of a frame's pointers.
const POINTER_TAG: u64 = 0b11;

struct Module {
    name: String,
    namespace: u64,
    root: Root,
}

struct Frame {
    address: u64,
    code: u64,
    function: String,
    /// How many of the user's functions lie outside it; `None` for a library's frame.
    users_depth: Option<usize>,
}

impl<M: Objects> Walk<'_, M> {
    /// Returns the first node that only a value stack leads to.
    pub fn visit_all(&mut self, is_users: &dyn Fn(&str) -> bool) -> NodeId {
        let (modules, mut frames) = (self.modules(is_users), self.frames(is_users));
        self.running_frames = frames.iter().map(|frame| frame.address).collect();
        frames.sort_by_key(|frame| frame.users_depth.unwrap_or(usize::MAX));
        let (users, others) =
            frames.split_at(frames.partition_point(|frame| frame.users_depth.is_some()));
        for module in modules.iter().filter(|module| module.root == Root::Users) {
            self.add_module(module);
        }
        for alike in users.chunk_by(|outer, inner| outer.users_depth == inner.users_depth) {
            alike
                .iter()
                .for_each(|frame| self.add_frame(frame, Root::Users));
            self.follow();
        }
        self.follow();
        self.memory.require(Freshness::ContentsAndMappings);
        self.follow_into_native_code();
        if self.heap.is_users_only {
            return self.graph.next_node();
        }
        self.fresh_objects = 0;
        self.memory.require(Freshness::Any);
        others
            .iter()
            .for_each(|frame| self.add_frame(frame, Root::Library));
        for module in modules.iter().filter(|module| module.root == Root::Library) {
            self.add_module(module);
        }
        self.follow_into_native_code();

        for index in 0..self.types.all.len() {
            let kind = self.types.all[index].kind.clone();
            let step = self.paths.text(&kind.name);
            self.add(
                Origin {
                    node: ROOT,
                    path: TOP,
                },
                step,
                kind.address,
            );
        }
        self.follow_into_native_code();
        // Last, because a value stack also has stale pointers, which keep nothing alive.
        let first_temporary = self.graph.next_node();
        self.graph.keeps_edges = false;
        for frame in &frames {
            self.add_value_stack(frame);
        }
        // An inventory tells the stale ones by their edges.
        self.graph.keeps_edges = self.notes.is_some();
        self.follow_into_native_code();
        first_temporary
    }

    /// Native blocks and autograd graphs come after the Python objects, so that a
    /// parameter belongs to its model, and not to a loss that was computed from it.
    pub fn follow_into_native_code(&mut self) {
        self.follow();
        while !self.natives.is_empty() || !self.autograd_nodes.is_empty() {
            self.follow_blocks();
            self.follow_graphs();
            self.follow();
        }
    }

    /// Since 3.13 some offsets may move between patch releases, and the interpreter publishes them.
    fn offset(&mut self, fixed: u32, published: u32) -> Option<u32> {
        if fixed == ABSENT {
            self.memory
                .word(self.heap.runtime, published)?
                .try_into()
                .ok()
        } else {
            Some(fixed)
        }
    }

    pub fn is_collector_enabled(&mut self) -> Option<bool> {
        let offsets = self.heap.offsets;
        let base = if offsets.minor == 8 {
            self.heap.runtime
        } else {
            self.heap.interpreter
        };
        let collector = self.offset(offsets.collector, offsets.published_collector)?;
        [false, true]
            .get(self.memory.field::<u32>(
                base.checked_add(collector.into())?,
                offsets.collector_enabled,
            )? as usize)
            .copied()
    }

    /// The entries of `sys.modules`.
    pub fn module_table(&mut self) -> Option<Vec<Entry>> {
        let offset = self.offset(
            self.heap.offsets.interpreter_modules,
            self.heap.offsets.published_modules,
        )?;
        let table = self.memory.word(self.heap.interpreter, offset)?;
        self.entries(table, MAX_ENTRIES)
    }

    pub fn namespace_of(&mut self, module: u64) -> Option<u64> {
        const NAMESPACE: u32 = 16;
        (self.shape(module)? == Shape::Module).then(|| self.memory.word(module, NAMESPACE))?
    }

    /// All count as visited from here on, so that no other path runs through them.
    fn modules(&mut self, is_users: &dyn Fn(&str) -> bool) -> Vec<Module> {
        let (offsets, entries) = (self.heap.offsets, self.module_table().unwrap_or_default());
        let describe = |entry: Entry| {
            let namespace = self.namespace_of(entry.value)?;
            (self.exclude(ROOT, entry.value) && self.exclude(ROOT, namespace)).then_some(())?;
            let name = string(self.memory, offsets, entry.key)?;
            let file = containers::look_up(self.memory, offsets, namespace, "__file__")
                .and_then(|file| string(self.memory, offsets, file));
            let is_users = name == "__main__" || file.is_some_and(|file| is_users(&file));
            Some(Module {
                name,
                namespace,
                root: if is_users { Root::Users } else { Root::Library },
            })
        };
        entries.into_iter().filter_map(describe).collect()
    }

    pub fn is_interned(&mut self, text: u64) -> bool {
        self.memory
            .field::<u8>(text, self.heap.offsets.string_state)
            .is_some_and(|bits| bits & 0b11 != 0)
    }

    fn add_module(&mut self, module: &Module) -> Option<()> {
        let path = self.paths.root(&module.name, module.root);
        let mut entries = self.entries(module.namespace, MAX_ENTRIES)?;
        if module.root == Root::Users {
            // The code that made a global is gone once it has run. It left the name interned, which a key that
            // is data is not.
            for entry in &entries {
                if self.is_interned(entry.key) {
                    self.paths.names_in_code.insert(entry.key);
                }
            }
        }
        if module.name == "__main__" {
            self.prefer_notebook_names(&mut entries);
        }
        self.add_entries(Origin { node: ROOT, path }, module.namespace, &entries)
    }

    fn frames(&mut self, is_users: &dyn Fn(&str) -> bool) -> Vec<Frame> {
        let (offsets, mut found) = (self.heap.offsets, Vec::new());
        let first = self.memory.word(self.heap.thread_list, 0);
        let states: Vec<_> =
            std::iter::successors(first, |state| self.memory.word(*state, offsets.state_next))
                .take(MAX_THREADS)
                .collect();
        // Oldest thread first. All frames are listed before anything else is read, as they soon change.
        for state in states.into_iter().rev().filter(|state| *state != 0) {
            let innermost = self.memory.word(state, offsets.state_frame);
            let innermost = innermost.and_then(|frame| {
                if offsets.cframe_frame == ABSENT {
                    Some(frame)
                } else {
                    self.memory.word(frame, offsets.cframe_frame)
                }
            });
            let chain = std::iter::successors(innermost, |frame| {
                self.memory.word(*frame, offsets.frame_previous)
            });
            let chain: Vec<_> = chain
                .take(MAX_FRAMES.min(MAX_FRAMES_IN_ALL - found.len()))
                .collect();
            let mut depth = 0;
            for address in chain.into_iter().rev() {
                let Some(code) = self.code_of(address) else {
                    continue;
                };
                let mut text = |offset| {
                    self.memory
                        .word(code, offset)
                        .and_then(|text| string(self.memory, offsets, text))
                        .unwrap_or_default()
                };
                let (function, is_users) = (
                    text(offsets.code_name),
                    is_users(&text(offsets.code_filename)),
                );
                let users_depth = is_users.then_some(depth);
                depth += usize::from(is_users && function != "<module>");
                found.push(Frame {
                    address,
                    code,
                    function,
                    users_depth,
                });
            }
        }
        found
    }

    fn code_of(&mut self, frame: u64) -> Option<u64> {
        let code = self.memory.word(frame, self.heap.offsets.frame_code)? & !POINTER_TAG;
        (self.shape(code) == Some(Shape::Code)).then_some(code)
    }

    fn names(&mut self, code: u64, offset: u32) -> Vec<u64> {
        let mut names = Vec::new();
        if let Some(tuple) = (offset != ABSENT)
            .then(|| self.memory.word(code, offset))
            .flatten()
        {
            let count = self.memory.word(tuple, LENGTH).unwrap_or(0).min(MAX_NAMES);
            containers::items(
                self.memory,
                self.heap.offsets,
                Shape::Tuple,
                tuple,
                count,
                &mut |entry| names.push(entry.value),
            );
        }
        names
    }

    pub fn note_names(&mut self, code: u64) {
        let names = self.names(code, self.heap.offsets.code_names);
        self.paths.names_in_code.extend(names);
    }

    /// In the order of a frame's slots: those of its closure come last.
    pub fn variables(&mut self, code: u64) -> Vec<u64> {
        let offsets = self.heap.offsets;
        [
            offsets.code_variables,
            offsets.code_cell_variables,
            offsets.code_free_variables,
        ]
        .into_iter()
        .flat_map(|offset| self.names(code, offset))
        .collect()
    }

    fn add_frame(&mut self, frame: &Frame, root: Root) {
        let path = self.paths.root(&format!("{}: ", frame.function), root);
        self.add_locals(Origin { node: ROOT, path }, frame.address, 0);
    }

    /// `owner` is the object in which the frame lies, or 0.
    pub fn add_locals(&mut self, from: Origin, frame: u64, owner: u64) -> Option<()> {
        let code = self.code_of(frame)?;
        self.note_names(code);
        for (slot, name) in (0..).zip(self.variables(code)) {
            let word = frame + u64::from(self.heap.offsets.frame_locals + 8 * slot);
            let value = self.memory.word(word, 0)? & !POINTER_TAG;
            let step = self.paths.step(Step::Variable(name));
            self.add_bound(from, step, Binding { word, value, owner });
        }
        Some(())
    }

    /// A generator that a `for` loop drives has no variable.
    fn add_value_stack(&mut self, frame: &Frame) -> Option<()> {
        const MAX_SLOTS: u32 = 64;
        let path = self
            .paths
            .root(&format!("{}: <temporary>", frame.function), Root::Temporary);
        let (first, offsets) = (self.variables(frame.code).len() as u32, self.heap.offsets);
        for slot in first
            ..first
                + self
                    .memory
                    .field::<u32>(frame.code, offsets.code_stack_size)?
                    .min(MAX_SLOTS)
        {
            let value = self
                .memory
                .word(frame.address, offsets.frame_locals + 8 * slot)?;
            self.add(Origin { node: ROOT, path }, NOTHING, value & !POINTER_TAG);
        }
        Some(())
    }
}
