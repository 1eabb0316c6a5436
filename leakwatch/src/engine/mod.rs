//! The one loop that observes processes and carries out what `analysis` plans. `inspect` and the
//! daemon both drive it.

mod activity;
mod gaps;
mod investigation;
mod membership;
mod meter;
mod processes;
mod sampled;
mod snapshot;
mod subject;
mod windows;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leakwatch_common::StackCapture;
use rustix::event::{PollFd, PollFlags, Timespec};

use self::investigation::Investigation;
use self::processes::ProcessTable;
pub use self::snapshot::{JobView, Snapshot};
use self::subject::{Subject, SubjectId};
use crate::analysis::governor::Pacer;
use crate::arch::UnwindCache;
use crate::clock;
use crate::observation::{Event, Lifecycle, Pid, Seconds};
use crate::probes::{ProbeError, Probes, Tracer};
use crate::report::Report;
use crate::stacks::Binaries;
use crate::target::{Process, TargetError};

/// How long the loop sleeps when no ring has a backlog.
const BUSY_NAP: Seconds = 0.02;
const IDLE_NAP: Seconds = 0.5;
const MAX_INSPECTIONS: usize = 8;

/// Which processes are watched.
#[derive(Clone, Debug)]
pub enum Scope {
    Host,
    /// With their descendants, and the cgroups below them.
    Only {
        pids: Vec<Pid>,
        cgroups: Vec<PathBuf>,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Probes(#[from] ProbeError),
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error("process {0} is outside what the daemon watches")]
    OutOfScope(Pid),
    #[error("{MAX_INSPECTIONS} inspections are already running: try again when one has ended")]
    Busy,
    #[error("cannot start sampling: {0:#}. `leakwatch doctor` says more")]
    Sampling(anyhow::Error),
}

/// An observation of one process and its descendants that someone waits for.
pub struct Inspection {
    pub pid: Pid,
    /// `None` goes on until the process ends.
    pub seconds: Option<Seconds>,
    pub budget: f64,
    pub min_growth: u64,
    /// Set this to get the report now.
    pub finish_early: Arc<AtomicBool>,
    pub deliver: Box<dyn FnOnce(Report) + Send>,
}

pub struct Engine {
    // First, so that an open window closes before the maps go.
    tracer: Tracer,
    probes: Probes,
    scope: Scope,
    processes: ProcessTable,
    subjects: BTreeMap<SubjectId, Subject>,
    /// Jobs by their id, where the engine keeps jobs at all.
    jobs: Option<HashMap<String, SubjectId>>,
    inspections: BTreeMap<SubjectId, Inspection>,
    last_subject: SubjectId,
    /// Read from the ring but later than the last activity that was filed.
    pending: VecDeque<Event<Lifecycle>>,
    window_owner: Option<(SubjectId, Pid)>,
    rescans: Pacer,
    binaries: Binaries,
    unwind_cache: UnwindCache,
    capture: Box<StackCapture>,
}

impl Engine {
    /// With `keeps_jobs`, everything in scope is grouped into jobs and followed, inspected or not.
    pub fn start(scope: Scope, keeps_jobs: bool) -> Result<Self, EngineError> {
        if let Scope::Only { pids, .. } = &scope {
            pids.iter().try_for_each(|pid| Process::open(*pid).map(drop))?;
        }
        raise_descriptor_limit();
        let (probes, tracer) = Probes::load()?;
        let mut engine = Self {
            tracer,
            probes,
            scope,
            processes: ProcessTable::default(),
            subjects: BTreeMap::new(),
            jobs: keeps_jobs.then(HashMap::new),
            inspections: BTreeMap::new(),
            last_subject: SubjectId(0),
            pending: VecDeque::new(),
            window_owner: None,
            rescans: Pacer::default(),
            binaries: Binaries::default(),
            unwind_cache: UnwindCache::new(),
            capture: Box::new(bytemuck::Zeroable::zeroed()),
        };
        engine.adopt_named_pids();
        engine.rescan();
        release_freed_memory();
        Ok(engine)
    }

    pub fn inspect(&mut self, inspection: Inspection) -> Result<(), EngineError> {
        if self.inspections.len() >= MAX_INSPECTIONS {
            return Err(EngineError::Busy);
        }
        self.require(inspection.pid)?;
        self.probes.begin_sampling().map_err(EngineError::Sampling)?;
        let id = self.add_tree_subject(inspection.pid);
        self.investigate(id, inspection.budget, inspection.seconds);
        self.inspections.insert(id, inspection);
        Ok(())
    }

