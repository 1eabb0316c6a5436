//! What each kind of Python object refers to, and what it weighs. Each level of the walk is visited
//! in order of address, so that memory is read nearly in sequence.

use super::containers::{self, Entry};
use super::dominators::ROOT;
use super::graph::Origin;
use super::paths::{ANY_ATTRIBUTE, Binding, INTERNAL, ITEM, KEY, Step};
use super::source::{Freshness, Objects};
use super::types::{FIRST_FIELD, LENGTH, MAX_BYTES, Shape, TorchClass, Type, flag};
use super::walk::{Items, Pending, Walk};
use crate::observation::{Content, LengthWord, MIB, PAGE_SIZE};
use crate::python::code::string;

/// Containers up to this size are followed whole even past the cap, up to a quarter more.
const SMALL: u64 = 1000;
const SAMPLE: u64 = 100_000;
/// A namespace with more entries is used as a table, and is tallied as one.
const LARGE_NAMESPACE: u64 = 256;
/// A small object with more references, such as a name or `None`, is taken to be everyone's.
const MAX_PRIVATE_REFERENCES: u32 = 8;
/// In objects. A long chain must not have its pages read anew for each link.
const MIN_LEVEL_COST: usize = 128;
/// Both allocators round up to this.
const ALIGNMENT: u64 = 16;

