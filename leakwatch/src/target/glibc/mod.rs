//! glibc malloc's headers, read from outside. They change as they are read, so each is checked.

#[cfg(any(test, fuzzing))]
pub mod fake;
mod header;
#[cfg(test)]
mod tests;
mod walk;

use std::ops::Range;

use self::header::{HEADER_BYTES, Header, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES};
pub use self::walk::{HeapWalker, visit_chunks};
use super::MemorySource;
use crate::observation::{BlockState, PAGE_SIZE};

/// The size and alignment of the heaps of every arena but the main one.
pub const ARENA_HEAP_BYTES: u64 = 64 << 20;

/// A block in a thread's cache of freed chunks still reads as in use.
pub fn block_state(memory: &impl MemorySource, address: u64, size: u64) -> BlockState {
    let read = || {
        let chunk = address.checked_sub(HEADER_BYTES)?;
        let header: Header = memory.value(chunk)?;
        if header.is_mapped() {
            return Some(BlockState::Mapped);
        }
        // malloc leaves a remainder in the chunk when it is too small to stand alone.
        let needed = size
            .checked_add(8)?
            .checked_next_multiple_of(16)?
            .max(MIN_CHUNK_BYTES);
        if !header.could_be_in_heap() || header.bytes().checked_sub(needed)? > 2 * MIN_CHUNK_BYTES {
            return None;
        }
        let next = memory
            .value::<Header>(chunk + header.bytes())
            .filter(|next| !next.follows_free_chunk())?;
        let beyond = next
            .could_be_in_heap()
            .then(|| memory.resident_value::<Header>(chunk + header.bytes() + next.bytes()));
        let is_next_free = beyond
            .flatten()
            .is_some_and(|h| h.follows_free_chunk() && h.previous_bytes == next.bytes());
        let before = if header.follows_free_chunk() {
            header.previous_bytes.min(MAX_CHUNK_BYTES)
        } else {
            0
        };
        let free_neighbour_bytes = before + if is_next_free { next.bytes() } else { 0 };
        Some(BlockState::InUse {
            chunk_bytes: header.bytes(),
            free_neighbour_bytes,
        })
    };
    read().unwrap_or(BlockState::Gone)
}

/// The size of the mapping at `start`, if one block has it to itself.
pub fn mapped_block(memory: &impl MemorySource, start: u64) -> Option<u64> {
    memory.resident_value::<Header>(start)?.mapping_bytes()
}

/// The used part of the arena heap at `base`, if there is one.
pub fn arena_heap(memory: &impl MemorySource, base: u64) -> Option<Range<u64>> {
    let [arena, previous, bytes, accessible]: [u64; 4] = memory.resident_value(base)?;
    // An arena's state lies right behind the header of its first heap.
    let is_heap = (32..=64).contains(&(arena % ARENA_HEAP_BYTES))
        && previous.is_multiple_of(ARENA_HEAP_BYTES)
        && (previous == 0) == (arena.wrapping_sub(base) < PAGE_SIZE)
        && (PAGE_SIZE..=accessible).contains(&bytes)
        && accessible <= ARENA_HEAP_BYTES;
    is_heap.then(|| base..base + bytes)
}
