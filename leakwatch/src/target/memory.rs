//! A process's memory and page tables. `/proc/PID/mem`, unlike `process_vm_readv`, leaves pages
//! that are shared with a fork shared.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{MemorySource, page_bytes};
use crate::health::ReadFailure;
use crate::observation::{BlockState, PAGE_SIZE, PageState};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
/// Reading the entries between two pages this near costs less than a second call.
const NEAR_PAGES: u64 = 48;

fn state_of(entry: u64) -> PageState {
    match entry {
        _ if entry & (PRESENT | SWAPPED) == 0 => PageState::Absent,
        _ if entry & FILE_OR_SHARED != 0 => PageState::FileOrShared,
        _ if entry & (SWAPPED | EXCLUSIVE) != 0 => PageState::Own,
        _ => PageState::Inherited,
    }
}

pub struct Memory {
    contents: File,
    page_table: File,
    has_swapped_pages: AtomicBool,
}

impl MemorySource for Memory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        Memory::read(self, address, buffer)
    }

    fn residency(&self, range: &Range<u64>) -> Option<Vec<bool>> {
        Memory::residency(self, range)
    }
}

impl Memory {
    pub(super) fn new(contents: File, page_table: File) -> Self {
        Self {
            contents,
            page_table,
            has_swapped_pages: AtomicBool::new(false),
        }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self::new(
            self.contents.try_clone()?,
            self.page_table.try_clone()?,
        ))
    }

    /// While this holds, each read first makes sure that it swaps nothing in.
    pub fn note_swap(&self, has_swapped_pages: bool) {
        self.has_swapped_pages
            .store(has_swapped_pages, Ordering::Relaxed);
    }

    pub fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let range = address..address.checked_add(buffer.len() as u64)?;
        if self.has_swapped_pages.load(Ordering::Relaxed)
            && self
                .entries(&range)
                .ok()?
                .iter()
                .any(|entry| entry & SWAPPED != 0)
        {
            ReadFailure::PageSwapped.count();
            return None;
        }
        ReadFailure::Memory.unless(self.contents.read_exact_at(buffer, address).ok())
    }

    pub fn value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        MemorySource::value(self, address)
    }

    pub fn resident_value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        MemorySource::resident_value(self, address)
    }

    /// One for each [`PAGE_SIZE`] from `address` on. A larger page's entry stands for each of its parts.
    fn read_entries(&self, address: u64, entries: &mut [u64]) -> io::Result<()> {
        let parts = (page_bytes() / PAGE_SIZE) as usize;
        let skipped = (address / PAGE_SIZE) as usize % parts;
        let pages = (skipped + entries.len()).div_ceil(parts).min(entries.len());
        self.page_table.read_exact_at(
            bytemuck::cast_slice_mut(&mut entries[..pages]),
            address / page_bytes() * 8,
        )?;
        if parts > 1 {
            for part in (0..entries.len()).rev() {
                entries[part] = entries[(skipped + part) / parts];
            }
        }
        Ok(())
    }

    fn entries(&self, range: &Range<u64>) -> io::Result<Vec<u64>> {
        let mut entries =
            vec![0; (range.end.div_ceil(PAGE_SIZE) - range.start / PAGE_SIZE) as usize];
        self.read_entries(range.start, &mut entries)
            .inspect_err(|_| ReadFailure::PageTable.count())?;
        Ok(entries)
    }

    /// For each page that the range touches.
    pub fn residency(&self, range: &Range<u64>) -> Option<Vec<bool>> {
        Some(
            self.entries(range)
                .ok()?
                .into_iter()
                .map(|entry| entry & PRESENT != 0)
                .collect(),
        )
    }

    /// Which of the pages from `address` on are resident, and anonymous or else in a private mapping.
    pub(super) fn readable_pages<const N: usize>(
        &self,
        address: u64,
        is_private: impl Fn(u64) -> bool,
    ) -> [bool; N] {
        let mut entries = [0_u64; N];
        let _ = self.read_entries(address, &mut entries);
        std::array::from_fn(|page| {
            entries[page] & PRESENT != 0
                && (entries[page] & FILE_OR_SHARED == 0
                    || is_private(address + page as u64 * PAGE_SIZE))
        })
    }

    /// `addresses` must be sorted.
    pub fn page_states(&self, addresses: &[u64]) -> io::Result<Vec<PageState>> {
        let mut states = Vec::with_capacity(addresses.len());
        let runs = addresses.chunk_by(|earlier, later| later - earlier <= NEAR_PAGES * PAGE_SIZE);
        for run in runs.flat_map(|run| run.chunks(256)) {
            let entries = self.entries(&(run[0]..run[run.len() - 1] + 1))?;
            states.extend(run.iter().map(|address| {
                state_of(entries[(address / PAGE_SIZE - run[0] / PAGE_SIZE) as usize])
            }));
        }
        Ok(states)
    }

    /// None if the page table cannot be read.
    pub(super) fn states_in(&self, range: &Range<u64>) -> impl Iterator<Item = PageState> + use<> {
        self.entries(range)
            .unwrap_or_default()
            .into_iter()
            .map(state_of)
    }

    /// For an allocator whose headers are unknown: all that shows is whether the pages are there.
    pub fn block_residency(&self, address: u64, size: u64) -> BlockState {
        match self
            .page_states(&[address.saturating_add(size / 2)])
            .as_deref()
        {
            Ok([PageState::Own | PageState::Inherited]) => BlockState::InUse {
                chunk_bytes: size.max(1),
                free_neighbour_bytes: 0,
            },
            _ => BlockState::Gone,
        }
    }
}
