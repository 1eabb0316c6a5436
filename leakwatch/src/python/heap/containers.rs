//! The items of CPython's containers, and the attributes of its instances. A container that changes
//! under a read gives some of its items, or addresses that the caller finds no object at.

use super::types::{LENGTH, Shape, Type, flag};
use crate::python::code::string;
use crate::python::version::Offsets;
use crate::target::Readable;

/// No real container is larger, and sums of these cannot overflow.
pub const MAX_LENGTH: u64 = 1 << 36;
const SET_LENGTH: u32 = 24;
/// Empty slots that may be passed over for each item that is asked for.
const SPARSENESS: u64 = 16;

/// A key, or 0 where there is none, and a value.
pub type Visit<'a> = &'a mut dyn FnMut(u64, u64);

pub fn length(memory: &mut impl Readable, shape: Shape, address: u64) -> Option<u64> {
    memory.word(address, if shape == Shape::Set { SET_LENGTH } else { LENGTH }).filter(|length| *length < MAX_LENGTH)
}

/// Roughly, of the table that holds each item.
pub fn slot_bytes(shape: Shape) -> u64 {
    match shape {
        Shape::Dict | Shape::Set => 40,
        Shape::Tuple => 0,
        _ => 8,
    }
}

/// The first `count` items.
pub fn items(
    memory: &mut impl Readable,
    offsets: &Offsets,
    shape: Shape,
    address: u64,
    count: u64,
    visit: Visit,
) -> Option<()> {
    match shape {
        Shape::List => {
            let array = memory.word(address, 24)?;
            words(memory, array, count, visit)
        }
        Shape::Tuple => words(memory, address.checked_add(offsets.tuple_items.into())?, count, visit),
        Shape::Set => set_items(memory, address, count, visit),
        Shape::Deque => deque_items(memory, address, count, visit),
        _ => {
            let [keys, values]: [u64; 2] = memory.field(address, 32)?;
            dict_items(memory, offsets, keys, values, count, visit)
        }
    }
}

fn words(memory: &mut impl Readable, array: u64, count: u64, visit: Visit) -> Option<()> {
    (0..count).try_for_each(|index| memory.word(array.wrapping_add(8 * index), 0).map(|item| visit(0, item)))
}

fn set_items(memory: &mut impl Readable, address: u64, count: u64, visit: Visit) -> Option<()> {
    const DELETED: u64 = u64::MAX;
    let [mask, table]: [u64; 2] = memory.field(address, 32)?;
    let entries = (0..=mask.min(SPARSENESS * (count + 8)))
        .map_while(|index| memory.field::<[u64; 2]>(table.wrapping_add(16 * index), 0));
    entries.filter(|[key, hash]| *key != 0 && *hash != DELETED).take(count as usize).for_each(|[key, _]| visit(0, key));
    Some(())
}

/// A chain of blocks, each with a link, 64 items and another link.
fn deque_items(memory: &mut impl Readable, address: u64, mut count: u64, visit: Visit) -> Option<()> {
    const BLOCK_ITEMS: u64 = 64;
    let [mut block, _, mut first]: [u64; 3] = memory.field(address, 24)?;
    while count > 0 && first < BLOCK_ITEMS {
        let here = count.min(BLOCK_ITEMS - first);
        words(memory, block.wrapping_add(8 + 8 * first), here, visit)?;
        (count, first, block) = (count - here, 0, memory.word(block, 8 + 8 * BLOCK_ITEMS as u32)?);
    }
    Some(())
}

/// `values` is 0 unless they are kept apart from keys that many instances share.
fn dict_items(
    memory: &mut impl Readable,
    offsets: &Offsets,
    keys: u64,
    values: u64,
    count: u64,
    visit: Visit,
) -> Option<()> {
    let (index_bytes, has_hashes) = if offsets.minor <= 10 {
        let slots = memory.word(keys, 8).filter(|slots| slots.is_power_of_two() && *slots < MAX_LENGTH)?;
        (slots * [1, 2, 4, 8][[0x80, 0x8000, 0x8000_0000].partition_point(|most| *most < slots)], true)
    } else {
        let [_, log_bytes, kind]: [u8; 3] = memory.field(keys, 8)?;
        (1 << Some(log_bytes).filter(|log| *log < 40 && kind < 3)?, kind == 0)
    };
    let used = memory.word(keys, offsets.keys_entry_count)?.min(index_bytes).min(SPARSENESS * (count + 8));
    let (entry_bytes, key_offset) = if has_hashes { (24, 8) } else { (16, 0) };
    let first = keys.wrapping_add(u64::from(offsets.keys_indices) + index_bytes);
    // Since 3.13 an instance has room for only as many values as its class had keys when it was made.
    let room = if values != 0 && offsets.values_items > 0 { memory.field::<u8>(values, 0)?.into() } else { used };
    let entry = |index: u64| {
        let [key, value]: [u64; 2] = memory.field(first.wrapping_add(entry_bytes * index), key_offset)?;
        Some((
            key,
            if values == 0 { value } else { memory.word(values.wrapping_add(8 * index), offsets.values_items)? },
        ))
    };
    let entries = (0..used.min(room)).map_while(entry).filter(|(key, value)| *key != 0 && *value != 0);
    entries.take(count as usize).for_each(|(key, value)| visit(key, value));
    Some(())
}

pub fn look_up(memory: &mut impl Readable, offsets: &Offsets, dict: u64, name: &str) -> Option<u64> {
    // The interpreter's own entries come first.
    const SEARCHED: u64 = 24;
    let mut entries = Vec::new();
    items(memory, offsets, Shape::Dict, dict, SEARCHED, &mut |key, value| entries.push((key, value)))?;
    let is_wanted = |(key, _): &(u64, u64)| {
        memory.word(*key, LENGTH) == Some(name.len() as u64) && string(memory, offsets, *key).as_deref() == Some(name)
    };
    entries.into_iter().find(is_wanted).map(|(_, value)| value)
}

/// Visits the attributes that are kept without a dict, or else returns the instance's dict.
pub fn attributes(
    memory: &mut impl Readable,
    offsets: &Offsets,
    kind: &Type,
    address: u64,
    visit: Visit,
) -> Option<u64> {
    const MAX_SHARED_KEYS: u64 = 64;
    if offsets.minor <= 10 || kind.flags & flag::MANAGED_DICT == 0 {
        return memory.word(address, kind.dict_offset?).filter(|dict| *dict != 0);
    }
    let [before, dict]: [u64; 2] = memory.field(address.checked_sub(32)?, 0)?;
    let values = match offsets.minor {
        11 if dict == 0 => before,
        12 if dict & 1 == 1 => dict.wrapping_add(1),
        13.. if dict == 0 && kind.flags & flag::INLINE_VALUES != 0 => address + kind.basic_bytes,
        _ => return (dict != 0).then_some(dict),
    };
    let keys = memory.word(kind.address, offsets.type_cached_keys).filter(|_| values != 0)?;
    dict_items(memory, offsets, keys, values, MAX_SHARED_KEYS, visit).and(None)
}
