//! Many small reads of a process's memory, at addresses that may be wrong. Only resident pages are
//! read, so nothing is swapped in, faulted in, or asked of a device.

use super::{CountedPages, Memory, Process, Regions, TargetError};
use crate::clock;
use crate::observation::{PAGE_SIZE, Seconds};

const CHUNK_PAGES: usize = 4;
const CHUNK_BYTES: u64 = CHUNK_PAGES as u64 * PAGE_SIZE;
/// 128 MiB, which holds the objects of `import torch`, so that they are read once. Slots that are not
/// used cost nothing.
const SLOTS: u64 = 8191;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Nothing is mapped in chunk 0.
    chunk: u64,
    is_readable: [bool; CHUNK_PAGES],
    generation: u32,
}

pub struct CachedMemory<'a> {
    process: &'a Process,
    pub memory: Memory,
    pub regions: Regions,
    /// Where sizes must be exact, and a fork's inherited pages left out.
    pub counted: Option<CountedPages>,
    contents: Vec<u8>,
    slots: Vec<Slot>,
    /// Of the copies that are made now, and of the oldest that may still be used.
    generation: u32,
    oldest_generation: u32,
    /// Spent in the kernel, where it can hold up the job's own mmap calls.
    pub reading_seconds: Seconds,
}

impl<'a> CachedMemory<'a> {
    pub fn open(process: &'a Process) -> Result<Self, TargetError> {
        let contents = vec![0; (SLOTS * CHUNK_BYTES) as usize];
        let slots = vec![Slot::default(); SLOTS as usize];
        Ok(Self {
            process,
            memory: process.memory()?,
            regions: process.regions()?,
            counted: None,
            contents,
            slots,
            generation: 0,
            oldest_generation: 0,
            reading_seconds: 0.0,
        })
    }

    /// From `address` to the end of its page.
    #[inline]
    fn rest_of_page(&mut self, address: u64) -> Option<&[u8]> {
        let (chunk, within) = (address / CHUNK_BYTES, address % CHUNK_BYTES);
        let slot = (chunk % SLOTS) as usize;
        if self.slots[slot].chunk != chunk || self.slots[slot].generation < self.oldest_generation {
            self.load(slot, chunk);
        }
        let start = slot * CHUNK_BYTES as usize + within as usize;
        self.slots[slot].is_readable[(within / PAGE_SIZE) as usize]
            .then(|| &self.contents[start..(start + 1).next_multiple_of(PAGE_SIZE as usize)])
    }

    #[cold]
    fn load(&mut self, slot: usize, chunk: u64) {
        // Our own page faults hold up nobody, so they are taken before the clock starts.
        for page in self.contents[slot * CHUNK_BYTES as usize..][..CHUNK_BYTES as usize]
            .chunks_mut(PAGE_SIZE as usize)
        {
            page[0] = 0;
        }
        let (started, address) = (clock::now(), chunk * CHUNK_BYTES);
        let is_private = |page: u64| {
            self.regions
                .containing(page)
                .is_some_and(|region| !region.shared)
        };
        let mut readable = self.memory.readable_pages(address, is_private);
        let mut offset = 0;
        for run in readable.chunk_by_mut(|earlier, later| earlier == later) {
            let buffer = &mut self.contents[slot * CHUNK_BYTES as usize + offset..]
                [..run.len() * PAGE_SIZE as usize];
            if run[0] && self.memory.read(address + offset as u64, buffer).is_none() {
                run.fill(false);
            }
            offset += buffer.len();
        }
        self.slots[slot] = Slot {
            chunk,
            is_readable: readable,
            generation: self.generation,
        };
        self.reading_seconds += clock::now() - started;
    }

    /// From now on, memory is read anew.
    pub fn expire(&mut self) {
        self.generation += 1;
        self.oldest_generation = self.generation;
    }

    /// From now on, any copy will do.
    pub fn reuse_expired(&mut self) {
        self.oldest_generation = 0;
    }

    pub fn reread_regions(&mut self) {
        let started = clock::now();
        if let Ok(regions) = self.process.regions() {
            self.regions = regions;
        }
        self.reading_seconds += clock::now() - started;
    }

    /// For the name of a type, whose page of a library may never have been touched.
    pub fn constant<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        let is_in_library = self
            .regions
            .containing(address)
            .is_some_and(|region| !region.writable && !region.shared && region.file.is_some());
        is_in_library.then(|| self.memory.value(address))?
    }
}

/// Whatever objects are read from.
pub trait Readable {
    fn read_into(&mut self, address: u64, buffer: &mut [u8]) -> Option<()>;

    #[inline]
    fn field<T: bytemuck::Pod>(&mut self, base: u64, offset: u32) -> Option<T> {
        let mut value = T::zeroed();
        self.read_into(
            base.checked_add(offset.into())?,
            bytemuck::bytes_of_mut(&mut value),
        )
        .map(|()| value)
    }

    #[inline]
    fn word(&mut self, base: u64, offset: u32) -> Option<u64> {
        self.field(base, offset)
    }

    fn bytes(&mut self, base: u64, offset: u32, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.read_into(base.checked_add(offset.into())?, &mut bytes)
            .map(|()| bytes)
    }
}

impl Readable for CachedMemory<'_> {
    #[inline]
    fn read_into(&mut self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            let page = self.rest_of_page(address)?;
            if let Some(all) = page.get(..buffer.len()) {
                buffer.copy_from_slice(all);
                break;
            }
            let (head, rest) = buffer.split_at_mut(page.len());
            head.copy_from_slice(page);
            (address, buffer) = (address.checked_add(head.len() as u64)?, rest);
        }
        Some(())
    }
}

impl Readable for &Memory {
    fn read_into(&mut self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.read(address, buffer)
    }
}
