//! The state of the breadth-first walk over the objects, and its bookkeeping.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::classes::Classes;
use super::dominators::NodeId;
use super::graph::{Graph, Origin};
use super::layout::Heap;
use super::notes::Notes;
use super::paths::{Binding, Largest, PathId, Paths, Step, StepId};
use super::source::Objects;
use super::torch::NodeLayout;
use super::types::{Shape, Types};
use crate::clock;
use crate::observation::{ContainerId, Content, LengthWord, PAGE_SIZE};
use crate::python::code::string;

/// Memory that is scanned for pointers, `depth` blocks behind an object.
#[derive(Clone, Copy)]
pub struct Block {
    pub start: u64,
    pub end: u64,
    pub depth: u32,
    pub is_arrows: bool,
}

/// The objects nearest to the user's variables are the ones that each step replaces.
const FRESH_OBJECTS: usize = 4096;
const FRESH_VARIABLES: usize = 256;
const MAX_ANSWERS: usize = 200_000;
/// Larger objects come from malloc.
const MAX_POOLED_BYTES: u64 = 512;
/// A longer name of an attribute, which no code has, is more likely data.
const MAX_NAME_CHARACTERS: usize = 32;

#[derive(Clone, Copy)]
pub struct Pending {
    pub address: u64,
    pub from: Origin,
    pub step: StepId,
    /// It is the base of a view of half of it or less.
    pub is_mostly_unused: bool,
}

/// A container, as it was found.
pub struct Items {
    pub length: u64,
    pub followed: u64,
    pub length_word: LengthWord,
    pub item_kind: Option<usize>,
}

pub struct Walk<'a, M> {
    pub heap: Heap,
    pub memory: &'a mut M,
    pub must_stop: &'a dyn Fn() -> bool,
    pub types: Types,
    pub paths: Paths,
    pub graph: Graph,
    pub queue: Vec<Pending>,
    /// Objects whose native blocks are yet to be scanned, and autograd nodes yet to be visited.
    pub natives: Vec<Origin>,
    pub autograd_nodes: Vec<(u64, Origin)>,
    /// The next level of the blocks behind Arrow's objects.
    pub arrow_blocks: Vec<(Origin, Block)>,
    pub classes: Classes,
    pub node_layout: NodeLayout,
    /// Kept only for an inventory.
    pub notes: Option<Notes>,
    /// The object that is being visited lies in a page that is the process's own.
    pub is_counted: bool,
    pub running_frames: FxHashSet<u64>,
    pub is_capped: bool,
    /// How many more objects and variables are worth reading memory anew for.
    pub fresh_objects: usize,
    pub fresh_variables: usize,
    asked: &'a [u64],
    pub answers: FxHashSet<(u64, PathId)>,
}

impl<'a, M: Objects> Walk<'a, M> {
    pub fn new(
        heap: Heap,
        memory: &'a mut M,
        asked: &'a [u64],
        must_stop: &'a dyn Fn() -> bool,
    ) -> Self {
        Self {
            heap,
            memory,
            must_stop,
            types: Types::default(),
            paths: Paths::default(),
            graph: Graph::default(),
            queue: Vec::new(),
            natives: Vec::new(),
            autograd_nodes: Vec::new(),
            arrow_blocks: Vec::new(),
            classes: Classes::default(),
            node_layout: NodeLayout::default(),
            notes: None,
            is_counted: true,
            running_frames: FxHashSet::default(),
            is_capped: false,
            fresh_objects: FRESH_OBJECTS,
            fresh_variables: FRESH_VARIABLES,
            asked,
            answers: FxHashSet::default(),
        }
    }

    #[inline]
    pub fn add(&mut self, from: Origin, step: StepId, address: u64) {
        if self.graph.link(from.node, address) {
            self.queue.push(Pending {
                address,
                from,
                step,
                is_mostly_unused: false,
            });
        }
    }

    /// Adds the value of a variable or an attribute.
    pub fn add_bound(&mut self, from: Origin, step: StepId, binding: Binding) {
        if self.graph.link(from.node, binding.value) {
            self.paths.bind(from.path, step, binding);
            self.queue.push(Pending {
                address: binding.value,
                from,
                step,
                is_mostly_unused: false,
            });
        }
    }

    /// Keeps the walk away from an address. Returns whether it was new.
    pub fn exclude(&mut self, source: NodeId, address: u64) -> bool {
        let is_new = self.graph.link(source, address);
        if is_new {
            self.graph.close(address);
        }
        is_new
    }

    /// A node on the path of what leads to it, unless the address has one already.
    pub fn add_part(&mut self, from: Origin, address: u64) -> Option<Origin> {
        self.graph
            .link(from.node, address)
            .then(|| self.graph.add_node(address, from.node, from.path))
    }