impl<M: Objects> Walk<'_, M> {
    /// Visits all that has been added, and all the Python objects that it leads to.
    pub fn follow(&mut self) {
        while !self.queue.is_empty() {
            let mut level = std::mem::take(&mut self.queue);
            if let Some(left) = self
                .fresh_objects
                .checked_sub(level.len().max(MIN_LEVEL_COST))
            {
                self.fresh_objects = left;
                self.memory.require(Freshness::Contents);
                level.retain(|pending| self.visit_if_variable(*pending).is_none());
            }
            level.sort_unstable_by_key(|pending| pending.address);
            for batch in level.chunks(1024).take_while(|_| !(self.must_stop)()) {
                for pending in batch {
                    self.visit_if_object(*pending);
                }
            }
        }
    }

    fn visit_if_object(&mut self, pending: Pending) {
        match self.type_of(pending.address) {
            Some(index) => _ = self.visit(pending, index),
            None => self.graph.unlink(pending.address),
        }
    }

    /// A variable may be rebound at every step, and its old value's place taken by an object of the same
    /// type. So it is read again, and its value right after. Returns `None` if it was left for later.
    fn visit_if_variable(&mut self, pending: Pending) -> Option<()> {
        let place = (pending.from.path, pending.step);
        let word = self
            .paths
            .bindings
            .get(&place)
            .filter(|binding| binding.value == pending.address)?
            .word;
        if matches!(
            self.shape(pending.address),
            Some(Shape::Function | Shape::Class | Shape::Module)
        ) {
            return None;
        }
        self.fresh_variables = self.fresh_variables.checked_sub(1)?;
        self.memory.require(Freshness::Contents);
        let address = self.memory.word(word, 0)? & !7;
        if address != pending.address {
            self.graph.unlink(pending.address);
            self.paths.bindings.get_mut(&place)?.value = address;
            if !self.graph.link(pending.from.node, address) {
                return Some(());
            }
        }
        self.visit_if_object(Pending { address, ..pending });
        Some(())
    }

    fn visit(&mut self, pending: Pending, index: usize) -> Option<()> {
        let Pending {
            address,
            from,
            step,
            ..
        } = pending;
        self.types.all[index].reached += 1;
        let kind = self.types.all[index].kind.clone();
        self.is_counted = self.memory.is_counted(address);
        let bytes = self.own_bytes(address, &kind)?;
        let extent = address - kind.bytes_before..address + bytes;
        let bytes = (kind.bytes_before + bytes).next_multiple_of(ALIGNMENT);
        let is_leaf = matches!(kind.shape, Shape::Leaf | Shape::Text | Shape::Code);
        let is_static = kind.shape == Shape::Class
            && self.memory.word(address, self.heap.offsets.type_flags)? & flag::HEAP_TYPE == 0;
        if kind.shape == Shape::Code {
            self.note_names(address);
        }
        if is_static {
            self.graph.close(address);
            return None;
        }
        if is_leaf && (bytes < PAGE_SIZE || kind.shape == Shape::Code) {
            self.answer(from.path, extent);
            return self.add_small_leaf(address, from, bytes);
        }
        if kind.shape == Shape::Cell {
            return self.add_cell(pending, bytes);
        }
        let is_link = matches!(kind.shape, Shape::Instance | Shape::Native);
        let path = self.paths.link(from.path, step, is_link.then_some(index));
        let object = self.graph.add_node(address, from.node, path);
        // A bytearray grows in place, and its length is where a list's is.
        let is_resized = kind.shape == Shape::ByteArray;
        let length_word = if is_resized {
            LengthWord::Count(address + u64::from(LENGTH))
        } else {
            LengthWord::Unknown
        };
        self.tally_object(object, index, length_word);
        if is_leaf {
            self.charge_buffer(object, Content::Buffers, extent.start, bytes);
            return None;
        }
        // What only looks like a tuple can claim any length.
        let resident = (bytes >= MIB)
            .then(|| self.memory.resident_bytes(extent.clone()))
            .flatten();
        self.charge(object, Content::Objects, resident.unwrap_or(bytes.min(MIB)));
        self.answer(path, extent);
        match kind.shape {
            Shape::ByteArray => _ = self.add_bytearray(object, address),
            Shape::Mapping => _ = self.add_mapping(object, address),
            Shape::Array => _ = self.add_array(object, address, pending.is_mostly_unused),
            Shape::Tensor => {
                _ = self.add_tensor(
                    object,
                    address,
                    kind.torch_class == Some(TorchClass::Parameter),
                )
            }
            Shape::List | Shape::Tuple | Shape::Dict | Shape::Set | Shape::Deque => {
                _ = self.add_items(object, from, index)
            }
            Shape::Function => _ = self.add_function(object, address),
            Shape::Generator => _ = self.add_generator(object, address),
            Shape::Traceback => _ = self.add_traceback(object, address),
            Shape::Frame => _ = self.add_frame_object(object, address),
            Shape::Native if kind.may_own_blocks => {
                self.paths.tally(path).reached.opaque_objects += 1;
                self.natives.push(object);
                if kind.is_autograd_context() {
                    self.paths.tally(path).content = Some(Content::Graph);
                }
            }
            _ => {}
        }
        if kind.torch_class == Some(TorchClass::Optimizer) {
            self.note_optimizer(address);
        }
        self.add_attributes(object, address, &kind);
        Some(())
    }

    pub fn own_bytes(&mut self, address: u64, kind: &Type) -> Option<u64> {
        let offsets = self.heap.offsets;
        Some(match (kind.shape, kind.item_bytes) {
            (Shape::Text, _) => {
                let width = self.memory.field::<u8>(address, offsets.string_state)? >> 2 & 7;
                let length = self
                    .memory
                    .word(address, LENGTH)
                    .filter(|length| *length < MAX_BYTES)?;
                u64::from(offsets.string_ascii_data) + length * u64::from(width)
            }
            // These have items, but something else where others have their length.
            (Shape::Generator | Shape::Frame, _) | (_, 0) => kind.basic_bytes,
            // An int's length also holds its sign, and nearly all have one digit.
            (_, 4) => kind.basic_bytes + 8,
            (_, item_bytes) => {
                let length = self
                    .memory
                    .word(address, LENGTH)
                    .filter(|length| *length < containers::MAX_LENGTH);
                kind.basic_bytes + item_bytes * length.unwrap_or(0)
            }
        })
    }

    /// Most are their one owner's alone, and need no node.
    fn add_small_leaf(&mut self, address: u64, from: Origin, bytes: u64) -> Option<()> {
        let node = match self.memory.field::<u32>(address, 0)? {
            1 => from.node,
            2..=MAX_PRIVATE_REFERENCES => self.graph.add_node(address, from.node, from.path).node,
            _ => {
                self.graph.close(address);
                ROOT
            }
        };
        self.charge(Origin { node, ..from }, Content::Objects, bytes);
        Some(())
    }

    /// Its content is the variable's value, and the word that is written when that is rebound.
    fn add_cell(
        &mut self,
        Pending {
            address,
            from,
            step,
            ..
        }: Pending,
        bytes: u64,
    ) -> Option<()> {
        let cell = self.graph.add_node(address, from.node, from.path);
        self.charge(cell, Content::Objects, bytes);
        if self
            .paths
            .bindings
            .get(&(from.path, step))
            .is_some_and(|binding| binding.value == address)
        {
            self.paths.bindings.remove(&(from.path, step));
        }
        let value = self.memory.word(address, FIRST_FIELD)?;
        self.add_bound(
            cell,
            step,
            Binding {
                word: address + u64::from(FIRST_FIELD),
                value,
                owner: address,
            },
        );
        Some(())
    }

    fn add_items(&mut self, container: Origin, owner: Origin, index: usize) -> Option<()> {
        let (shape, offsets) = (self.types.all[index].kind.shape, self.heap.offsets);
        let address = self.graph.address(container.node);
        let length = containers::length(self.memory, shape, address)?;
        if shape == Shape::Dict && length <= LARGE_NAMESPACE && self.holds_submodules(container) {
            self.paths.tally(owner.path).is_module = true;
            if length > 0 {
                return self.add_namespace(owner, address);
            }
        }
        if shape == Shape::Dict {
            self.add_by_keys(container, address, length);
        }
        let wanted = if shape == Shape::Dict {
            2 * length
        } else {
            length
        };
        let room = self.graph.room();
        let count = if wanted <= room {
            length
        } else {
            (room / 4).clamp(SMALL, SAMPLE).min(length)
        };
        // The first, the middle and the last.
        let mut samples: Option<[Entry; 3]> = None;
        let mut visited = 0;
        if count > 0 {
            containers::items(self.memory, offsets, shape, address, count, &mut |entry| {
                for (address, step) in [(entry.key, KEY), (entry.value, ITEM)] {
                    if self.graph.link(container.node, address) {
                        self.queue.push(Pending {
                            address,
                            from: container,
                            step,
                            is_mostly_unused: false,
                        });
                    }
                }
                let [first, middle, _] = samples.unwrap_or([entry; 3]);
                samples = Some([
                    first,
                    if visited == (count - 1) / 2 {
                        entry
                    } else {
                        middle
                    },
                    entry,
                ]);
                visited += 1;
            });
        }
        // A container that was freed under the read can seem huge, but has no such items.
        self.is_capped |= count < length && visited == count;
        if shape == Shape::Tuple {
            return None;
        }
        // Tables grow in steps, which would hide a steady rise from scan to scan.
        let exact = self
            .notes
            .as_ref()
            .filter(|_| count == length)
            .and_then(|_| containers::table_bytes(self.memory, offsets, shape, address, length));
        self.charge(
            container,
            Content::Objects,
            exact.unwrap_or(count * containers::slot_bytes(shape)),
        );
        if let Some([first, _, last]) = samples.filter(|_| shape != Shape::Deque) {
            self.answer(container.path, first.word..last.word.saturating_add(8));
        }
        // The newest item, and the word that points to it, may be younger than our copies of their pages.
        let item_kind = samples.and_then(|[first, middle, _]| {
            self.type_of(middle.value)
                .or_else(|| self.type_of(first.value))
        });
        let length_word = LengthWord::Count(address + u64::from(containers::length_offset(shape)));
        self.tally_items(
            container,
            index,
            Items {
                length,
                followed: count,
                length_word,
                item_kind,
            },
        );
        Some(())
    }

    /// PyTorch keeps a module's submodules in a dict, but people know them as attributes.
    fn holds_submodules(&mut self, dict: Origin) -> bool {
        const NAME: &str = "_modules";
        let step = self.paths.all[dict.path as usize].step;
        let Step::Attribute(name) = self.paths.steps[step as usize] else {
            return false;
        };
        self.memory.word(name, LENGTH) == Some(NAME.len() as u64)
            && string(self.memory, self.heap.offsets, name).as_deref() == Some(NAME)
    }

    fn add_attributes(&mut self, object: Origin, address: u64, kind: &Type) {
        for (offset, name) in &kind.members {
            let value = self.memory.word(address, *offset).unwrap_or(0);
            if value != 0 {
                let step = name
                    .as_ref()
                    .map_or(INTERNAL, |name| self.paths.step(Step::Text(name.clone())));
                self.add_bound(
                    object,
                    step,
                    Binding {
                        word: address + u64::from(*offset),
                        value,
                        owner: address,
                    },
                );
            }
        }
        let mut count = 0;
        let dict = containers::attributes(
            self.memory,
            self.heap.offsets,
            kind,
            address,
            &mut |entry| {
                count += 1;
                if self.graph.link(object.node, entry.value) {
                    let step = self.paths.step(Step::Attribute(entry.key));
                    self.paths.bind(
                        object.path,
                        step,
                        Binding {
                            word: entry.word,
                            value: entry.value,
                            owner: address,
                        },
                    );
                    self.queue.push(Pending {
                        address: entry.value,
                        from: object,
                        step,
                        is_mostly_unused: false,
                    });
                }
            },
        );
        self.charge(object, Content::Objects, 8 * count);
        // `self.__dict__ = self` makes a table's keys its attributes.
        if let Some(dict) = dict.filter(|dict| self.graph.link(object.node, *dict)) {
            self.graph.close(dict);
            self.add_namespace(object, dict);
        }
    }

    pub fn add_namespace(&mut self, owner: Origin, dict: u64) -> Option<()> {
        let entries = self.entries(dict, SAMPLE)?;
        self.add_entries(owner, dict, &entries)
    }

    /// The first `most` entries, if there is a dict at the address.
    pub fn entries(&mut self, dict: u64, most: u64) -> Option<Vec<Entry>> {
        self.shape(dict).filter(|shape| *shape == Shape::Dict)?;
        let count = containers::length(self.memory, Shape::Dict, dict)?.min(most);
        let mut entries = Vec::with_capacity(count.min(SMALL) as usize);
        containers::items(
            self.memory,
            self.heap.offsets,
            Shape::Dict,
            dict,
            count,
            &mut |entry| entries.push(entry),
        );
        Some(entries)
    }

    pub fn add_entries(&mut self, owner: Origin, dict: u64, entries: &[Entry]) -> Option<()> {
        let (index, length) = (
            self.type_of(dict)?,
            containers::length(self.memory, Shape::Dict, dict)?,
        );
        self.types.all[index].reached += 1;
        let table_bytes = entries.len() as u64 * containers::slot_bytes(Shape::Dict);
        self.charge(
            owner,
            Content::Objects,
            self.types.all[index].kind.basic_bytes + table_bytes,
        );
        if length > LARGE_NAMESPACE {
            let step = self.paths.text(".__dict__");
            let path = self.paths.child(owner.path, step);
            let table = self.graph.add_node(dict, owner.node, path);
            let length_word = LengthWord::Count(dict + u64::from(LENGTH));
            let item_kind = entries.last().and_then(|entry| self.type_of(entry.value));
            self.tally_object(table, index, length_word);
            self.tally_items(
                table,
                index,
                Items {
                    length,
                    followed: length,
                    length_word,
                    item_kind,
                },
            );
            // The values have paths of their own, so what this one weighs is unknown.
            self.paths.tally(path).reached.opaque_objects += length;
        }
        for entry in entries {
            let step = if length < SAMPLE / 10 {
                self.paths.step(Step::Attribute(entry.key))
            } else {
                ANY_ATTRIBUTE
            };
            self.add_bound(
                owner,
                step,
                Binding {
                    word: entry.word,
                    value: entry.value,
                    owner: dict,
                },
            );
        }
        Some(())
    }
}
