//! The breadth-first walk over the objects. Each level is visited in order of address, so that
//! memory is read nearly in sequence.

use leakwatch_common::ABSENT;
use rustc_hash::FxHashMap;

use super::paths::{ANY_ATTRIBUTE, Containers, INTERNAL, ITEM, KEY, NOTHING, PathId, Paths, Step, StepId};
use super::types::{LENGTH, Shape, Type, Types, flag};
use super::{Heap, MAX_OBJECTS, Objects, containers, payload};
use crate::clock;
use crate::observation::{ContainerId, HeapScan, PAGE_SIZE, TypeCount};
use crate::python::code::string;

/// Containers up to this size are followed whole even past the cap, up to a quarter more.
const SMALL: u64 = 1000;
const SAMPLE: u64 = 100_000;
/// A namespace with more entries is used as a table, and is tallied as one.
const LARGE_NAMESPACE: u64 = 256;
/// A tensor that autograd tracks may hold far more than one that it does not.
const HISTORY_OPACITY: u64 = 8;

#[derive(Clone, Copy)]
struct Pending {
    address: u64,
    parent: PathId,
    step: StepId,
}

#[derive(Default)]
struct Queue {
    /// A bit for each word of a page.
    visited: FxHashMap<u64, [u64; 8]>,
    next: Vec<Pending>,
    total: u64,
}

impl Queue {
    #[inline]
    fn is_new(&mut self, address: u64) -> bool {
        if !address.is_multiple_of(8) || !(0x1_0000..1 << 47).contains(&address) || self.total >= MAX_OBJECTS / 4 * 5 {
            return false;
        }
        let word = address % PAGE_SIZE / 8;
        let (bits, bit) =
            (&mut self.visited.entry(address / PAGE_SIZE).or_default()[word as usize / 64], 1 << (word % 64));
        std::mem::replace(bits, *bits | bit) & bit == 0
    }

    #[inline]
    fn add(&mut self, address: u64, parent: PathId, step: StepId) {
        if self.is_new(address) {
            self.total += 1;
            self.next.push(Pending { address, parent, step });
        }
    }
}

pub struct Walk<'a, M> {
    pub heap: Heap,
    pub memory: &'a mut M,
    pub must_stop: &'a dyn Fn() -> bool,
    pub types: Types,
    pub paths: Paths,
    /// Whether the roots so far are the user's own.
    pub is_users: bool,
    queue: Queue,
    is_capped: bool,
    scratch: Vec<(u64, u64)>,
}

impl<'a, M: Objects> Walk<'a, M> {
    pub fn new(heap: Heap, memory: &'a mut M, must_stop: &'a dyn Fn() -> bool) -> Self {
        let (types, paths, queue, scratch) = Default::default();
        Self { heap, memory, must_stop, types, paths, is_users: true, queue, is_capped: false, scratch }
    }

    pub fn is_new(&mut self, address: u64) -> bool {
        self.queue.is_new(address)
    }

    pub fn add(&mut self, address: u64, parent: PathId, step: StepId) {
        self.queue.add(address, parent, step);
    }

    fn type_of(&mut self, address: u64) -> Option<usize> {
        self.types.of(self.memory, self.heap.offsets, address)
    }

    pub fn shape(&mut self, address: u64) -> Option<Shape> {
        self.type_of(address).map(|index| self.types.all[index].kind.shape)
    }

    /// Visits all that has been added, and all that it leads to.
    pub fn follow(&mut self) {
        while !self.queue.next.is_empty() {
            let mut level = std::mem::take(&mut self.queue.next);
            level.sort_unstable_by_key(|pending| pending.address);
            for batch in level.chunks(1024).take_while(|_| !(self.must_stop)()) {
                batch.iter().for_each(|pending| _ = self.visit(*pending));
            }
        }
    }

