//! The buffers behind bytearrays, mappings and NumPy arrays. Only their sizes are read.

use super::containers;
use super::graph::Origin;
use super::paths::{INTERNAL, ITEM};
use super::source::Objects;
use super::types::{MAX_BYTES, Shape};
use super::walk::{Pending, Walk};
use crate::observation::Content;
use crate::target::Readable;

/// The fields of NumPy's `PyArrayObject` that matter here. They are the same in NumPy 1 and 2.
pub struct Array {
    data: u64,
    /// From its first item to its last.
    pub extent_bytes: u64,
    /// Of its items alone, which for a column of a table is far less.
    used_bytes: u64,
    /// The object that it is a view of, or 0.
    base: u64,
    has_objects: bool,
}

impl Array {
    pub fn read(memory: &mut impl Readable, address: u64) -> Option<Self> {
        const MAX_AXES: u32 = 64;
        const DTYPE_KIND: u32 = 24;
        let [data, axes, lengths, strides, base, dtype]: [u64; 6] = memory.field(address, 16)?;
        let (mut extent_bytes, mut items) = (0, 1_u64);
        for axis in 0..(axes as u32).min(MAX_AXES) {
            let length = memory.word(lengths, 8 * axis)?;
            let stride = memory.field::<i64>(strides, 8 * axis)?.unsigned_abs();
            extent_bytes = length.checked_mul(stride)?.max(extent_bytes);
            items = items.checked_mul(length)?;
        }
        // Its items' size lies in different places in NumPy 1 and 2, and is seldom above 8.
        let used_bytes = items.saturating_mul(8).min(extent_bytes);
        let has_objects = memory.field::<u8>(dtype, DTYPE_KIND) == Some(b'O');
        (items > 0 && extent_bytes < MAX_BYTES).then_some(Self {
            data,
            extent_bytes,
            used_bytes,
            base,
            has_objects,
        })
    }
}

impl<M: Objects> Walk<'_, M> {
    /// A buffer that an array and a tensor both lead to is counted once.
    pub fn add_buffer(
        &mut self,
        owner: Origin,
        content: Content,
        start: u64,
        bytes: u64,
    ) -> Option<()> {
        let buffer = (1..MAX_BYTES)
            .contains(&bytes)
            .then(|| self.add_part(owner, start & !7))??;
        self.charge_buffer(buffer, content, start, bytes);
        Some(())
    }

    pub fn add_bytearray(&mut self, object: Origin, address: u64) -> Option<()> {
        let [length, _, start]: [u64; 3] = self.memory.field(address, 16)?;
        self.add_buffer(object, Content::Buffers, start, length)
    }

    pub fn add_mapping(&mut self, object: Origin, address: u64) -> Option<()> {
        let [start, bytes]: [u64; 2] = self.memory.field(address, 16)?;
        self.add_buffer(object, Content::Buffers, start, bytes)
    }

    pub fn add_array(
        &mut self,
        object: Origin,
        address: u64,
        is_mostly_unused: bool,
    ) -> Option<()> {
        let array = Array::read(self.memory, address)?;
        if array.base != 0 {
            let index = self.type_of(array.base)?;
            let kind = self.types.all[index].kind.clone();
            let base = (kind.shape == Shape::Array)
                .then(|| Array::read(self.memory, array.base))
                .flatten();
            let is_mostly_unused =
                base.is_some_and(|base| 2 * array.used_bytes <= base.extent_bytes);
            if self.graph.link(object.node, array.base) {
                self.queue.push(Pending {
                    address: array.base,
                    from: object,
                    step: INTERNAL,
                    is_mostly_unused,
                });
            }
            // Only the array tells the size of what an extension's object keeps for it.
            if !kind.may_own_blocks {
                return None;
            }
        }
        let content = if is_mostly_unused {
            Content::ArrayViews
        } else {
            Content::Arrays
        };
        self.add_buffer(object, content, array.data, array.extent_bytes)?;
        if array.has_objects {
            let count = (array.extent_bytes / 8).min(self.graph.room());
            self.is_capped |= count < array.extent_bytes / 8;
            containers::words(self.memory, array.data, count, &mut |entry| {
                if self.graph.link(object.node, entry.value) {
                    self.queue.push(Pending {
                        address: entry.value,
                        from: object,
                        step: ITEM,
                        is_mostly_unused: false,
                    });
                }
            });
        }
        Some(())
    }
}
