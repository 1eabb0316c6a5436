//! The loop that `inspect`, `run` and the daemon drive. It owns the kernel's maps, the table of
//! jobs and the host-wide turns, and routes what it sees to one worker for each investigation. It
//! reads no job's memory or files, and waits for nothing that a job can hold up.

mod background;
mod dispatch;
mod flight;
mod gaps;
mod gpus;
mod inspections;
mod link;
mod looks;
mod meter;
mod monitor;
mod process_set;
mod processes;
mod questions;
mod readings;
mod recorders;
mod requests;
mod resuming;
mod roster;
mod rules;
mod snapshot;
mod supervisor;
mod survey;
mod tracing;
mod turns;

use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use rustix::event::{PollFd, PollFlags, Timespec};

use self::dispatch::Dispatch;
use self::gpus::Gpus;
use self::inspections::Inspections;
pub use self::looks::Look;
use self::looks::{Asker, Looks, Outcome};
use self::monitor::Monitor;
pub use self::monitor::Policy;
use self::questions::Questions;
pub use self::requests::{EngineError, Inspection, Question};
pub use self::roster::Scope;
use self::roster::{Grouping, Roster};
pub use self::rules::{Rule, Rules};
pub use self::snapshot::{JobView, Snapshot};
use self::supervisor::Phase;
pub use self::supervisor::Terms;
use self::tracing::Tracing;

use crate::gpu::GpuMonitor;
use crate::observation::{Pid, ROOT, Seconds, Uid, may_see};
use crate::probes::Probes;
use crate::store::Update;
use crate::summary::JobSummary;
use crate::target::Process;
use crate::{clock, health};

/// How long the loop sleeps when no ring has a backlog.
const BUSY_NAP: Seconds = 0.02;
const IDLE_NAP: std::ops::Range<Seconds> = 0.1..0.5;

/// How long workers get for their last reports when the daemon stops.
const SHUTDOWN_PATIENCE: Seconds = 20.0;

pub struct Engine {
    // First, so that an open window closes before the maps go.
    tracing: Tracing,
    probes: Probes,
    gpus: Gpus,
    roster: Roster,
    /// `None` where the engine only inspects.
    monitor: Option<Monitor>,
    inspections: Inspections,
    questions: Questions,
    looks: Looks,
    worker_failures: u64,
    is_sampling: bool,
}

impl Engine {
    /// For inspections alone.
    pub fn start(scope: Scope, gpus: GpuMonitor) -> Result<Self, EngineError> {
        Self::with_monitor(scope, None, gpus)
    }

    /// Everything in scope is grouped into jobs and followed, inspected or not.
    pub fn start_daemon(
        scope: Scope,
        policy: Policy,
        own_code: Vec<PathBuf>,
        gpus: GpuMonitor,
    ) -> Result<Self, EngineError> {
        Self::with_monitor(scope, Some(Monitor::new(policy, own_code)), gpus)
    }

    fn with_monitor(
        scope: Scope,
        monitor: Option<Monitor>,
        gpus: GpuMonitor,
    ) -> Result<Self, EngineError> {
        if let Scope::Only { pids, .. } = &scope {
            pids.iter()
                .try_for_each(|pid| Process::open(*pid).map(drop))?;
        }
        raise_descriptor_limit();
        let (mut probes, tracer) = if monitor.is_some() {
            Probes::load()?
        } else {
            Probes::load_or_poll()
        };
        let grouping = monitor.as_ref().map(
            |Monitor {
                 policy, own_code, ..
             }| Grouping {
                own_code: own_code.clone(),
                rules: policy.rules.clone(),
                budget: policy.budget,
            },
        );
        let roster = Roster::new(scope, grouping, &mut probes);
        health::release_freed_memory();
        Ok(Self {
            tracing: Tracing::new(tracer),
            probes,
            gpus: Gpus::new(gpus),
            roster,
            monitor,
            inspections: Inspections::default(),
            questions: Questions::default(),
            looks: Looks::default(),
            worker_failures: 0,
            is_sampling: false,
        })
    }