    fn visit(&mut self, Pending { address, parent, step }: Pending) -> Option<()> {
        let (index, offsets) = (self.type_of(address)?, self.heap.offsets);
        self.types.all[index].reached += 1;
        let kind = self.types.all[index].kind.clone();
        let length = if kind.item_bytes > 0 { self.memory.word(address, LENGTH)?.min(1 << 40) } else { 0 };
        // An int's length also holds its sign, and nearly all have one digit.
        let mut bytes =
            kind.bytes_before + kind.basic_bytes + if kind.item_bytes == 4 { 8 } else { kind.item_bytes * length };
        let has_references =
            !matches!(kind.shape, Shape::Leaf | Shape::Text | Shape::ByteArray | Shape::Code | Shape::Frame);
        let path = if has_references { self.paths.child(parent, step) } else { parent };
        let mut opacity = 0;
        match kind.shape {
            Shape::Leaf | Shape::Instance => {}
            Shape::Text => bytes = payload::text(self.memory, offsets, address)?,
            Shape::ByteArray => bytes += containers::length(self.memory, kind.shape, address)?,
            Shape::Array => {
                let (owned, base) = payload::array(self.memory, address)?;
                bytes += owned;
                self.add(base, path, INTERNAL);
            }
            Shape::Tensor => {
                let tensor =
                    self.heap.tensor_vtables.and_then(|vtables| payload::tensor(self.memory, vtables, address));
                opacity = if tensor.as_ref().is_some_and(|tensor| tensor.has_history) { HISTORY_OPACITY } else { 1 };
                bytes += tensor.filter(|tensor| self.is_new(tensor.storage)).map_or(0, |tensor| tensor.bytes);
            }
            Shape::List | Shape::Tuple | Shape::Dict | Shape::Set | Shape::Deque => {
                bytes += self.add_items(address, index, path).unwrap_or(0)
            }
            Shape::Class if self.memory.word(address, offsets.type_flags)? & flag::HEAP_TYPE == 0 => return None,
            Shape::Module | Shape::Class => {}
            Shape::Function => _ = self.add_function(address, path),
            Shape::Code => self.note_names(address),
            Shape::Cell => self.queue.add(self.memory.word(address, 16)?, path, NOTHING),
            Shape::Generator => _ = self.add_generator(address, path),
            Shape::Frame | Shape::Native => opacity = 1,
        }
        if has_references {
            self.add_attributes(address, &kind, path);
        }
        let tally = &mut self.paths.all[path as usize];
        (tally.bytes, tally.opacity) = (tally.bytes.saturating_add(bytes), tally.opacity + opacity);
        Some(())
    }

    /// Returns the size of the container's table.
    fn add_items(&mut self, address: u64, index: usize, path: PathId) -> Option<u64> {
        let (shape, offsets) = (self.types.all[index].kind.shape, self.heap.offsets);
        let length = containers::length(self.memory, shape, address).filter(|length| *length > 0)?;
        if shape == Shape::Dict && length <= LARGE_NAMESPACE && self.holds_submodules(path) {
            self.add_namespace(address, self.paths.parent(path));
            return None;
        }
        let wanted = if shape == Shape::Dict { 2 * length } else { length };
        let room = MAX_OBJECTS.saturating_sub(self.queue.total);
        let count = if wanted <= room { length } else { (room / 4).clamp(SMALL, SAMPLE).min(length) };
        self.is_capped |= count < length;
        let mut ends = [0; 2];
        containers::items(self.memory, offsets, shape, address, count, &mut |key, value| {
            self.queue.add(key, path, KEY);
            self.queue.add(value, path, ITEM);
            ends = [if ends[0] == 0 { value } else { ends[0] }, value];
        });
        if shape != Shape::Tuple {
            // The newest item may be younger than our copy of its page.
            let sample = if self.type_of(ends[1]).is_some() { ends[1] } else { ends[0] };
            self.tally(path, (address, index), (length, count), sample);
        }
        Some(count * containers::slot_bytes(shape))
    }

    /// PyTorch keeps a module's submodules in a dict, but people know them as attributes.
    fn holds_submodules(&mut self, path: PathId) -> bool {
        const NAME: &str = "_modules";
        let Step::Attribute(name) = self.paths.steps[self.paths.all[path as usize].step as usize] else { return false };
        self.memory.word(name, LENGTH) == Some(NAME.len() as u64)
            && string(self.memory, self.heap.offsets, name).as_deref() == Some(NAME)
    }

    fn tally(&mut self, path: PathId, (address, kind): (u64, usize), (length, followed): (u64, u64), last_item: u64) {
        let mut found = self.paths.all[path as usize].containers.take().unwrap_or_else(|| {
            let largest = (0, ContainerId::default());
            Box::new(Containers {
                count: 0,
                items: 0,
                items_followed: 0,
                largest,
                read_at: clock::now(),
                kind,
                item_kind: None,
                is_users: self.is_users,
            })
        });
        (found.count, found.items, found.items_followed) =
            (found.count + 1, found.items + length, found.items_followed + followed);
        if length > found.largest.0 {
            let Type { address: type_address, shape, .. } = *self.types.all[kind].kind;
            found.largest = (length, ContainerId { address, type_address, is_set: shape == Shape::Set });
            (found.kind, found.item_kind) = (kind, self.type_of(last_item));
        }
        self.paths.all[path as usize].containers = Some(found);
    }