    pub fn type_of(&mut self, address: u64) -> Option<usize> {
        self.types.of(self.memory, self.heap.offsets, address)
    }

    pub fn shape(&mut self, address: u64) -> Option<Shape> {
        self.type_of(address)
            .map(|index| self.types.all[index].kind.shape)
    }

    /// Counts bytes as reached by a path, and as a node's own.
    #[inline]
    pub fn charge(&mut self, to: Origin, content: Content, bytes: u64) {
        let tally = self.paths.tally(to.path);
        match (content, &mut self.notes) {
            (Content::Objects, _) if !self.is_counted => return,
            (Content::Objects, _) if bytes <= MAX_POOLED_BYTES => tally.pooled_bytes += bytes,
            (Content::Objects | Content::Buffers, _) | (_, None) => {}
            (_, Some(notes)) => notes.payloads.push((to.node, content, bytes)),
        }
        let sum = &mut tally.reached.bytes[content as usize];
        *sum = sum.saturating_add(bytes);
        self.graph.add_bytes(to.node, bytes);
    }

    /// Counts the resident part of a buffer.
    pub fn charge_buffer(&mut self, to: Origin, content: Content, start: u64, bytes: u64) {
        let Some(end) = start.checked_add(bytes) else {
            return;
        };
        let Some(resident) = self.memory.resident_bytes(start..end) else {
            return;
        };
        self.charge(to, content, resident);
        if let Some(notes) = &mut self.notes {
            notes.note_buffer(content, start..end, resident, self.memory.is_shared(start));
        }
        let reached = &mut self.paths.tally(to.path).reached;
        reached.untouched_bytes = reached.untouched_bytes.saturating_add(bytes - resident);
        reached.buffers += u64::from(bytes >= PAGE_SIZE);
        self.answer(to.path, start..end);
    }

    /// Notes the addresses that were asked about and lie in the range, or whose pages reach into it.
    #[inline]
    pub fn answer(&mut self, path: PathId, range: Range<u64>) {
        let page = range.start / PAGE_SIZE * PAGE_SIZE;
        let near = &self.asked[self.asked.partition_point(|asked| *asked < page)..];
        for asked in near.iter().take_while(|asked| **asked < range.end) {
            if (*asked == page || *asked >= range.start) && self.answers.len() < MAX_ANSWERS {
                self.answers.insert((*asked, path));
            }
        }
    }

    /// It ran into the cap on objects, on references or on time.
    pub fn is_incomplete(&self) -> bool {
        self.is_capped || self.graph.has_lost_edges || self.graph.room() == 0 || (self.must_stop)()
    }

    /// The text of a path.
    pub fn name(&mut self, id: PathId) -> String {
        let steps: Vec<_> = self.paths.steps_up_from(id).cloned().collect();
        steps
            .iter()
            .rev()
            .map(|step| self.name_of_step(step))
            .collect()
    }

    pub fn name_of_step(&mut self, step: &Step) -> String {
        let mut name_at = |name: &u64| string(self.memory, self.heap.offsets, *name);
        match step {
            Step::Text(text) => text.to_string(),
            Step::Variable(name) => name_at(name).unwrap_or("?".into()),
            Step::Attribute(name) => {
                let is_shown = |text: &String| {
                    self.paths.names_in_code.contains(name)
                        || (self.notes.is_some() && text.chars().count() <= MAX_NAME_CHARACTERS)
                };
                format!(
                    ".{}",
                    name_at(name).filter(is_shown).as_deref().unwrap_or("*")
                )
            }
        }
    }

    fn largest(&self, node: NodeId, kind: usize, length_word: LengthWord) -> Largest {
        let id = ContainerId {
            address: self.graph.address(node),
            type_address: self.types.all[kind].kind.address,
            length_word,
        };
        Largest {
            id,
            length: None,
            kind,
            item_kind: None,
            read_at: clock::now(),
        }
    }

    pub fn tally_object(&mut self, object: Origin, kind: usize, length_word: LengthWord) {
        if self.paths.tally(object.path).largest.is_none() {
            self.paths.tally(object.path).largest =
                Some(self.largest(object.node, kind, length_word));
        }
        self.paths.tally(object.path).objects += 1;
    }

    pub fn tally_items(&mut self, container: Origin, kind: usize, items: Items) {
        let length = Some(items.length);
        if self
            .paths
            .tally(container.path)
            .largest
            .is_none_or(|largest| largest.length < length)
        {
            let largest = self.largest(container.node, kind, items.length_word);
            self.paths.tally(container.path).largest = Some(Largest {
                length,
                item_kind: items.item_kind,
                ..largest
            });
        }
        let tally = self.paths.tally(container.path);
        tally.containers += u64::from(items.length > 0);
        tally.items += items.length;
        tally.items_followed += items.followed;
    }
}
