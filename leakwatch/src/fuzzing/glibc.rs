//! Reads a glibc heap whose headers were overwritten.

use crate::observation::{BlockState, PAGE_SIZE};
use crate::target::glibc::fake::{BASE, FakeHeap};
use crate::target::glibc::{self, HeapWalker};

/// The first 64 bytes choose the chunks. Each nine after them choose a word and what it becomes, or
/// a page that is absent.
pub fn glibc_heap(bytes: &[u8]) {
    let (layout, edits) = bytes.split_at(bytes.len().min(64));
    let chunks: Vec<_> = layout
        .iter()
        .map(|byte| (32 + 16 * u64::from(byte / 8).pow(2), byte % 4 != 0))
        .collect();
    let mut heap = FakeHeap::of(&chunks);
    let length = heap.bytes.len() as u64;
    let mut starts = vec![BASE];
    for (bytes, _) in &chunks {
        starts.push(starts[starts.len() - 1] + bytes);
    }
    for &[a, b, c, d, e, f, g, h, how] in edits.as_chunks().0 {
        let place = u64::from(u32::from_ne_bytes([a, b, c, d]));
        let number = u64::from(u32::from_ne_bytes([e, f, g, h]));
        let address = match place % 4 {
            0 => BASE + place % (length / 8) * 8,
            _ => starts[(place / 8) as usize % starts.len()] + place / 4 % 2 * 8,
        };
        match how % 5 {
            0 => heap.write(address, &[number << (how / 5)]),
            1 => heap.write(address, &[u64::MAX - number % (2 * PAGE_SIZE)]),
            2 => heap.write(address, &[number % length]),
            // A size that leads to another header.
            3 => heap.write(
                address,
                &[starts[number as usize % starts.len()].wrapping_sub(address & !15) | 1],
            ),
            _ => drop(heap.absent_pages.insert((address - BASE) / PAGE_SIZE)),
        }
    }

    let found = HeapWalker::default().heap_walk_until(&heap, vec![heap.range()], &starts, || false);
    let found = found.expect("so small a heap is within the allowance");
    assert!(
        found
            .occupants
            .values()
            .map(|tally| tally.resident_bytes)
            .sum::<u64>()
            <= length
    );
    assert!(found.at.keys().all(|address| starts.contains(address)));
    assert!(
        glibc::arena_heap(&heap, BASE)
            .is_none_or(|used| used.end - used.start <= glibc::ARENA_HEAP_BYTES)
    );
    assert!(
        glibc::mapped_block(&heap, BASE)
            .is_none_or(|bytes| bytes > 0 && bytes.is_multiple_of(PAGE_SIZE))
    );
    assert_eq!(
        heap.absent_reads.get(),
        0,
        "a read of an absent page would change the job"
    );
    for (start, (bytes, _)) in starts.iter().zip(chunks) {
        if let BlockState::InUse { chunk_bytes, .. } =
            glibc::block_state(&heap, start + 16, bytes - 8)
        {
            assert!((bytes..=bytes + 64).contains(&chunk_bytes));
        }
    }
}
