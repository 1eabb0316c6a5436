//! Reads a running interpreter's objects from outside. The heap changes meanwhile, so every pointer
//! is checked and every loop is bounded. Names, types and counts come out; data never does.

mod autograd;
mod blocks;
mod buffers;
mod classes;
mod containers;
mod dominators;
mod frames;
mod garbage;
mod graph;
mod inventory;
mod layout;
mod lengths;
mod lookup;
mod native;
mod notebook;
mod notes;
mod noting;
mod owners;
mod paths;
mod pools;
mod request;
mod roots;
mod rows;
mod shape;
mod source;
#[cfg(any(test, fuzzing))]
mod specimen;
mod submodules;
#[cfg(test)]
mod tests;
mod torch;
mod types;
mod variables;
mod visit;
mod walk;

use std::collections::HashMap;
use std::sync::atomic::Ordering;

pub use self::layout::Heap;
pub use self::request::ScanRequest;
#[cfg(any(test, fuzzing))]
pub use self::source::Freshness;
pub use self::source::Objects;
#[cfg(any(test, fuzzing))]
pub use self::specimen::Specimen;
use self::walk::Walk;
use super::Interpreter;
use crate::clock;
use crate::observation::{HeapScan, Inventory, Seconds, TorchVtables};
use crate::stacks::AddressSpace;
use crate::target::{CachedMemory, Process};

pub const MAX_SECONDS: Seconds = 30.0;

impl Interpreter {
    pub fn heap(&self, space: &AddressSpace) -> Heap {
        Heap {
            offsets: self.offsets,
            runtime: self.runtime,
            interpreter: self.address,
            thread_list: self.layout.thread_list,
            torch: TorchVtables::find(space),
            is_users_only: false,
        }
    }
}

impl Heap {
    /// For scans that leave out the libraries' own objects, which are most of a script's.
    pub fn users_only(self) -> Self {
        Self {
            is_users_only: true,
            ..self
        }
    }

    pub fn scan(&self, process: &Process, request: &ScanRequest) -> Option<HeapScan> {
        let (started, ran_before) = (clock::now(), clock::thread_time());
        let mut memory = CachedMemory::open(process).ok()?;
        let is_cancelled = || request.cancelled.load(Ordering::Relaxed);
        let scan = self.scan_memory(&mut memory, request, &|| {
            is_cancelled() || clock::now() > started + MAX_SECONDS
        });
        let is_whole = process.counters().is_ok() && !is_cancelled();
        let (seconds, cpu_seconds) = (clock::now() - started, clock::thread_time() - ran_before);
        // Time spent waiting for a CPU holds up nobody.
        let reading_seconds = memory.reading_seconds * cpu_seconds / seconds;
        is_whole.then_some(HeapScan {
            started,
            seconds,
            cpu_seconds,
            reading_seconds,
            ..scan
        })
    }

    pub fn scan_memory(
        &self,
        memory: &mut impl Objects,
        request: &ScanRequest,
        must_stop: &dyn Fn() -> bool,
    ) -> HeapScan {
        let mut walk = Walk::new(*self, memory, request.asked, must_stop);
        walk.visit_all(request.is_users);
        if !self.is_users_only {
            walk.count_pooled_objects();
        }
        rows::finish(walk)
    }

    /// `is_users` says whether a source file is the user's own.
    pub fn inventory(
        &self,
        memory: &mut impl Objects,
        is_users: &dyn Fn(&str) -> bool,
        must_stop: &dyn Fn() -> bool,
    ) -> Inventory {
        inventory::take(Walk::new(*self, memory, &[], must_stop), is_users)
    }

    /// The paths of a PyTorch model's modules, by their addresses.
    pub fn submodules(&self, process: &Process, model: u64) -> Option<HashMap<u64, String>> {
        let mut memory = CachedMemory::open(process).ok()?;
        Walk::new(*self, &mut memory, &[], &|| false).submodules(model)
    }

    /// The number and the lines of the notebook cell that IPython compiled under this file name.
    pub fn cell_sources(
        &self,
        process: &Process,
        file: &str,
    ) -> Option<(Option<u32>, Vec<String>)> {
        if !notebook::is_cell(file) {
            return None;
        }
        let mut memory = CachedMemory::open(process).ok()?;
        Walk::new(*self, &mut memory, &[], &|| false).cell(file)
    }
}