    /// What is known of the job of `pid`, without observing any longer.
    pub fn report_now(&mut self, pid: Pid, min_growth: u64) -> Result<Report, EngineError> {
        self.require(pid)?;
        let job = self.processes.get(pid).and_then(|tracked| tracked.job).and_then(|id| self.subjects.get(&id));
        let mut report = job.ok_or(EngineError::OutOfScope(pid))?.report(&self.processes, &self.probes, min_growth);
        report.pid = pid;
        Ok(report)
    }

    fn require(&mut self, pid: Pid) -> Result<(), EngineError> {
        Process::open(pid)?;
        self.drain();
        if self.processes.get(pid).is_none() {
            self.rescan();
        }
        self.processes.get(pid).map(drop).ok_or(EngineError::OutOfScope(pid))
    }

    fn investigate(&mut self, id: SubjectId, budget: f64, seconds: Option<Seconds>) {
        let Some(subject) = self.subjects.get_mut(&id) else { return };
        let pids = subject.meter.pids();
        // Opening binaries takes a while, and must not count as time observed.
        pids.iter().for_each(|pid| self.processes.prepare_sampling(*pid, &mut self.binaries));
        let filesystem = self.processes.get(subject.root).and_then(|root| root.process.filesystem().ok());
        subject.investigation = Some(Box::new(Investigation::new(&self.probes, budget, seconds, filesystem)));
        subject.meter.begin_investigation();
        pids.into_iter().for_each(|pid| self.sync_sampling(pid));
    }

    /// Waits a moment, or until `wake` is readable, and then does whatever is due.
    pub fn step(&mut self, wake: Option<BorrowedFd>) {
        let is_busy = self.subjects.values().any(|subject| subject.investigation.is_some());
        let mut waits: Vec<_> =
            self.probes.rings().chain(wake).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let nap = Timespec { tv_sec: 0, tv_nsec: (if is_busy { BUSY_NAP } else { IDLE_NAP } * 1e9) as i64 };
        let _ = rustix::event::poll(&mut waits, Some(&nap));

        self.drain();
        self.collect_window();
        if self.rescans.is_due(clock::now()) {
            self.rescan();
        }
        let now = clock::now();
        let due: Vec<_> = self.subjects.iter().filter(|(_, subject)| subject.is_due(now)).map(|(id, _)| *id).collect();
        for id in due {
            self.attend(id);
        }
        self.open_window();
        if is_busy && !self.subjects.values().any(|subject| subject.investigation.is_some()) {
            self.probes.end_sampling();
            release_freed_memory();
        }
    }

    /// Gives everyone who waits a report of what was seen so far.
    pub fn shut_down(mut self) {
        self.inspections.values().for_each(|inspection| inspection.finish_early.store(true, Ordering::Relaxed));
        while !self.inspections.is_empty() {
            self.step(None);
        }
    }

    fn attend(&mut self, id: SubjectId) {
        let is_cut_short =
            self.inspections.get(&id).is_some_and(|inspection| inspection.finish_early.load(Ordering::Relaxed));
        let Some(subject) = self.subjects.get_mut(&id) else { return };
        let is_over =
            subject.has_ended() || is_cut_short || subject.investigation.as_ref().is_some_and(|i| i.is_past_deadline());
        if is_over && self.window_owner.is_some_and(|(owner, _)| owner == id) {
            return self.tracer.close_early();
        }
        // Attaching and detaching take every address space's lock, which a rollup holds for long.
        let may_stall = !self.tracer.is_busy();
        subject.attend(&mut self.processes, &mut self.probes, may_stall, is_over);
        if subject.investigation.is_some() {
            subject.meter.pids().into_iter().for_each(|pid| self.sync_sampling(pid));
        }
        if is_over {
            self.conclude(id);
        }
    }

    fn conclude(&mut self, id: SubjectId) {
        // An exit that is still in the ring must not pass for a release of memory.
        self.drain();
        let Some(mut subject) = self.subjects.remove(&id) else { return };
        let pids = subject.meter.pids();
        if subject.ending.is_some() {
            subject.rewind_teardown();
        }
        if let Some(inspection) = self.inspections.remove(&id) {
            (inspection.deliver)(subject.report(&self.processes, &self.probes, inspection.min_growth));
        } else if let Some(jobs) = &mut self.jobs {
            jobs.remove(&subject.job_id);
        }
        for pid in pids {
            self.processes.leave_subject(pid, id);
            self.sync_sampling(pid);
        }
    }
}

/// Each watched process holds a descriptor.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Parsing BTF and naming stacks leave tens of MiB of free heap behind.
fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}
