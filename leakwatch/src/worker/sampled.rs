//! The processes that a worker samples, with what it takes to name their stacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::clock;
use crate::health::Stage;
use crate::observation::{Joiner, Malloc, Pid, Python, Seconds, Software, Uid, may_see};
use crate::probes::is_gpu_library;
use crate::python::{Interpreter, Runtime, Unsupported};
use crate::stacks::{AddressSpace, Allocator, Binaries, Module};
use crate::target::{Memory, Process};

/// An import maps hundreds of libraries in a row.
const MIN_REFRESH_INTERVAL: Seconds = 0.04;

#[derive(Default)]
pub struct Sampled {
    /// `None` if it ended before it could be opened. A fork's stacks can then still be named by its parent.
    pub process: Option<Arc<Process>>,
    pub forked_from: Option<Pid>,
    pub space: AddressSpace,
    pub memory: Option<Memory>,
    pub runtime: Option<Result<Runtime, Unsupported>>,
    pub interpreter: Option<Interpreter>,
    pub allocator: Option<Allocator>,
    /// What the kernel was last told, as bytes.
    pub published: Vec<u8>,
    knows_code: bool,
    refreshed: Seconds,
}

impl Sampled {
    fn fork(&self, parent: Pid) -> Self {
        Self {
            forked_from: Some(parent),
            space: self.space.clone(),
            runtime: self.runtime.clone(),
            interpreter: self.interpreter.clone(),
            allocator: self.allocator.clone(),
            ..Self::default()
        }
    }

    pub fn note_new_code(&mut self) {
        self.knows_code = false;
    }

    pub fn refresh(&mut self, binaries: &mut Binaries) {
        let Some(process) = &self.process else { return };
        if self.memory.is_none() {
            self.memory = process.memory().ok();
        }
        if !self.knows_code && clock::now() - self.refreshed >= MIN_REFRESH_INTERVAL {
            Stage::Binaries.time(|| self.space.refresh(process, binaries));
            self.allocator = Some(self.space.allocator());
            self.runtime = self.runtime.take().or_else(|| Runtime::find(&self.space));
            self.knows_code = true;
            self.refreshed = clock::now();
        }
        if let (None, Some(Ok(runtime)), Some(memory)) =
            (&self.interpreter, &self.runtime, &self.memory)
        {
            self.interpreter =
                Interpreter::attach(runtime, memory, process.working_directory().ok());
        }
    }

    /// `None` once it has ended.
    pub fn readable(&self) -> Option<(&Arc<Process>, &Memory)> {
        self.process.as_ref().zip(self.memory.as_ref())
    }

    pub fn gpu_libraries(&self) -> impl Iterator<Item = &Module> {
        self.space
            .modules()
            .iter()
            .filter(|module| is_gpu_library(&module.binary))
    }

    pub fn software(&self) -> Software {
        Software {
            malloc: match self.allocator {
                Some(Allocator::Glibc(_)) => Malloc::Glibc,
                Some(Allocator::Other(_)) => Malloc::Other,
                _ => Malloc::Untraceable,
            },
            python: match (&self.runtime, &self.interpreter) {
                (Some(Ok(_)), Some(_)) => Python::Running,
                (Some(Ok(_)), None) => Python::Unread,
                _ => Python::Absent,
            },
            has_gpu_library: self.gpu_libraries().next().is_some(),
        }
    }
}

#[derive(Default)]
pub struct SampledSet {
    pub by_pid: BTreeMap<Pid, Sampled>,
    pub binaries: Binaries,
}

impl SampledSet {
    /// Also after an exec. Returns whether the viewer may see the process.
    pub fn join(&mut self, joiner: &Joiner, viewer: Uid) -> bool {
        self.by_pid.remove(&joiner.pid);
        // The start time tells the engine's process from a later one with its pid.
        let opened = Process::open(joiner.pid)
            .ok()
            .filter(|(_, stat)| stat.start_ticks == joiner.start_ticks);
        let owner_now = opened
            .as_ref()
            .map_or(joiner.owner, |(process, _)| process.owner());
        if !may_see(viewer, joiner.owner) || !may_see(viewer, owner_now) {
            return false;
        }
        let parent = self.by_pid.get(&joiner.parent).filter(|_| joiner.is_fork);
        let mut sampled = parent
            .map(|parent| parent.fork(joiner.parent))
            .unwrap_or_default();
        sampled.knows_code = parent.is_some_and(|parent| parent.knows_code);
        sampled.process = opened.map(|(process, _)| Arc::new(process));

        sampled.refresh(&mut self.binaries);
        self.by_pid.insert(joiner.pid, sampled);
        true
    }

    pub fn readable(&self, pid: Pid) -> Option<(&Arc<Process>, &Memory)> {
        self.by_pid.get(&pid)?.readable()
    }
}
