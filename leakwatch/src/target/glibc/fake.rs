//! A heap laid out as glibc would, for tests and fuzzing.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;

use crate::observation::PAGE_SIZE;
use crate::target::MemorySource;

/// Aligned like an arena's heap.
pub const BASE: u64 = 0x7f00_0000_0000;

#[derive(Default)]
pub struct FakeHeap {
    /// From `BASE` on.
    pub bytes: Vec<u8>,
    /// By their number from `BASE`.
    pub absent_pages: BTreeSet<u64>,
    /// Each would have made the kernel map a page into the job.
    pub absent_reads: Cell<u64>,
}

impl FakeHeap {
    /// From each chunk's size and whether it is in use. The unused top, of a page or two, comes last.
    pub fn of(chunks: &[(u64, bool)]) -> Self {
        let used: u64 = chunks.iter().map(|(bytes, _)| bytes).sum();
        let total = used.next_multiple_of(PAGE_SIZE) + PAGE_SIZE;
        let mut heap = Self {
            bytes: vec![0; total as usize],
            ..Self::default()
        };
        let mut address = BASE;
        let mut free_before = 0;
        for &(bytes, is_in_use) in chunks.iter().chain(&[(total - used, false)]) {
            heap.write(address, &[free_before, bytes | u64::from(free_before == 0)]);
            address += bytes;
            free_before = if is_in_use { 0 } else { bytes };
        }
        heap
    }

    pub fn range(&self) -> Range<u64> {
        BASE..BASE + self.bytes.len() as u64
    }

    pub fn write(&mut self, address: u64, words: &[u64]) {
        let bytes: &[u8] = bytemuck::cast_slice(words);
        self.bytes[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

impl MemorySource for FakeHeap {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.copy_from_slice(
            self.bytes
                .get(address.checked_sub(BASE)? as usize..)?
                .get(..buffer.len())?,
        );
        if !buffer.is_empty()
            && self
                .residency(&(address..address + buffer.len() as u64))?
                .contains(&false)
        {
            self.absent_reads.update(|count| count + 1);
        }
        Some(())
    }

    fn residency(&self, range: &Range<u64>) -> Option<Vec<bool>> {
        let is_resident = |page: u64| {
            self.range().contains(&(page * PAGE_SIZE))
                && !self.absent_pages.contains(&(page - BASE / PAGE_SIZE))
        };
        Some(
            (range.start / PAGE_SIZE..range.end.div_ceil(PAGE_SIZE))
                .map(is_resident)
                .collect(),
        )
    }
}
