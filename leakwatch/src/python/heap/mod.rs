//! Reads a running interpreter's objects from outside. The heap changes meanwhile, so every pointer
//! is checked and every loop is bounded. Names, types and counts come out; data never does.

mod containers;
mod paths;
mod payload;
mod pools;
mod roots;
mod types;
mod walk;

use std::sync::atomic::{AtomicBool, Ordering};

use self::walk::Walk;
use super::Interpreter;
use super::version::Offsets;
use crate::clock;
use crate::observation::{ContainerId, HeapScan, Seconds};
use crate::target::{CachedMemory, Memory, Process, Readable};

/// Past this many objects, only a sample of each large container is followed.
pub const MAX_OBJECTS: u64 = 8_000_000;
pub const MAX_SECONDS: Seconds = 30.0;

/// All that a scan needs to know of an interpreter, so that it can run on another thread.
#[derive(Clone, Copy)]
pub struct Heap {
    offsets: &'static Offsets,
    runtime: u64,
    interpreter: u64,
    thread_list: u64,
    /// Of PyTorch's `TensorImpl` and `StorageImpl`, by which a tensor's size is found.
    pub tensor_vtables: Option<[u64; 2]>,
}

impl Interpreter {
    pub fn heap(&self) -> Heap {
        Heap {
            offsets: self.offsets,
            runtime: self.runtime,
            interpreter: self.address,
            thread_list: self.layout.thread_list,
            tensor_vtables: None,
        }
    }
}

impl Heap {
    pub fn scan(&self, process: &Process, cancelled: &AtomicBool) -> Option<HeapScan> {
        let (started, ran_before) = (clock::now(), clock::thread_time());
        let mut memory = CachedMemory::open(process).ok()?;
        let scan = self
            .scan_memory(&mut memory, &|| cancelled.load(Ordering::Relaxed) || clock::now() > started + MAX_SECONDS);
        let is_whole = process.counters().is_ok() && !cancelled.load(Ordering::Relaxed);
        let (seconds, cpu_seconds) = (clock::now() - started, clock::thread_time() - ran_before);
        // Time spent waiting for a CPU holds up nobody.
        let reading_seconds = memory.reading_seconds * cpu_seconds / seconds;
        is_whole.then_some(HeapScan { started, seconds, cpu_seconds, reading_seconds, ..scan })
    }

    pub fn scan_memory(&self, memory: &mut impl Objects, must_stop: &dyn Fn() -> bool) -> HeapScan {
        let mut walk = Walk::new(*self, memory, must_stop);
        walk.visit_all();
        pools::count(&mut walk);
        walk.finish()
    }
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
}

impl Objects for CachedMemory {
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
            region.writable && region.file.is_none() && !["[heap]", "[stack]"].contains(&region.path())
        });
        let starts =
            anonymous.flat_map(|region| (region.range.start / bytes * bytes..region.range.end).step_by(bytes as usize));
        let mut found: Vec<_> =
            starts.take_while(|_| !must_stop()).filter(|start| is_wanted(&self.memory, *start)).collect();
        found.dedup();
        self.reading_seconds += clock::now() - started;
        found
    }
}

impl ContainerId {
    /// `None` if something else lies there now.
    pub fn length(&self, memory: &Memory) -> Option<u64> {
        let [references, kind, second, third]: [u64; 4] = memory.resident_value(self.address)?;
        (types::is_alive(references) && kind == self.type_address).then_some(if self.is_set { third } else { second })
    }
}
