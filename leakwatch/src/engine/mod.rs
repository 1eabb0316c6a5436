//! The one loop that observes processes and carries out what `analysis` plans. `inspect` and the
//! daemon both drive it.

mod activity;
mod gaps;
mod gpu_probes;
mod gpus;
mod investigation;
mod job;
mod job_report;
mod membership;
mod meter;
mod monitor;
mod process_set;
mod processes;
mod rules;
mod sampled;
mod snapshot;
mod windows;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leakwatch_common::StackCapture;
use rustix::event::{PollFd, PollFlags, Timespec};

use self::investigation::Investigation;
pub use self::job::History;
use self::monitor::Monitor;
pub use self::monitor::{OomKill, Policy, Update};
use self::process_set::{Instruments, ProcessSet, SetId};
use self::processes::ProcessTable;
pub use self::rules::{Rule, Rules};
pub use self::snapshot::{JobView, Snapshot};
use crate::analysis::policy::governor::Pacer;
use crate::arch::UnwindCache;
use crate::clock;
use crate::gpu::GpuMonitor;
use crate::observation::{Event, Lifecycle, Pid, ROOT, Seconds, Uid};
use crate::probes::{GpuProbes, ProbeError, Probes, Tracer};
use crate::report::Report;
use crate::stacks::Binaries;
use crate::target::{Process, TargetError};

/// How long the loop sleeps when no ring has a backlog.
const BUSY_NAP: Seconds = 0.02;
const IDLE_NAP: std::ops::Range<Seconds> = 0.1..0.5;
const MAX_INSPECTIONS: usize = 8;
/// So that no user can take all of them, and all users together leave some to root.
const MAX_INSPECTIONS_PER_USER: usize = 2;
const RESERVED_FOR_ROOT: usize = 2;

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
    #[error("{0} inspections are already running, which is the most allowed: try again when one has ended")]
    Busy(usize),
    #[error("process {0} is not yours: ask its owner, or run this with sudo")]
    NotYours(Pid),
    #[error("the job of process {0} is mostly another user's: add --for 20s to inspect your part of it")]
    JobNotYours(Pid),
    #[error("cannot start sampling: {0:#}. `leakwatch doctor` says more")]
    Sampling(anyhow::Error),
}

/// An observation of one process and its descendants that someone waits for.
pub struct Inspection {
    pub pid: Pid,
    pub viewer: Uid,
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
    gpu_probes: BTreeMap<Pid, GpuProbes>,
    probes: Probes,
    gpus: GpuMonitor,
    gpus_read_at: Option<Seconds>,
    /// For each GPU, what processes that are not watched have on it.
    gpu_bytes_of_others: BTreeMap<String, u64>,
    scope: Scope,
    processes: ProcessTable,
    sets: BTreeMap<SetId, ProcessSet>,
    /// `None` where the engine only inspects.
    monitor: Option<Monitor>,
    inspections: BTreeMap<SetId, Inspection>,
    last_set: SetId,
    /// Read from the ring but later than the last activity that was filed.
    pending: VecDeque<Event<Lifecycle>>,
    window_owner: Option<(SetId, Pid)>,
    rescans: Pacer,
    is_sampling: bool,
    next_reading: Seconds,
    binaries: Binaries,
    unwind_cache: UnwindCache,
    capture: Box<StackCapture>,
}

impl Engine {
    /// With a `policy`, everything in scope is grouped into jobs and followed, inspected or not.
    pub fn start(scope: Scope, policy: Option<Policy>, gpus: GpuMonitor) -> Result<Self, EngineError> {
        if let Scope::Only { pids, .. } = &scope {
            pids.iter().try_for_each(|pid| Process::open(*pid).map(drop))?;
        }
        raise_descriptor_limit();
        let (probes, tracer) = Probes::load()?;
        let mut engine = Self {
            tracer,
            probes,
            gpu_probes: BTreeMap::new(),
            gpus,
            gpus_read_at: None,
            gpu_bytes_of_others: BTreeMap::new(),
            scope,
            processes: ProcessTable::default(),
            sets: BTreeMap::new(),
            monitor: policy.map(Monitor::new),
            inspections: BTreeMap::new(),
            last_set: SetId(0),
            pending: VecDeque::new(),
            window_owner: None,
            rescans: Pacer::default(),
            is_sampling: false,
            next_reading: 0.0,
            binaries: Binaries::default(),
            unwind_cache: UnwindCache::new(),
            capture: Box::new(bytemuck::Zeroable::zeroed()),
        };
        engine.adopt_named_pids();
        engine.rescan();
        release_freed_memory();
        Ok(engine)
    }

    /// Adds a process to the scope, with whatever it starts from now on.
    pub fn watch(&mut self, pid: Pid) {
        if let Scope::Only { pids, .. } = &mut self.scope {
            pids.push(pid);
        }
        self.adopt(vec![pid]);
    }

    pub fn inspect(&mut self, inspection: Inspection) -> Result<(), EngineError> {
        let viewer = inspection.viewer;
        let (all, own) =
            (self.inspections.len(), self.inspections.values().filter(|other| other.viewer == viewer).count());
        match viewer {
            ROOT if all >= MAX_INSPECTIONS => return Err(EngineError::Busy(all)),
            ROOT => {}
            _ if own >= MAX_INSPECTIONS_PER_USER => return Err(EngineError::Busy(own)),
            _ if all >= MAX_INSPECTIONS - RESERVED_FOR_ROOT => return Err(EngineError::Busy(all)),
            _ => {}
        }
        self.require(inspection.pid, viewer)?;
        self.probes.begin_sampling().map_err(EngineError::Sampling)?;
        let id = self.add_tree_set(inspection.pid);
        self.investigate(id, viewer, inspection.budget, inspection.seconds);
        self.inspections.insert(id, inspection);
        Ok(())
    }

