//! What a scan asks of a process's memory, beyond reading it.

use std::ops::Range;

use super::shape::ADDRESSES;
use crate::clock;
use crate::observation::{MIB, PAGE_SIZE};
use crate::target::{CachedMemory, Memory, Readable};

/// A smaller buffer is taken to be resident, which spares a system call.
const LAZY_BUFFER_BYTES: u64 = MIB;
/// The page table of a buffer is read in pieces, so that the job's mmap calls never wait long.
const PIECE_BYTES: u64 = 16 * MIB;
/// Of a buffer over 16 GiB, evenly spread pieces stand for the rest.
const MAX_PIECES: u64 = 1024;
const SHARED_MEMORY_NAMES: [&str; 4] = ["/dev/shm/", "/memfd:", "/SYSV", "/dev/zero"];

/// What must be read anew from here on. A copy of a page may be older than a pointer that leads into it.
#[derive(Clone, Copy)]
pub enum Freshness {
    Any,
    Contents,
    ContentsAndMappings,
}

/// Memory in which objects can also be found without a pointer to them.
pub trait Objects: Readable {
    /// The start of a constant C string.
    fn text(&mut self, address: u64) -> Option<[u8; 64]>;

    /// The starts of the aligned stretches of anonymous memory, of `bytes` each, that are wanted.
    fn stretches(
        &mut self,
        bytes: u64,
        must_stop: &dyn Fn() -> bool,
        is_wanted: &dyn Fn(&Memory, u64) -> bool,
    ) -> Vec<u64>;

    /// Whether an allocator could have handed out this address.
    fn is_allocatable(&self, address: u64) -> bool;

    /// `None` for a mapped file, whose pages are the page cache's.
    fn resident_bytes(&mut self, buffer: Range<u64>) -> Option<u64>;

    fn require(&mut self, freshness: Freshness);

    /// Whether the page counts as this process's, and not as that of the one that it was forked from.
    fn is_counted(&mut self, address: u64) -> bool;

    fn is_shared(&self, address: u64) -> bool;
}

impl Objects for CachedMemory<'_> {
    fn text(&mut self, address: u64) -> Option<[u8; 64]> {
        let mut text = [0; 64];
        for (offset, byte) in (0..).zip(&mut text) {
            match self.field(address, offset) {
                Some(0) => break,
                Some(next) => *byte = next,
                None => return self.constant(address),
            }
        }
        Some(text)
    }

    fn stretches(
        &mut self,
        bytes: u64,
        must_stop: &dyn Fn() -> bool,
        is_wanted: &dyn Fn(&Memory, u64) -> bool,
    ) -> Vec<u64> {
        let started = clock::now();
        let anonymous = self.regions.iter().filter(|region| {
            region.writable
                && region.file.is_none()
                && !["[heap]", "[stack]"].contains(&region.path())
        });
        let starts = anonymous.flat_map(|region| {
            (region.range.start / bytes * bytes..region.range.end).step_by(bytes as usize)
        });
        let mut found: Vec<_> = starts
            .take_while(|_| !must_stop())
            .filter(|start| is_wanted(&self.memory, *start))
            .collect();
        found.dedup();
        self.reading_seconds += clock::now() - started;
        found
    }

    #[inline]
    fn is_allocatable(&self, address: u64) -> bool {
        address.is_multiple_of(8)
            && ADDRESSES.contains(&address)
            && self
                .regions
                .containing(address)
                .is_some_and(|region| region.writable && region.file.is_none())
    }

    #[inline]
    fn is_counted(&mut self, address: u64) -> bool {
        self.counted
            .as_mut()
            .is_none_or(|counted| counted.has(&self.memory, address))
    }

    fn is_shared(&self, address: u64) -> bool {
        self.regions
            .containing(address)
            .is_some_and(|region| region.shared)
    }

    fn resident_bytes(&mut self, buffer: Range<u64>) -> Option<u64> {
        let bytes = buffer.end - buffer.start;
        let region = self.regions.containing(buffer.start);
        if let Some(region) = region.filter(|region| region.shared) {
            // Shared memory stays in use whether or not this process has touched it.
            let is_in_memory = SHARED_MEMORY_NAMES
                .iter()
                .any(|name| region.path().starts_with(name));
            let is_new = self
                .counted
                .as_ref()
                .is_none_or(|counted| counted.has_segment(region));
            return (is_in_memory && is_new).then_some(bytes);
        }
        if let Some(counted) = &mut self.counted {
            return Some(counted.bytes(&self.memory, buffer));
        }
        if region.is_some_and(|region| region.file.is_some()) {
            return None;
        }
        if bytes < LAZY_BUFFER_BYTES {
            return Some(bytes);
        }
        let (started, stride) = (clock::now(), bytes.div_ceil(PIECE_BYTES * MAX_PIECES));
        let mut pages = 0;
        for start in buffer.clone().step_by((stride * PIECE_BYTES) as usize) {
            let piece = start / PAGE_SIZE * PAGE_SIZE
                ..(start / PAGE_SIZE * PAGE_SIZE + PIECE_BYTES).min(buffer.end);
            let residency = self.memory.residency(&piece).unwrap_or_default();
            pages += residency
                .into_iter()
                .filter(|is_resident| *is_resident)
                .count() as u64;
        }
        self.reading_seconds += clock::now() - started;
        Some((pages * stride * PAGE_SIZE).min(bytes))
    }

    fn require(&mut self, freshness: Freshness) {
        match freshness {
            Freshness::Any => self.reuse_expired(),
            Freshness::Contents => self.expire(),
            Freshness::ContentsAndMappings => {
                self.expire();
                self.reread_regions();
            }
        }
    }
}
