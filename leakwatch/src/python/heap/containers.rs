//! The items of CPython's containers, and the attributes of its instances. A container that changes
//! under a read gives some of its items, or addresses that the caller finds no object at.

use super::shape::{LENGTH, Shape, Type, flag};
use crate::python::code::string;
use crate::python::layout::Offsets;
use crate::target::Readable;

/// No real container is larger, and sums of these cannot overflow.
pub const MAX_LENGTH: u64 = 1 << 36;
const SET_LENGTH: u32 = 24;
/// Empty slots that may be passed over for each item that is asked for.
const SPARSENESS: u64 = 16;

#[derive(Clone, Copy)]
pub struct Entry {
    /// 0 where there is none.
    pub key: u64,
    pub value: u64,
    /// The address of the word that holds the value.
    pub word: u64,
}

pub type Visit<'a> = &'a mut dyn FnMut(Entry);

pub fn length_offset(shape: Shape) -> u32 {
    if shape == Shape::Set {
        SET_LENGTH
    } else {
        LENGTH
    }
}

pub fn length(memory: &mut impl Readable, shape: Shape, address: u64) -> Option<u64> {
    memory
        .word(address, length_offset(shape))
        .filter(|length| *length < MAX_LENGTH)
}

/// Roughly, of the table that holds each item.
pub fn slot_bytes(shape: Shape) -> u64 {
    match shape {
        Shape::Dict | Shape::Set => 40,
        Shape::Tuple => 0,
        _ => 8,
    }
}

/// Of the blocks that hold a container's items, spare room included where that is zeroed.
pub fn table_bytes(
    memory: &mut impl Readable,
    offsets: &Offsets,
    shape: Shape,
    address: u64,
    length: u64,
) -> Option<u64> {
    /// A set's first slots lie in the object.
    const INLINE_SET_SLOTS: u64 = 8;
    /// An empty dict has keys that all share.
    const FEWEST_DICT_SLOTS: u64 = 8;
    let bytes = match shape {
        Shape::List => 8 * memory.word(address, 32)?.clamp(length, length + 8),
        Shape::Set => {
            16 * memory
                .word(address, 32)?
                .checked_add(1)
                .filter(|slots| (INLINE_SET_SLOTS + 1..MAX_LENGTH).contains(slots))
                .unwrap_or(0)
        }
        Shape::Dict => match memory.field::<[u64; 2]>(address, 32)? {
            [keys, 0] if length > 0 => {
                let (slots, index_bytes, has_hashes) = dict_keys(memory, offsets, keys)?;
                let entry_bytes = if has_hashes { 24 } else { 16 };
                u64::from(offsets.keys_indices)
                    + index_bytes
                    + slots.max(FEWEST_DICT_SLOTS) * 2 / 3 * entry_bytes
            }
            _ => 8 * length,
        },
        _ => slot_bytes(shape) * length,
    };
    Some(bytes.next_multiple_of(16))
}

/// How many slots a dict's keys have, the bytes of their index, and whether each entry has its hash.
fn dict_keys(memory: &mut impl Readable, offsets: &Offsets, keys: u64) -> Option<(u64, u64, bool)> {
    if offsets.minor <= 10 {
        let slots = memory
            .word(keys, 8)
            .filter(|slots| slots.is_power_of_two() && *slots < MAX_LENGTH)?;
        let width = [1, 2, 4, 8][[0x80, 0x8000, 0x8000_0000].partition_point(|most| *most < slots)];
        return Some((slots, slots * width, true));
    }
    let [log_slots, log_bytes, kind]: [u8; 3] = memory.field(keys, 8)?;
    (log_slots <= log_bytes && log_bytes < 40 && kind < 3)
        .then(|| (1 << log_slots, 1 << log_bytes, kind == 0))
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
        Shape::Tuple => words(
            memory,
            address.checked_add(offsets.tuple_items.into())?,
            count,
            visit,
        ),
        Shape::Set => set_items(memory, address, count, visit),
        Shape::Deque => deque_items(memory, address, count, visit),
        _ => {
            let [keys, values]: [u64; 2] = memory.field(address, 32)?;
            dict_items(memory, offsets, keys, values, count, visit)
        }
    }
}

pub fn words(memory: &mut impl Readable, array: u64, count: u64, visit: Visit) -> Option<()> {
    for word in (0..count).map(|index| array.wrapping_add(8 * index)) {
        visit(Entry {
            key: 0,
            value: memory.word(word, 0)?,
            word,
        });
    }
    Some(())
}

