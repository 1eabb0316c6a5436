//! Whether a word points to the start of a live block of pymalloc's or glibc's, and how large that is.

use super::types::MAX_BYTES;
use crate::observation::PAGE_SIZE;
use crate::target::Readable;
use crate::target::pymalloc::{HEADER_BYTES, PoolHeader};

/// The low bits of the size in a glibc chunk's header.
const PREVIOUS_IN_USE: u64 = 1;
const IS_MAPPED: u64 = 2;
const FLAGS: u64 = 7;
const MIN_CHUNK_BYTES: u64 = 32;
/// Two words lie before a block, of which its chunk needs only the second while it is in use.
const CHUNK_HEADER_BYTES: u64 = 16;
/// A short string or a low pointer passes for a size of this much or more, and in a heap of small
/// chunks it often leads to a true header. Debian's and Ubuntu's Python lie low, with their heaps.
const DOUBTFUL_BYTES: u64 = 64 << 10;
/// So many headers in a row are no chance.
const CONVINCING_CHUNKS: usize = 4;

pub fn pool_bytes(minor: u32) -> u64 {
    if minor <= 9 { 4 << 10 } else { 16 << 10 }
}

/// The bytes that can be used from `address` on.
pub fn block_bytes(memory: &mut impl Readable, minor: u32, address: u64) -> Option<u64> {
    let pool = address / pool_bytes(minor) * pool_bytes(minor);
    match memory
        .field::<PoolHeader>(pool, 0)
        .and_then(|header| header.block_bytes(pool_bytes(minor)))
    {
        Some(bytes) => (address - pool)
            .checked_sub(HEADER_BYTES)?
            .is_multiple_of(bytes)
            .then_some(bytes),
        None => malloc_bytes(memory, address),
    }
}

pub fn malloc_bytes(memory: &mut impl Readable, address: u64) -> Option<u64> {
    let chunk = address
        .checked_sub(CHUNK_HEADER_BYTES)
        .filter(|chunk| chunk.is_multiple_of(16))?;
    let [before, size]: [u64; 2] = memory.field(chunk, 0)?;
    let bytes = Some(size & !FLAGS).filter(|bytes| (MIN_CHUNK_BYTES..MAX_BYTES).contains(bytes))?;
    if size & IS_MAPPED != 0 {
        // `before` is the padding that aligned the block within its mapping.
        let is_mapping = size & FLAGS == IS_MAPPED
            && before < PAGE_SIZE
            && chunk % PAGE_SIZE == before
            && (before + bytes).is_multiple_of(PAGE_SIZE);
        return is_mapping.then_some(bytes - CHUNK_HEADER_BYTES);
    }
    if bytes >= DOUBTFUL_BYTES {
        let has_predecessor = size & PREVIOUS_IN_USE != 0
            || before >= MIN_CHUNK_BYTES
                && chunk_bytes(memory, chunk.checked_sub(before)?) == Some(before);
        // A vector's end points at the next chunk, and its last item lies where a size would.
        if !has_predecessor || begins_chunks(memory, address) {
            return None;
        }
    }
    let next = memory
        .word(chunk.checked_add(bytes)?, 8)
        .filter(|_| bytes.is_multiple_of(16))?;
    let is_in_use = next & (8 | IS_MAPPED | PREVIOUS_IN_USE) == PREVIOUS_IN_USE
        && (16..MAX_BYTES).contains(&next);
    is_in_use.then_some(bytes - 8)
}

/// `None` unless the header could be that of a chunk in a heap.
fn chunk_bytes(memory: &mut impl Readable, chunk: u64) -> Option<u64> {
    let size = memory.word(chunk, 8)?;
    (size & (8 | IS_MAPPED) == 0 && (MIN_CHUNK_BYTES..MAX_BYTES).contains(&size))
        .then_some(size & !FLAGS)
}

fn begins_chunks(memory: &mut impl Readable, address: u64) -> bool {
    (0..CONVINCING_CHUNKS)
        .try_fold(address, |chunk, _| {
            chunk.checked_add(chunk_bytes(memory, chunk)?)
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: u64 = 0x10_0000;

    /// Zeros, but for some words.
    struct Words<'a>(&'a [(u64, u64)]);

    impl Readable for Words<'_> {
        fn read_into(&mut self, address: u64, buffer: &mut [u8]) -> Option<()> {
            for (word, bytes) in (address..).step_by(8).zip(buffer.chunks_mut(8)) {
                let value = self
                    .0
                    .iter()
                    .find(|(offset, _)| BASE + offset == word)
                    .map_or(0, |(_, value)| *value);
                bytes.copy_from_slice(&value.to_ne_bytes()[..bytes.len()]);
            }
            Some(())
        }
    }

    #[test]
    fn a_chunk_counts_only_from_its_start_and_while_in_use() {
        let bytes = |words, offset| block_bytes(&mut Words(words), 11, BASE + offset);
        assert_eq!(bytes(&[(0x108, 0x41), (0x148, 0x31)], 0x110), Some(0x38));
        assert_eq!(bytes(&[(0x108, 0x41), (0x148, 0x31)], 0x120), None);
        assert_eq!(bytes(&[(0x108, 0x41), (0x148, 0x30)], 0x110), None);
        assert_eq!(bytes(&[(8, 0x4_0002)], 0x10), Some(0x3_fff0));
        assert_eq!(
            bytes(&[(0x30, 0x30), (0x38, 0x3_ffd2)], 0x40),
            Some(0x3_ffc0)
        );
        assert_eq!(bytes(&[(0x108, 0x4_0002)], 0x110), None);
    }

    #[test]
    fn a_low_pointer_is_no_size() {
        let bytes = |before| {
            let words = [
                (0xc8, 0x41),
                (0x100, before),
                (0x108, 0xa0_0000),
                (0xa0_0108, 0x31),
            ];
            malloc_bytes(&mut Words(&words), BASE + 0x110)
        };
        assert_eq!(bytes(0x40), Some(0x9f_fff8), "behind a free chunk");
        assert_eq!([0, 0x30, 0xa0_0000].map(bytes), [None; 3]);
    }

    #[test]
    fn the_end_of_a_vector_is_no_block() {
        let bytes = |chunks| {
            let mut words = vec![(0x108, 0x98_0001), (0x98_0108, 0x31)];
            words.extend((0..chunks).map(|chunk| (0x118 + 0x30 * chunk, 0x31)));
            malloc_bytes(&mut Words(&words), BASE + 0x110)
        };
        assert_eq!([1, 9].map(bytes), [Some(0x97_fff8), None]);
    }
}