    /// The owner is read through the same handle that is then observed, so a reused pid fools nothing.
    fn require(&mut self, pid: Pid, viewer: Uid) -> Result<(), EngineError> {
        if !crate::observation::may_see(viewer, Process::open(pid)?.0.owner()) {
            return Err(EngineError::NotYours(pid));
        }
        self.drain();
        if self.processes.get(pid).is_none() && (viewer == ROOT || self.rescans.is_due(clock::now())) {
            self.rescan();
        }
        let tracked = self.processes.get_mut(pid).ok_or(EngineError::OutOfScope(pid))?;
        tracked.owner = tracked.process.owner();
        if tracked.is_open_to(viewer) { Ok(()) } else { Err(EngineError::NotYours(pid)) }
    }

    fn investigate(&mut self, id: SetId, viewer: Uid, budget: f64, seconds: Option<Seconds>) {
        let Some(set) = self.sets.get_mut(&id) else { return };
        let pids = set.meter.pids();
        // Opening binaries takes a while, and must not count as time observed.
        pids.iter().for_each(|pid| self.processes.prepare_sampling(*pid, viewer, &mut self.binaries));
        set.investigation = Some(Box::new(Investigation::new(&self.probes, viewer, budget, seconds)));
        set.meter.begin_investigation();
        self.is_sampling = true;
        pids.into_iter().for_each(|pid| self.sync_sampling(pid));
    }

    fn investigations(&self) -> usize {
        self.sets.values().filter(|set| set.investigation.is_some()).count()
    }

    /// Waits a moment, or until `wake` is readable, and then does whatever is due.
    pub fn step(&mut self, wake: Option<BorrowedFd>) {
        let nap = if self.is_sampling {
            BUSY_NAP
        } else {
            (self.next_reading - clock::now()).clamp(IDLE_NAP.start, IDLE_NAP.end)
        };
        let mut waits: Vec<_> =
            self.probes.rings().chain(wake).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let nap = Timespec { tv_sec: 0, tv_nsec: (nap * 1e9) as i64 };
        let _ = rustix::event::poll(&mut waits, Some(&nap));

        self.drain();
        self.collect_window();
        self.follow_gpus();
        if self.rescans.is_due(clock::now()) {
            self.rescan();
        }
        let now = clock::now();
        self.next_reading = Seconds::INFINITY;
        let mut due = Vec::new();
        for (id, set) in &self.sets {
            due.extend(set.is_due(now).then_some(*id));
            self.next_reading = self.next_reading.min(set.meter.next_reading());
        }
        for id in due {
            self.attend(id);
        }
        if self.is_sampling {
            self.tend_gpu_probes();
            self.open_window();
            self.is_sampling = self.investigations() > 0 || !self.gpu_probes.is_empty();
            if !self.is_sampling {
                self.probes.end_sampling();
                release_freed_memory();
            }
        }
    }

    /// Gives everyone who waits a report of what was seen so far.
    pub fn shut_down(mut self) -> Vec<Update> {
        self.inspections.values().for_each(|inspection| inspection.finish_early.store(true, Ordering::Relaxed));
        while !self.inspections.is_empty() {
            self.step(None);
        }
        self.last_updates()
    }

    fn attend(&mut self, id: SetId) {
        let is_cut_short =
            self.inspections.get(&id).is_some_and(|inspection| inspection.finish_early.load(Ordering::Relaxed));
        let Some(set) = self.sets.get_mut(&id) else { return };
        let is_over =
            set.has_ended() || is_cut_short || set.investigation.as_ref().is_some_and(|i| i.is_past_deadline());
        if is_over && self.window_owner.is_some_and(|(owner, _)| owner == id) {
            return self.tracer.close_early();
        }
        // Attaching and detaching take every address space's lock, which a rollup holds for long.
        let may_stall =
            !self.tracer.is_busy() && self.gpu_probes.values().all(|gpu_probes| gpu_probes.reading().is_some());
        let has_measured = set.attend(&mut self.processes, &mut self.probes, may_stall, is_over);
        if set.investigation.is_some() {
            set.meter.pids().into_iter().for_each(|pid| self.sync_sampling(pid));
        }
        if is_over {
            self.conclude(id);
        } else if has_measured {
            self.keep_monitor(id);
        }
    }

    fn conclude(&mut self, id: SetId) {
        // An exit that is still in the ring must not pass for a release of memory.
        self.drain();
        let Some(mut set) = self.sets.remove(&id) else { return };
        let pids = set.meter.pids();
        if set.ending.is_some() {
            set.rewind_teardown();
        }
        if let Some(inspection) = self.inspections.remove(&id) {
            let instruments = Instruments::new(&self.processes, &self.probes, &self.gpus, inspection.min_growth);
            (inspection.deliver)(set.report(instruments));
        } else {
            self.close_job(&mut set);
        }
        for pid in pids {
            self.processes.leave_set(pid, id);
            self.forget_blocks(pid, set.investigation.as_deref_mut());
            if set.job.is_some() { self.find_new_job(pid) } else { self.sync_sampling(pid) }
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
