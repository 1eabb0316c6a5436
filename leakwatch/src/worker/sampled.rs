//! The processes that a worker samples, with what it takes to name their stacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use leakwatch_common::Sampling;

use crate::clock;
use crate::health::Stage;
use crate::observation::{
    Gap, GapCode, Joiner, Malloc, Pid, Python, Seconds, Software, Uid, listed, may_see,
};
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
    published: Vec<u8>,
    knows_code: bool,
    refreshed: Seconds,
    /// Its page cache when its mappings were last read.
    file_bytes: u64,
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

    /// Where no events tell of new libraries, their pages show. Returns whether there may be some.
    pub fn note_page_cache(&mut self, file_bytes: u64) -> bool {
        let has_changed = std::mem::replace(&mut self.file_bytes, file_bytes) != file_bytes;
        self.knows_code &= !has_changed;
        has_changed
    }

    pub fn refresh(&mut self, binaries: &mut Binaries) {
        let Some(process) = &self.process else { return };
        if self.memory.is_none() {
            self.memory = process.memory().ok();
        }
        if !self.knows_code && clock::now() - self.refreshed >= MIN_REFRESH_INTERVAL {
            Stage::Binaries.time(|| self.space.refresh(process, binaries));
            self.allocator = Some(self.space.allocator(self.memory.as_ref()));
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

    /// What cannot be seen of it because of what it runs.
    pub fn gaps(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        if let Some((_, cause)) = self.space.unreadable.first() {
            let paths = listed(self.space.unreadable.iter().map(|(path, _)| path));
            gaps.push(Gap::new(
                GapCode::BinaryUnreadable,
                format!("There are no lines in {paths}: {cause}."),
            ));
        }
        if self.memory.is_none()
            && self
                .process
                .as_ref()
                .is_some_and(|process| process.is_alive())
        {
            let message = format!(
                "A process's memory may not be read, so its lines and holders are unknown: {}.",
                crate::target::memory_remedy()
            );
            gaps.push(Gap::new(GapCode::MemoryUnreadable, message));
        }
        match &self.allocator {
            Some(Allocator::Other(library)) => {
                let name = library.name();
                let message = format!(
                    "The heap of {name} cannot be walked, so fragmentation is not told apart, and C++ objects are blamed by first touch."
                );
                gaps.push(Gap::new(GapCode::HeapNotWalked, message));
            }
            Some(Allocator::Static) => {
                let message = "A statically linked malloc is not traced. Heap growth is blamed on the line that first touched it, which can be a temporary's.";
                gaps.push(Gap::new(GapCode::AllocatorNotTraced, message));
            }
            _ => {}
        }
        gaps.extend(self.unknown_interpreter());
        gaps
    }

    /// The interpreter, if its objects can be read.
    pub fn objects(&self) -> Option<&Interpreter> {
        self.interpreter
            .as_ref()
            .filter(|python| python.has_readable_objects())
    }

    pub fn unknown_interpreter(&self) -> Option<Gap> {
        if self.interpreter.is_some() && self.objects().is_none() {
            let message = "The job runs a free-threaded CPython, whose lines are named but whose objects are not read, so no holders are known.";
            return Some(Gap::new(GapCode::UnknownInterpreter, message));
        }
        let Unsupported(name) = self.runtime.as_ref()?.as_ref().err()?;
        let message = format!(
            "The job runs {name}, so its stacks are native only and its objects are not read. CPython 3.8 to 3.15 is understood."
        );
        Some(Gap::new(GapCode::UnknownInterpreter, message))
    }

    pub fn software(&self) -> Software {
        Software {
            malloc: match self.allocator {
                Some(Allocator::Glibc(_)) => Malloc::Glibc,
                Some(Allocator::Other(_)) => Malloc::Other,
                _ => Malloc::Untraceable,
            },
            python: match (&self.runtime, &self.interpreter) {
                (Some(Ok(_)), Some(python)) if python.has_readable_objects() => Python::Running,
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

    /// The bytes of each [`Sampling`] that the kernel has not been told yet.
    pub fn changed_sampling(
        &mut self,
        page_threshold: u32,
        stack_chance: u32,
    ) -> Vec<(Pid, Vec<u8>)> {
        let mut changed = Vec::new();
        for (pid, own) in &mut self.by_pid {
            own.refresh(&mut self.binaries);
            let python = own
                .interpreter
                .as_ref()
                .map_or(bytemuck::Zeroable::zeroed(), |python| python.layout());
            let wanted = Sampling {
                page_threshold,
                stack_chance,
                python,
            };
            if own.published != bytemuck::bytes_of(&wanted) {
                own.published = bytemuck::bytes_of(&wanted).to_vec();
                changed.push((*pid, own.published.clone()));
            }
        }
        changed
    }

    pub fn readable(&self, pid: Pid) -> Option<(&Arc<Process>, &Memory)> {
        self.by_pid.get(&pid)?.readable()
    }
}
