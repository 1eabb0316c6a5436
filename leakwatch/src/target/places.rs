//! Tells what a page is part of, from its mapping and from the headers that allocators leave.

use std::collections::HashMap;
use std::ops::Range;

use super::pymalloc::PoolHeader;
use super::{Memory, Process, Region, Regions, TargetError, glibc};
use crate::observation::Place;

/// pymalloc's pools: 16 KiB since CPython 3.10, 4 KiB before.
const POOL_BYTES: [u64; 2] = [16 << 10, 4 << 10];
const SMALLEST_PYTHON_ARENA: u64 = 256 << 10;
const MAX_BLOCKS_WALKED: usize = 4096;

pub struct Surveyor<'a> {
    memory: &'a Memory,
    regions: Regions,
    /// What was read at each address, so that neighbouring pages cost no second read.
    arenas: HashMap<u64, Option<Range<u64>>>,
    large_blocks: HashMap<u64, Option<u64>>,
}

impl<'a> Surveyor<'a> {
    pub fn new(process: &Process, memory: &'a Memory) -> Result<Self, TargetError> {
        Ok(Self {
            memory,
            regions: process.regions()?,
            arenas: HashMap::new(),
            large_blocks: HashMap::new(),
        })
    }

    /// `mapping_start` is known if the mapping was seen to be made: /proc merges neighbours.
    pub fn place(&mut self, address: u64, mapping_start: Option<u64>) -> Option<Place> {
        let region = self.regions.containing(address)?.clone();
        match (region.file, region.path()) {
            (Some(file), _) if region.shared => return Some(Place::Segment(file)),
            (Some(_), _) | (None, "[stack]") => return Some(Place::Stack),
            (None, "[heap]") => return Some(Place::Heap),
            _ => {}
        }
        let base = address & !(glibc::ARENA_HEAP_BYTES - 1);
        let arena = self
            .arenas
            .entry(base)
            .or_insert_with(|| glibc::arena_heap(self.memory, base));
        if arena.as_ref().is_some_and(|heap| heap.contains(&address)) {
            return Some(Place::Heap);
        }
        let block = |surveyor: &mut Self| match mapping_start {
            Some(start) => surveyor
                .large_block_at(start)
                .filter(|bytes| address.wrapping_sub(start) < *bytes),
            None => surveyor.large_block_around(&region, address),
        };
        let large = |bytes| Place::LargeBlock { bytes };
        let objects = self
            .python_object_bytes(address)
            .map(|bytes| Place::PythonObjects { bytes });
        objects
            .or_else(|| block(self).map(large))
            .or(Some(Place::Anonymous))
    }

    fn large_block_at(&mut self, start: u64) -> Option<u64> {
        *self
            .large_blocks
            .entry(start)
            .or_insert_with(|| glibc::mapped_block(self.memory, start))
    }

    fn large_block_around(&mut self, region: &Region, address: u64) -> Option<u64> {
        let mut start = region.range.start;
        for _ in 0..MAX_BLOCKS_WALKED {
            let bytes = self.large_block_at(start);
            // What most often lies between a Python job's large blocks.
            start = start.saturating_add(bytes.unwrap_or(SMALLEST_PYTHON_ARENA));
            if start > address {
                return bytes;
            }
        }
        None
    }

    fn python_object_bytes(&self, address: u64) -> Option<u64> {
        POOL_BYTES.into_iter().find_map(|pool_bytes| {
            self.memory
                .resident_value::<PoolHeader>(address & !(pool_bytes - 1))?
                .block_bytes(pool_bytes)
        })
    }

    /// glibc's heaps: the program break's, and those of other threads' arenas.
    pub fn heaps(&self) -> Vec<Range<u64>> {
        let mut main = self
            .regions
            .iter()
            .filter(|region| region.path() == "[heap]")
            .map(|region| &region.range);
        let main = main
            .next()
            .map(|first| first.start..main.next_back().unwrap_or(first).end);
        let anonymous = self
            .regions
            .iter()
            .filter(|region| region.file.is_none() && region.writable);
        let bases = anonymous.flat_map(|region| {
            let first = region.range.start.next_multiple_of(glibc::ARENA_HEAP_BYTES);
            (first..region.range.end)
                .step_by(glibc::ARENA_HEAP_BYTES as usize)
                .take(1024)
        });
        let mut heaps: Vec<_> = main
            .into_iter()
            .chain(bases.filter_map(|base| glibc::arena_heap(self.memory, base)))
            .collect();
        heaps.sort_by_key(|heap| heap.start);
        heaps
    }
}
