//! Which pages count as a process's own memory: those that are anonymous, and resident or swapped out.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Memory, Region};
use crate::observation::{FileId, PAGE_SIZE, PageState};

/// One page table, which the kernel walks in one step.
const WINDOW_PAGES: u64 = 512;
const WINDOW_BYTES: u64 = WINDOW_PAGES * PAGE_SIZE;
/// In a larger range, evenly spread windows stand for the rest.
const MAX_WINDOWS: u64 = 16_384;

#[derive(Default)]
pub struct CountedPages {
    /// A bit for each page. Each window is read once.
    windows: FxHashMap<u64, [u64; WINDOW_PAGES as usize / 64]>,
    /// Its forks' pages count as its own. The kernel's zero page looks the same.
    has_forks: bool,
    /// Shared memory that another process has counted.
    others_segments: BTreeSet<FileId>,
}

impl CountedPages {
    pub fn new(has_forks: bool, others_segments: BTreeSet<FileId>) -> Self {
        Self {
            has_forks,
            others_segments,
            ..Self::default()
        }
    }

    pub fn has_segment(&self, region: &Region) -> bool {
        region
            .file
            .is_none_or(|file| !self.others_segments.contains(&file))
    }

    #[inline]
    fn window(&mut self, memory: &Memory, window: u64) -> &[u64] {
        self.windows.entry(window).or_insert_with(|| {
            let (start, mut bits) = (window * WINDOW_BYTES, [0; _]);
            for (page, state) in memory
                .states_in(&(start..start.saturating_add(WINDOW_BYTES)))
                .enumerate()
            {
                let is_counted =
                    state == PageState::Own || (self.has_forks && state == PageState::Inherited);
                bits[page / 64] |= u64::from(is_counted) << (page % 64);
            }
            bits
        })
    }

    #[inline]
    pub fn has(&mut self, memory: &Memory, address: u64) -> bool {
        let page = (address % WINDOW_BYTES / PAGE_SIZE) as usize;
        self.window(memory, address / WINDOW_BYTES)[page / 64] >> (page % 64) & 1 != 0
    }

    pub fn bytes(&mut self, memory: &Memory, range: Range<u64>) -> u64 {
        let stride = (range.end - range.start).div_ceil(WINDOW_BYTES * MAX_WINDOWS);
        let (mut address, mut bytes) = (range.start, 0);
        while address < range.end {
            let left = range.end - address;
            if address.is_multiple_of(WINDOW_BYTES) && left >= stride * WINDOW_BYTES {
                let pages: u32 = self
                    .window(memory, address / WINDOW_BYTES)
                    .iter()
                    .map(|bits| bits.count_ones())
                    .sum();
                bytes += u64::from(pages) * PAGE_SIZE * stride;
                address += stride * WINDOW_BYTES;
            } else {
                let step = (PAGE_SIZE - address % PAGE_SIZE).min(left);
                bytes += step * u64::from(self.has(memory, address));
                address += step;
            }
        }
        bytes
    }
}
