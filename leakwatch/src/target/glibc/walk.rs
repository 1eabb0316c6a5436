//! Walks a running process's heaps from chunk to chunk, and tallies them by size.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::header::{HEADER_BYTES, Header, MAX_CHUNK_BYTES};
use crate::observation::{HeapWalk, MIB, Occupant, PAGE_SIZE, SizeClass, Tally};
use crate::target::MemorySource;

/// Of heaps that are larger than this in all when first seen, only the newest part is walked.
const WALKED_AT_FIRST: u64 = 96 * MIB;
/// A heap walk is given up once it has read this much. Each read counts as a page at least.
const MAX_READ_BYTES: u64 = 512 * MIB;
/// Or once it has taken this long: each read can wait for the job's `mmap_lock`.
const MAX_TIME: Duration = Duration::from_secs(2);
const MAX_WINDOW_BYTES: u64 = 128 << 10;
/// So many plausible headers in a row are taken for the true chain.
const CONVINCING_CHAIN: usize = 6;

#[derive(Default)]
pub struct HeapWalker {
    /// Where the walk of each heap begins, by the heap's start. It stays, so that heap walks compare.
    anchors: Option<HashMap<u64, u64>>,
}

impl HeapWalker {
    /// `asked` must be sorted. `None` if the heaps are too large, too damaged or too slow to read, or the process is gone.
    pub fn heap_walk(
        &mut self,
        memory: &impl MemorySource,
        heaps: Vec<Range<u64>>,
        asked: &[u64],
    ) -> Option<HeapWalk> {
        let deadline = Instant::now() + MAX_TIME;
        self.heap_walk_until(memory, heaps, asked, || Instant::now() > deadline)
    }

    /// `is_late` is asked before each read.
    pub fn heap_walk_until(
        &mut self,
        memory: &impl MemorySource,
        heaps: Vec<Range<u64>>,
        asked: &[u64],
        is_late: impl Fn() -> bool,
    ) -> Option<HeapWalk> {
        let anchors = self.anchors.get_or_insert_with(|| {
            let total: u64 = heaps.iter().map(|heap| heap.end - heap.start).sum();
            let skipped_share = 1.0 - (WALKED_AT_FIRST as f64 / total.max(1) as f64).min(1.0);
            let skipped = |heap: &Range<u64>| {
                ((heap.end - heap.start) as f64 * skipped_share) as u64 & !(PAGE_SIZE - 1)
            };
            heaps
                .iter()
                .map(|heap| (heap.start, heap.start + skipped(heap)))
                .collect()
        });
        let mut heap_walk = HeapWalk::default();
        let mut tallies = FxHashMap::<Occupant, Tally>::default();
        let mut allowance = MAX_READ_BYTES;
        let mut resident_bytes = 0;
        for heap in heaps {
            let range = anchors
                .get(&heap.start)
                .copied()
                .unwrap_or(heap.start)
                .min(heap.end)..heap.end;
            // The page table is an eighth of a page for each 2 MiB, but costs more than a copy does.
            allowance = allowance
                .checked_sub((range.end - range.start) / 64)
                .filter(|_| !is_late())?;
            let mut asked = asked[asked.partition_point(|address| *address < range.start)..]
                .iter()
                .peekable();
            let mut walk = Walk {
                memory,
                resident: memory.residency(&range)?,
                range,
                window: Vec::new(),
                window_start: 0,
                allowance,
                is_late: &is_late,
            };
            resident_bytes += walk
                .resident
                .iter()
                .filter(|is_resident| **is_resident)
                .count() as u64
                * PAGE_SIZE;
            walk.visit(|chunk, occupant, resident_bytes| {
                let tally = tallies.entry(occupant).or_default();
                tally.resident_bytes += resident_bytes;
                tally.chunks += 1;
                while let Some(address) = asked.next_if(|address| **address < chunk.end) {
                    heap_walk
                        .at
                        .extend(chunk.contains(address).then_some((*address, occupant)));
                }
            });
            allowance = Some(walk.allowance).filter(|left| *left > 0)?;
        }
        // Chunks that change under the walk cost it a few. Losing most of the heap is damage.
        let in_chunks: u64 = tallies.values().map(|tally| tally.resident_bytes).sum();
        heap_walk.occupants = tallies.into_iter().collect();
        (resident_bytes <= 2 * in_chunks + 4 * MIB).then_some(heap_walk)
    }
}

/// All of one heap's, as far as they can be read before it `is_late`.
pub fn visit_chunks(
    memory: &impl MemorySource,
    heap: Range<u64>,
    is_late: &dyn Fn() -> bool,
    mut found: impl FnMut(Range<u64>, Occupant),
) -> Option<()> {
    let mut walk = Walk {
        memory,
        resident: memory.residency(&heap)?,
        range: heap,
        window: Vec::new(),
        window_start: 0,
        allowance: u64::MAX,
        is_late,
    };
    walk.visit(|chunk, occupant, _| found(chunk, occupant));
    Some(())
}

