//! A process's memory below any interpreter: its stacks, and glibc's blocks in use and free.

use std::ops::Range;

use super::{CountedPages, Memory, Region, Regions, glibc};
use crate::observation::{MIB, NativeUse, Occupant, PAGE_SIZE, SizeClass};

/// A thread's stack lies above an inaccessible guard of at most this size.
const MAX_GUARD_BYTES: u64 = 64 << 10;
/// The usual size. The kernel may have merged the mapping above into it.
const THREAD_STACK_BYTES: u64 = 8 * MIB + PAGE_SIZE;
/// Each looks at one page for a block's header, in about a microsecond.
const MAX_PROBES: u32 = 200_000;

pub struct NativeReader<'a> {
    pub memory: &'a Memory,
    pub regions: &'a Regions,
    pub counted: &'a mut CountedPages,
    pub is_late: &'a dyn Fn() -> bool,
}

fn is_anonymous(region: &Region) -> bool {
    region.file.is_none() && region.path().is_empty()
}

impl NativeReader<'_> {
    /// `heaps` is `None` under another malloc than glibc's. No block is looked for within `pools`.
    pub fn read(&mut self, heaps: Option<Vec<Range<u64>>>, pools: &[Range<u64>]) -> NativeUse {
        let stacks = self.stacks();
        let mut found = NativeUse {
            stack_bytes: stacks
                .iter()
                .map(|stack| self.counted.bytes(self.memory, stack.clone()))
                .sum(),
            ..NativeUse::default()
        };
        if let Some(heaps) = heaps {
            for heap in &heaps {
                self.walk(heap, &mut found);
            }
            let mut known = [&stacks[..], &heaps, pools].concat();
            known.sort_unstable_by_key(|range| range.end);
            self.find_mapped_blocks(&known, &mut found);
        }
        found
    }

    fn stacks(&self) -> Vec<Range<u64>> {
        let stack = |[below, region]: &[Region; 2]| {
            let is_guard = is_anonymous(below)
                && !below.writable
                && below.range.end == region.range.start
                && below.range.end - below.range.start <= MAX_GUARD_BYTES;
            match region.range.clone() {
                range if region.path() == "[stack]" => Some(range),
                range => (is_guard && is_anonymous(region) && region.writable)
                    .then(|| range.start..range.end.min(range.start + THREAD_STACK_BYTES)),
            }
        };
        self.regions.array_windows().filter_map(stack).collect()
    }

    fn walk(&mut self, heap: &Range<u64>, found: &mut NativeUse) {
        let mut unread = self.counted.bytes(self.memory, heap.clone());
        glibc::visit_chunks(
            self.memory,
            heap.clone(),
            self.is_late,
            |chunk, occupant| {
                let bytes = self.counted.bytes(self.memory, chunk);
                unread = unread.saturating_sub(bytes);
                match occupant {
                    Occupant::Free => found.free_bytes += bytes,
                    Occupant::Block(class) => found.add_block(class, bytes),
                }
            },
        );
        found.unread_bytes += unread;
    }

    /// /proc merges their mappings with their neighbours', so they are found by their headers.
    fn find_mapped_blocks(&mut self, known: &[Range<u64>], found: &mut NativeUse) {
        let mut probes = 0..MAX_PROBES;
        for region in self
            .regions
            .iter()
            .filter(|region| is_anonymous(region) && region.writable)
        {
            let mut address = region.range.start;
            while address < region.range.end && probes.next().is_some() {
                let next_known = known.get(known.partition_point(|range| range.end <= address));
                let block = self
                    .counted
                    .has(self.memory, address)
                    .then(|| glibc::mapped_block(self.memory, address));
                address = match (block.flatten(), next_known) {
                    (Some(bytes), _) if bytes <= region.range.end - address => {
                        found.add_block(
                            SizeClass::of(bytes),
                            self.counted.bytes(self.memory, address..address + bytes),
                        );
                        address + bytes
                    }
                    (_, Some(range)) if range.start <= address => {
                        range.end.next_multiple_of(PAGE_SIZE)
                    }
                    _ => address + PAGE_SIZE,
                };
            }
        }
    }
}
