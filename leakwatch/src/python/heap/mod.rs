//! Reads a running interpreter's objects from outside. The heap changes meanwhile, so every pointer
//! is checked and every loop is bounded. Names, types and counts come out; data never does.

mod autograd;
mod blocks;
mod buffers;
mod containers;
mod dominators;
mod graph;
mod layout;
mod native;
mod notebook;
mod paths;
mod pools;
mod roots;
mod rows;
mod source;
mod torch;
mod types;
mod visit;
mod walk;

use std::sync::atomic::{AtomicBool, Ordering};

pub use self::layout::Heap;
use self::layout::TorchVtables;
pub use self::source::Objects;
use self::walk::Walk;
use super::Interpreter;
use crate::clock;
use crate::observation::{ContainerId, HeapScan, LengthWord, Seconds};
use crate::stacks::AddressSpace;
use crate::target::{CachedMemory, Memory, Process};

pub const MAX_SECONDS: Seconds = 30.0;

pub struct ScanRequest<'a> {
    /// Whether a source file is the user's own.
    pub is_users: &'a dyn Fn(&str) -> bool,
    /// Sorted addresses whose holders are wanted. One that is page-aligned stands for its page.
    pub asked: &'a [u64],
    pub cancelled: &'a AtomicBool,
}

impl Interpreter {
    pub fn heap(&self, space: &AddressSpace) -> Heap {
        Heap {
            offsets: self.offsets,
            runtime: self.runtime,
            interpreter: self.address,
            thread_list: self.layout.thread_list,
            torch: TorchVtables::find(space),
        }
    }
}

impl Heap {
    pub fn scan(&self, process: &Process, request: &ScanRequest) -> Option<HeapScan> {
        let (started, ran_before) = (clock::now(), clock::thread_time());
        let mut memory = CachedMemory::open(process).ok()?;
        let is_cancelled = || request.cancelled.load(Ordering::Relaxed);
        let scan = self.scan_memory(&mut memory, request, &|| is_cancelled() || clock::now() > started + MAX_SECONDS);
        let is_whole = process.counters().is_ok() && !is_cancelled();
        let (seconds, cpu_seconds) = (clock::now() - started, clock::thread_time() - ran_before);
        // Time spent waiting for a CPU holds up nobody.
        let reading_seconds = memory.reading_seconds * cpu_seconds / seconds;
        is_whole.then_some(HeapScan { started, seconds, cpu_seconds, reading_seconds, ..scan })
    }

    pub fn scan_memory(
        &self,
        memory: &mut impl Objects,
        request: &ScanRequest,
        must_stop: &dyn Fn() -> bool,
    ) -> HeapScan {
        let mut walk = Walk::new(*self, memory, request.asked, must_stop);
        walk.visit_all(request.is_users);
        pools::count(&mut walk);
        rows::finish(walk)
    }

    /// The number and the lines of the notebook cell that IPython compiled under this file name.
    pub fn cell_sources(&self, process: &Process, file: &str) -> Option<(Option<u32>, Vec<String>)> {
        if !notebook::is_cell(file) {
            return None;
        }
        let mut memory = CachedMemory::open(process).ok()?;
        Walk::new(*self, &mut memory, &[], &|| false).cell(file)
    }
}

impl ContainerId {
    /// `None` if something else lies there now, and 0 for a live object that has no length.
    pub fn length(&self, memory: &Memory) -> Option<u64> {
        let [references, kind, second]: [u64; 3] = memory.resident_value(self.address)?;
        if !types::is_alive(references) || kind != self.type_address {
            return None;
        }
        match self.length_word {
            LengthWord::Unknown => Some(0),
            LengthWord::Count(word) if word == self.address + u64::from(types::LENGTH) => Some(second),
            LengthWord::Count(word) => memory.resident_value(word),
            LengthWord::VectorEnd(word) => {
                let [start, end]: [u64; 2] = memory.resident_value(word.checked_sub(8)?)?;
                Some(end.checked_sub(start)? / 8)
            }
        }
    }
}