fn set_items(memory: &mut impl Readable, address: u64, count: u64, visit: Visit) -> Option<()> {
    const DELETED: u64 = u64::MAX;
    let [mask, table]: [u64; 2] = memory.field(address, 32)?;
    let entries = (0..=mask.min(SPARSENESS * (count + 8)))
        .map(|index| table.wrapping_add(16 * index))
        .map_while(|word| Some((word, memory.field::<[u64; 2]>(word, 0)?)));
    for (word, [value, _]) in entries
        .filter(|(_, [key, hash])| *key != 0 && *hash != DELETED)
        .take(count as usize)
    {
        visit(Entry {
            key: 0,
            value,
            word,
        });
    }
    Some(())
}

/// A chain of blocks, each with a link, 64 items and another link.
fn deque_items(
    memory: &mut impl Readable,
    address: u64,
    mut count: u64,
    visit: Visit,
) -> Option<()> {
    const BLOCK_ITEMS: u64 = 64;
    let [mut block, _, mut first]: [u64; 3] = memory.field(address, 24)?;
    while count > 0 && first < BLOCK_ITEMS {
        let here = count.min(BLOCK_ITEMS - first);
        words(memory, block.wrapping_add(8 + 8 * first), here, visit)?;
        (count, first, block) = (
            count - here,
            0,
            memory.word(block, 8 + 8 * BLOCK_ITEMS as u32)?,
        );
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
    let (_, index_bytes, has_hashes) = dict_keys(memory, offsets, keys)?;
    let used = memory
        .word(keys, offsets.keys_entry_count)?
        .min(index_bytes)
        .min(SPARSENESS * (count + 8));
    let (entry_bytes, key_offset) = if has_hashes { (24, 8) } else { (16, 0) };
    let first = keys.wrapping_add(u64::from(offsets.keys_indices) + index_bytes);
    // Since 3.13 an instance has room for only as many values as its class had keys when it was made.
    let room = if values != 0 && offsets.values_items > 0 {
        memory.field::<u8>(values, 0)?.into()
    } else {
        used
    };
    let entry = |index: u64| {
        let key_word = first.wrapping_add(entry_bytes * index + key_offset);
        let [key, value]: [u64; 2] = memory.field(key_word, 0)?;
        if values == 0 {
            return Some(Entry {
                key,
                value,
                word: key_word.wrapping_add(8),
            });
        }
        let word = values.wrapping_add(8 * index + u64::from(offsets.values_items));
        Some(Entry {
            key,
            value: memory.word(word, 0)?,
            word,
        })
    };
    let entries = (0..used.min(room))
        .map_while(entry)
        .filter(|entry| entry.key != 0 && entry.value != 0);
    entries.take(count as usize).for_each(visit);
    Some(())
}

pub fn look_up(
    memory: &mut impl Readable,
    offsets: &Offsets,
    dict: u64,
    name: &str,
) -> Option<u64> {
    // The interpreter's own entries come first.
    const SEARCHED: u64 = 24;
    let mut entries = Vec::new();
    items(memory, offsets, Shape::Dict, dict, SEARCHED, &mut |entry| {
        entries.push(entry)
    })?;
    find(memory, offsets, &entries, name)
}

/// The value whose key is this string.
pub fn find(
    memory: &mut impl Readable,
    offsets: &Offsets,
    entries: &[Entry],
    name: &str,
) -> Option<u64> {
    let length = name.chars().count() as u64;
    let is_wanted = |entry: &&Entry| {
        memory.word(entry.key, LENGTH) == Some(length)
            && string(memory, offsets, entry.key).as_deref() == Some(name)
    };
    entries.iter().find(is_wanted).map(|entry| entry.value)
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
        return memory
            .word(address, kind.dict_offset?)
            .filter(|dict| *dict != 0);
    }
    let [before, dict]: [u64; 2] = memory.field(address.checked_sub(32)?, 0)?;
    let values = match offsets.minor {
        11 if dict == 0 => before,
        12 if dict & 1 == 1 => dict.wrapping_add(1),
        13.. if dict == 0 && kind.flags & flag::INLINE_VALUES != 0 => address + kind.basic_bytes,
        _ => return (dict != 0).then_some(dict),
    };
    let keys = memory
        .word(kind.address, offsets.type_cached_keys)
        .filter(|_| values != 0)?;
    dict_items(memory, offsets, keys, values, MAX_SHARED_KEYS, visit).and(None)
}