struct Walk<'a, M> {
    memory: &'a M,
    range: Range<u64>,
    resident: Vec<bool>,
    window: Vec<u8>,
    window_start: u64,
    /// The bytes that may still be read. At zero the walk has failed.
    allowance: u64,
    is_late: &'a dyn Fn() -> bool,
}

impl<M: MemorySource> Walk<'_, M> {
    fn visit(&mut self, mut found: impl FnMut(Range<u64>, Occupant, u64)) {
        let mut position = self.find_chain(self.range.start);
        while let Some(start) = position {
            let Some(header) = self
                .header(start)
                .filter(|header| self.fits(start, *header))
            else {
                position = self.find_chain(start + HEADER_BYTES);
                continue;
            };
            let chunk = start..(start + header.bytes()).min(self.range.end);
            // The last chunk is the unused top of the heap.
            let is_free = self
                .header(chunk.end)
                .is_none_or(Header::follows_free_chunk);
            let occupant = if is_free {
                Occupant::Free
            } else {
                Occupant::Block(SizeClass::of(header.bytes()))
            };
            position = (chunk.end < self.range.end).then_some(chunk.end);
            found(chunk.clone(), occupant, self.resident_bytes(&chunk));
        }
    }

    /// The top may reach past the end as it was a moment ago, but only to a page's boundary.
    fn fits(&self, start: u64, header: Header) -> bool {
        let end = start + header.bytes().min(MAX_CHUNK_BYTES);
        header.could_be_in_heap()
            && (end <= self.range.end
                || (end.is_multiple_of(PAGE_SIZE) && end < self.range.end + 64 * MIB))
    }

    fn page(&self, address: u64) -> usize {
        ((address - self.range.start) / PAGE_SIZE) as usize
    }

    fn is_resident(&self, address: u64) -> bool {
        address < self.range.end && self.resident[self.page(address)]
    }

    fn resident_bytes(&self, chunk: &Range<u64>) -> u64 {
        let absent = self.resident[self.page(chunk.start)..self.page(chunk.end)]
            .iter()
            .filter(|is_there| !**is_there);
        (chunk.end - chunk.start).saturating_sub(absent.count() as u64 * PAGE_SIZE)
    }

    fn spend(&mut self, bytes: u64) -> Option<()> {
        self.allowance = self.allowance.saturating_sub(bytes.max(PAGE_SIZE));
        if self.allowance > 0 && (self.is_late)() {
            self.allowance = 0;
        }
        (self.allowance > 0).then_some(())
    }

    fn header_in_window(&self, address: u64) -> Option<Header> {
        let bytes = self
            .window
            .get(address.checked_sub(self.window_start)? as usize..)?;
        Some(bytemuck::pod_read_unaligned(
            bytes.get(..HEADER_BYTES as usize)?,
        ))
    }

    /// Reads more at a time while chunks are small, and only a header where they are large.
    fn header(&mut self, address: u64) -> Option<Header> {
        if let Some(header) = self.header_in_window(address) {
            return Some(header);
        }
        let is_dense =
            address.wrapping_sub(self.window_start + self.window.len() as u64) < PAGE_SIZE;
        let wanted = if is_dense {
            (2 * self.window.len() as u64).clamp(PAGE_SIZE, MAX_WINDOW_BYTES)
        } else {
            512
        };
        let pages = self
            .resident
            .get(self.page(address)..)?
            .iter()
            .take(wanted.div_ceil(PAGE_SIZE) as usize + 1);
        let readable = (pages.take_while(|is_there| **is_there).count() as u64 * PAGE_SIZE)
            .checked_sub(address % PAGE_SIZE)?;
        self.spend(wanted.min(readable))?;
        self.window.resize(wanted.min(readable) as usize, 0);
        self.window_start = address;
        if self.memory.read(address, &mut self.window).is_none() {
            self.window.clear();
        }
        self.header_in_window(address)
    }

    /// The first chunk from `from` on. Needed at an anchor, and where a chunk changed under the walk.
    fn find_chain(&mut self, mut from: u64) -> Option<u64> {
        while from < self.range.end && self.allowance > 0 {
            match self.is_resident(from).then(|| self.header(from)).flatten() {
                Some(header) if self.leads_on(from, header) => return Some(from),
                Some(_) => from += HEADER_BYTES,
                None => from = (from + 1).next_multiple_of(PAGE_SIZE),
            }
        }
        None
    }

    fn leads_on(&mut self, mut start: u64, mut header: Header) -> bool {
        for _ in 0..CONVINCING_CHAIN {
            if !self.fits(start, header) {
                return false;
            }
            start += header.bytes();
            if start >= self.range.end {
                return start == self.range.end;
            }
            let next = self.header_in_window(start).or_else(|| {
                self.is_resident(start)
                    .then(|| self.spend(HEADER_BYTES))??;
                self.memory.value(start)
            });
            match next {
                Some(next)
                    if !next.follows_free_chunk() || next.previous_bytes == header.bytes() =>
                {
                    header = next
                }
                _ => return false,
            }
        }
        true
    }
}
