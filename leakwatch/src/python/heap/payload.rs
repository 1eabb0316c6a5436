//! The sizes of the buffers behind strings, numpy arrays and tensors. Their contents are not read.

use super::types::LENGTH;
use crate::python::version::Offsets;
use crate::target::Readable;

const MAX_BYTES: u64 = 1 << 44;

pub fn text(memory: &mut impl Readable, offsets: &Offsets, address: u64) -> Option<u64> {
    let width = memory.field::<u8>(address, offsets.string_state)? >> 2 & 7;
    Some(u64::from(offsets.string_ascii_data) + memory.word(address, LENGTH)?.min(MAX_BYTES) * u64::from(width))
}

/// The bytes that the array owns, and the object that it is a view of, or 0.
pub fn array(memory: &mut impl Readable, address: u64) -> Option<(u64, u64)> {
    const MAX_AXES: u32 = 64;
    let [axes, lengths, strides, base]: [u64; 4] = memory.field(address, 24)?;
    let mut extent =
        |axis: u32| memory.word(lengths, 8 * axis)?.checked_mul(memory.field::<i64>(strides, 8 * axis)?.unsigned_abs());
    let owned = (0..(axes as u32).min(MAX_AXES)).filter(|_| base == 0).filter_map(&mut extent).max();
    Some((owned.unwrap_or(0).min(MAX_BYTES), base))
}

pub struct Tensor {
    /// Views share it.
    pub storage: u64,
    pub bytes: u64,
    pub has_history: bool,
}

/// The header before each class's first field differs between releases, but is the same for both,
/// so the place of the storage pointer in the one gives the place of the size in the other.
pub fn tensor(memory: &mut impl Readable, [tensor_vtable, storage_vtable]: [u64; 2], address: u64) -> Option<Tensor> {
    const DATA_POINTER_BYTES: u32 = 32;
    let mut find = |base: u64, offsets: &[u32], vtable| {
        offsets.iter().find_map(|offset| {
            let pointer = memory.word(base, *offset)?;
            (memory.word(pointer, 0)? == vtable).then_some((*offset, pointer))
        })
    };
    let (_, tensor) = find(address, &[16, 24], tensor_vtable)?;
    let (header, storage) = find(tensor, &[16, 24], storage_vtable)?;
    let bytes = memory.word(storage, header + DATA_POINTER_BYTES).filter(|bytes| *bytes < MAX_BYTES)?;
    Some(Tensor { storage, bytes, has_history: memory.word(tensor, header + 8)? != 0 })
}