    fn dispatch(&mut self) -> Dispatch<'_> {
        Dispatch {
            roster: &mut self.roster,
            tracing: &mut self.tracing,
            probes: &mut self.probes,
            gpus: &self.gpus.monitor,
        }
    }

    /// Adds a process to the scope, with whatever it starts from now on.
    pub fn watch(&mut self, pid: Pid) {
        if let Scope::Only { pids, .. } = &mut self.roster.scope {
            pids.push(pid);
        }
        self.roster.adopt(vec![pid], &mut self.probes);
    }

    /// The owner is read through the same handle that is then observed, so a reused pid fools nothing.
    fn require(&mut self, pid: Pid, viewer: Uid) -> Result<(), EngineError> {
        if !may_see(viewer, Process::open(pid)?.0.owner()) {
            return Err(EngineError::NotYours(pid));
        }
        self.roster.drain(&mut self.probes);
        if self.roster.processes.get(pid).is_none()
            && (viewer == ROOT || self.roster.rescans.is_due(clock::now()))
        {
            self.roster.rescan(&mut self.probes);
        }
        let tracked = self
            .roster
            .processes
            .get_mut(pid)
            .ok_or(EngineError::OutOfScope(pid))?;
        tracked.owner = tracked.process.owner();
        if tracked.is_open_to(viewer) {
            Ok(())
        } else {
            Err(EngineError::NotYours(pid))
        }
    }

    pub fn inspect(&mut self, mut inspection: Inspection) -> Result<(), EngineError> {
        let (pid, terms) = (inspection.pid, inspection.terms.clone());
        self.inspections.check_room(terms.viewer)?;
        self.require(pid, terms.viewer)?;
        self.probes
            .begin_sampling()
            .map_err(EngineError::Sampling)?;
        let id = self
            .roster
            .add_tree(pid, terms.budget, &self.probes)
            .ok_or(EngineError::OutOfScope(pid))?;
        self.dispatch()
            .start(id, terms, inspection.recording.take())
            .map_err(EngineError::Sampling)?;
        self.inspections.add(id, inspection);
        self.is_sampling = true;
        Ok(())
    }

    /// A worker is still opening binaries, and observes nothing yet.
    pub fn is_preparing(&self) -> bool {
        self.roster.sets.values().any(|set| {
            set.investigation
                .as_ref()
                .is_some_and(|found| found.phase == Phase::Preparing)
        })
    }

    /// Answers from the job's history and findings, once those are fresh.
    pub fn ask(&mut self, question: Question) -> Result<(), EngineError> {
        self.require(question.pid, question.viewer)?;
        self.questions.add(question, &mut self.roster)?;
        self.answer_questions();
        Ok(())
    }

    /// Says what a process and its descendants hold now.
    pub fn explain(
        &mut self,
        pid: Pid,
        viewer: Uid,
        own_code: Vec<PathBuf>,
        deliver: Box<dyn FnOnce(Outcome) + Send>,
    ) -> Result<(), EngineError> {
        self.require(pid, viewer)?;
        let processes = &self.roster.processes;
        self.looks.add(
            processes.look_request(pid, processes.tree(pid), viewer, own_code),
            Asker::Person(deliver),
        )
    }

    fn attend_looks(&mut self) {
        let Some((id, outcome)) = self.looks.attend() else {
            return;
        };
        self.worker_failures += u64::from(outcome.is_err());
        if let Some((monitor, set)) = self.monitor.as_mut().zip(self.roster.sets.get_mut(&id)) {
            monitor.note_look(set, outcome);
        }
    }

    fn answer_questions(&mut self) {
        if let Some(monitor) = &self.monitor {
            self.questions
                .answer(monitor, &mut self.roster, &self.probes, &self.gpus.monitor);
        }
    }

    /// Waits a moment, or until `wake` is readable, and then does whatever is due.
    pub fn step(&mut self, wake: Option<BorrowedFd>) {
        self.nap(wake);
        self.roster.drain(&mut self.probes);
        self.dispatch().deliver_probe_facts();
        self.follow_gpus();
        if self.roster.rescans.is_due(clock::now()) {
            self.roster.rescan(&mut self.probes);
        }
        self.measure();
        self.inspections.attend(&mut self.roster, &self.probes);
        let outcome = self.dispatch().exchange();
        self.worker_failures += outcome.failures;
        for (id, report) in outcome.reports {
            self.note_report(id, report);
        }
        self.worker_failures += self
            .roster
            .attend_recorders(&mut self.probes, &mut self.tracing);
        self.attend_looks();
        self.answer_questions();
        self.conclude();
        self.take_turns();
        if self.is_sampling
            && self.tracing.is_idle()
            && self
                .roster
                .sets
                .values()
                .all(|set| set.investigation.is_none())
        {
            self.is_sampling = false;
            self.probes.end_sampling();
            health::release_freed_memory();
        }
    }

    fn nap(&self, wake: Option<BorrowedFd>) {
        let sets = self.roster.sets.values();
        let next_reading = sets
            .clone()
            .map(|set| set.meter.next_reading())
            .fold(Seconds::INFINITY, f64::min);
        let nap = if self.is_sampling {
            BUSY_NAP
        } else {
            (next_reading - clock::now()).clamp(IDLE_NAP.start, IDLE_NAP.end)
        };
        let rings = self
            .probes
            .rings()
            .chain(wake)
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let mut waits: Vec<_> = rings
            .chain(
                sets.clone()
                    .filter_map(|set| Some(set.recorder.as_ref()?.poll_fd())),
            )
            .chain(sets.filter_map(|set| set.investigation.as_ref()?.poll_fd()))
            .chain(self.looks.poll_fd())
            .collect();
        // A signal only ends the nap early.
        let _ = rustix::event::poll(
            &mut waits,
            Some(&Timespec {
                tv_sec: 0,
                tv_nsec: (nap * 1e9) as i64,
            }),
        );
    }

    /// Gives everyone who waits a report of what was seen so far, and returns the last things to store.
    pub fn shut_down(mut self) -> Vec<Update> {
        let deadline = clock::now() + SHUTDOWN_PATIENCE;
        self.inspections.cut_short();
        for job in self
            .roster
            .sets
            .values_mut()
            .filter_map(|set| set.job.as_mut())
        {
            job.last_turn = Some((clock::now(), Seconds::INFINITY));
        }
        while self
            .roster
            .sets
            .values()
            .any(|set| set.investigation.is_some())
            && clock::now() < deadline
        {
            for investigation in self
                .roster
                .sets
                .values_mut()
                .filter_map(|set| set.investigation.as_mut())
            {
                investigation.stop();
            }
            self.step(None);
        }
        if let Some(monitor) = &mut self.monitor {
            for set in self.roster.sets.values_mut() {
                monitor.save_history(set);
            }
        }
        self.take_updates()
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::of(&self.roster, self.monitor.as_ref(), &self.probes);
        snapshot
            .gpu_bytes_of_others
            .clone_from(&self.gpus.bytes_of_others);
        snapshot.worker_failures = self.worker_failures;
        snapshot
    }

    /// Fastest growing first.
    pub fn summaries(&self, viewer: Uid) -> Vec<JobSummary> {
        self.monitor
            .as_ref()
            .map(|monitor| snapshot::summaries(&self.roster, monitor, viewer))
            .unwrap_or_default()
    }
}

/// Each watched process holds a descriptor.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}