    fn add_attributes(&mut self, address: u64, kind: &Type, path: PathId) {
        for (offset, name) in &kind.members {
            let step = name.as_ref().map_or(INTERNAL, |name| self.paths.step(Step::Text(name.clone())));
            self.queue.add(self.memory.word(address, *offset).unwrap_or(0), path, step);
        }
        let dict = containers::attributes(self.memory, self.heap.offsets, kind, address, &mut |name, value| {
            self.queue.add(value, path, self.paths.step(Step::Attribute(name)));
        });
        // `self.__dict__ = self` makes a table's keys its attributes.
        if let Some(dict) = dict.filter(|dict| self.is_new(*dict)) {
            self.add_namespace(dict, path);
        }
    }

    pub fn add_namespace(&mut self, dict: u64, path: PathId) -> Option<()> {
        let index = self.type_of(dict).filter(|index| self.types.all[*index].kind.shape == Shape::Dict)?;
        self.types.all[index].reached += 1;
        let (length, mut entries) =
            (containers::length(self.memory, Shape::Dict, dict)?, std::mem::take(&mut self.scratch));
        containers::items(self.memory, self.heap.offsets, Shape::Dict, dict, length.min(SAMPLE), &mut |name, value| {
            entries.push((name, value))
        });
        if length > LARGE_NAMESPACE {
            let step = self.paths.text(".__dict__");
            let own = self.paths.child(path, step);
            self.tally(own, (dict, index), (length, length), entries.last().map_or(0, |entry| entry.1));
            self.paths.all[own as usize].opacity += length;
        }
        for (name, value) in entries.drain(..) {
            let step = if length < SAMPLE / 10 { self.paths.step(Step::Attribute(name)) } else { ANY_ATTRIBUTE };
            self.add(value, path, step);
        }
        self.scratch = entries;
        Some(())
    }

    /// Its globals are not followed: they are a root of their own.
    fn add_function(&mut self, address: u64, path: PathId) -> Option<()> {
        let offsets = self.heap.offsets;
        let code = self.memory.word(address, offsets.function_code)?;
        self.add(code, path, NOTHING);
        for (offset, name) in
            [(offsets.function_defaults, ".__defaults__"), (offsets.function_keyword_defaults, ".__kwdefaults__")]
        {
            if let Some(defaults) = self.memory.word(address, offset).filter(|defaults| *defaults != 0) {
                let step = self.paths.text(name);
                self.add(defaults, path, step);
            }
        }
        let closure = self.memory.word(address, offsets.function_closure).filter(|closure| *closure != 0)?;
        let (names, count, step) =
            (self.variables(code), self.memory.word(closure, LENGTH)?, self.paths.text(".<closure>."));
        let inside = self.paths.child(path, step);
        for (slot, name) in (0..).zip(names.get(names.len().checked_sub(count as usize)?..)?) {
            let (cell, step) =
                (self.memory.word(closure, offsets.tuple_items + 8 * slot)?, self.paths.step(Step::Variable(*name)));
            self.add(cell, inside, step);
        }
        Some(())
    }

    fn add_generator(&mut self, address: u64, path: PathId) -> Option<()> {
        let offsets = self.heap.offsets;
        let frame = match offsets.generator_state {
            ABSENT => self.memory.word(address, offsets.generator_frame)?,
            // Above zero, it has finished and its slots are stale.
            state if self.memory.field::<i8>(address, state)? <= 0 => address + u64::from(offsets.generator_frame),
            _ => return None,
        };
        let step = self.paths.text(".<locals>.");
        let inside = self.paths.child(path, step);
        self.add_locals(frame, inside)
    }

    pub fn finish(mut self) -> HeapScan {
        let (collector_enabled, offsets) = (self.is_collector_enabled(), self.heap.offsets);
        let is_capped = self.is_capped || self.queue.total >= MAX_OBJECTS || (self.must_stop)();
        drop(self.queue);
        let types = &self.types.all;
        let rows = self.paths.rows(|name| string(self.memory, offsets, name), |index| types[index].kind.name.clone());
        let count = |counted: &super::types::Counted| TypeCount {
            name: counted.kind.name.clone(),
            reached: counted.reached,
            allocated: counted.allocated,
        };
        let objects = types.iter().map(|counted| counted.reached.max(counted.allocated)).sum();
        HeapScan {
            rows,
            types: types.iter().map(count).collect(),
            objects,
            is_capped,
            collector_enabled,
            ..HeapScan::default()
        }
    }
}
