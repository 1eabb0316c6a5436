use super::fake::{BASE, FakeHeap};
use super::*;
use crate::observation::{HeapWalk, MIB, Occupant, SizeClass};

fn walk(heap: &FakeHeap, asked: &[u64]) -> HeapWalk {
    let found = HeapWalker::default()
        .heap_walk_until(heap, vec![heap.range()], asked, || false)
        .unwrap();
    assert_eq!(heap.absent_reads.get(), 0);
    found
}

fn block(bytes: u64) -> Occupant {
    Occupant::Block(SizeClass::of(bytes))
}

#[test]
fn a_mapped_block_is_as_large_as_its_mapping_in_every_glibc() {
    let mut heap = FakeHeap::of(&[]);
    for (header, expected) in [
        ([0, MIB | 2], Some(MIB)),
        // From 2.43 on, without and with huge pages.
        ([0, (MIB - 16) | 2], Some(MIB)),
        ([1, (2 * MIB - 16) | 2], Some(2 * MIB)),
        ([0, 2], None),
        ([1, MIB | 2], None),
        ([48, (MIB - 16) | 2], None),
        ([0, (MIB - 32) | 2], None),
        ([0, MIB | 1], None),
        ([0, u64::MAX - 13], None),
    ] {
        heap.write(BASE, &header);
        assert_eq!(mapped_block(&heap, BASE), expected, "{header:x?}");
    }
}

#[test]
fn a_guess_at_an_address_reads_no_absent_page() {
    let mut heap = FakeHeap::of(&[]);
    heap.write(BASE, &[0, MIB | 2]);
    heap.absent_pages.insert(0);
    assert_eq!(
        (
            mapped_block(&heap, BASE),
            arena_heap(&heap, BASE),
            heap.absent_reads.get()
        ),
        (None, None, 0)
    );
}

#[test]
fn an_arenas_heap_is_known_by_its_header() {
    let mut heap = FakeHeap::of(&[]);
    for (header, expected) in [
        ([BASE + 48, 0, MIB, 2 * MIB], Some(BASE..BASE + MIB)),
        (
            [
                BASE - ARENA_HEAP_BYTES + 48,
                BASE - ARENA_HEAP_BYTES,
                MIB,
                MIB,
            ],
            Some(BASE..BASE + MIB),
        ),
        ([BASE + 48, 0, 2 * MIB, MIB], None),
        ([BASE + 48, 0, u64::MAX, u64::MAX], None),
        ([0; 4], None),
    ] {
        heap.write(BASE, &header);
        assert_eq!(arena_heap(&heap, BASE), expected, "{header:x?}");
    }
}

#[test]
fn a_blocks_state_comes_from_the_headers_around_it() {
    let mut heap = FakeHeap::of(&[
        (64, true),
        (2048, false),
        (112, true),
        (1024, false),
        (64, true),
    ]);
    let (freed, kept) = (BASE + 64 + 16, BASE + 64 + 2048 + 16);
    assert_eq!(
        block_state(&heap, kept, 100),
        BlockState::InUse {
            chunk_bytes: 112,
            free_neighbour_bytes: 3072
        }
    );
    assert_eq!(block_state(&heap, freed, 2040), BlockState::Gone);
    assert_eq!(
        block_state(&heap, kept, 500),
        BlockState::Gone,
        "a smaller block has taken its place"
    );
    assert_eq!(block_state(&heap, 8, u64::MAX), BlockState::Gone);
    heap.write(BASE, &[0, (MIB - 16) | 2]);
    assert_eq!(block_state(&heap, BASE + 16, MIB - 32), BlockState::Mapped);
}

#[test]
fn a_walk_tallies_every_chunk_and_says_what_lies_at_an_address() {
    let heap = FakeHeap::of(&[(48, true), (4096, false), (512, true)].repeat(100));
    let found = walk(&heap, &[BASE + 20, BASE + 100, BASE + 4200]);
    let tally = |occupant| {
        (
            found.occupants[&occupant].chunks,
            found.occupants[&occupant].resident_bytes,
        )
    };
    let free_bytes = heap.bytes.len() as u64 - 56_000;
    assert_eq!(
        [block(48), block(512), Occupant::Free].map(tally),
        [(100, 4800), (100, 51_200), (101, free_bytes)]
    );
    assert_eq!(
        found.at.into_values().collect::<Vec<_>>(),
        [block(48), Occupant::Free, block(512)]
    );
}

#[test]
fn pages_that_were_given_back_are_neither_read_nor_counted() {
    let mut heap = FakeHeap::of(&[(64, true), (16 * PAGE_SIZE, true), (64, true)]);
    heap.absent_pages.extend(1..11);
    assert_eq!(
        walk(&heap, &[]).occupants[&block(16 * PAGE_SIZE)].resident_bytes,
        6 * PAGE_SIZE
    );
}

#[test]
fn a_walk_finds_the_chain_again_behind_a_corrupt_header() {
    for size_word in [0, 1, 17, 41, MIB | 2, (1 << 43) | 1, u64::MAX] {
        let mut heap = FakeHeap::of(&[(64, true); 1000]);
        heap.write(BASE + 500 * 64, &[u64::MAX, size_word]);
        // The chunk before it may read as free, since its flag lies in that header.
        let chunks = walk(&heap, &[]).occupants[&block(64)].chunks;
        assert!(
            (998..=999).contains(&chunks),
            "{chunks} chunks with {size_word:x}"
        );
    }
}

#[test]
fn a_walk_that_passes_its_deadline_gives_no_partial_tally() {
    let heap = FakeHeap::of(&[(2 * PAGE_SIZE, true); 100]);
    let reads = std::cell::Cell::new(0);
    let is_late = || reads.replace(reads.get() + 1) >= 20;
    assert!(
        HeapWalker::default()
            .heap_walk_until(&heap, vec![heap.range()], &[], is_late)
            .is_none()
    );
    assert_eq!(reads.get(), 21, "nothing is tried once it is late");
}
