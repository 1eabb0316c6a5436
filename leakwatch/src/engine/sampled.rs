//! What it takes to name a sampled process's stacks and to trace its allocator.

use std::sync::{Arc, OnceLock};

use leakwatch_common::Sampling;

use crate::analysis::evidence::ledgers::Malloc;
use crate::clock;
use crate::observation::Seconds;
use crate::probes::{AllocatorProbes, DeviceLibrary};
use crate::python::heap::Heap;
use crate::python::{Interpreter, Runtime, Unsupported};
use crate::stacks::{AddressSpace, Allocator, Binaries};
use crate::target::{Memory, Process};

const MIN_REFRESH_INTERVAL: Seconds = 0.04;

#[derive(Default)]
pub struct Sampled {
    pub space: AddressSpace,
    pub memory: Option<Memory>,
    pub runtime: Option<Result<Runtime, Unsupported>>,
    pub interpreter: Option<Interpreter>,
    pub allocator: Option<Allocator>,
    pub device_libraries: Vec<Arc<DeviceLibrary>>,
    /// Shared with forks, since finding the points means disassembling libc.
    probes: Arc<OnceLock<Option<Arc<AllocatorProbes>>>>,
    /// What the kernel was last told.
    pub published: Option<Sampling>,
    knows_code: bool,
    refreshed: Seconds,
}

impl Sampled {
    pub fn fork(&self) -> Self {
        Self {
            space: self.space.clone(),
            runtime: self.runtime.clone(),
            interpreter: self.interpreter.clone(),
            allocator: self.allocator.clone(),
            device_libraries: self.device_libraries.clone(),
            probes: self.probes.clone(),
            knows_code: self.knows_code,
            ..Self::default()
        }
    }

    pub fn note_new_code(&mut self) {
        self.knows_code = false;
    }

    pub fn refresh(&mut self, process: &Process, binaries: &mut Binaries) {
        if self.memory.is_none() {
            self.memory = process.memory().ok();
        }
        if !self.knows_code && clock::now() - self.refreshed >= MIN_REFRESH_INTERVAL {
            self.space.refresh(process, binaries);
            let malloc = self.malloc();
            self.allocator = Some(self.space.allocator());
            if self.malloc() != malloc {
                self.probes = Arc::default();
            }
            self.note_device_libraries();
            self.runtime = self.runtime.take().or_else(|| Runtime::find(&self.space));
            (self.knows_code, self.refreshed) = (true, clock::now());
        }
        if let (None, Some(Ok(runtime)), Some(memory)) = (&self.interpreter, &self.runtime, &self.memory) {
            self.interpreter = Interpreter::attach(runtime, memory, process.working_directory().ok());
        }
    }

    pub fn python_heap(&self) -> Option<Heap> {
        Some(self.interpreter.as_ref()?.heap(&self.space))
    }

    fn note_device_libraries(&mut self) {
        for library in self.space.modules().iter().filter_map(|module| DeviceLibrary::of(&module.binary)) {
            if !self.device_libraries.iter().any(|known| Arc::ptr_eq(&known.binary, &library.binary)) {
                self.device_libraries.push(Arc::new(library));
            }
        }
    }

    pub fn malloc(&self) -> Malloc {
        match self.allocator {
            Some(Allocator::Glibc(_)) => Malloc::Glibc,
            Some(Allocator::Other(_)) => Malloc::Other,
            _ => Malloc::Untraceable,
        }
    }

    pub fn allocator_probes(&self) -> Option<Arc<AllocatorProbes>> {
        let Some(Allocator::Glibc(library) | Allocator::Other(library)) = &self.allocator else { return None };
        self.probes.get_or_init(|| AllocatorProbes::locate(library.clone()).map(Arc::new)).clone()
    }
}
