//! The loop that `inspect`, `run` and the daemon drive. It owns the kernel's maps, the table of
//! jobs and the host-wide turns, and routes what it sees to one worker for each investigation. It
//! reads no job's memory or files, and waits for nothing that a job can hold up.

mod background;
mod dispatch;
mod gaps;
mod gpus;
mod link;
mod meter;
mod monitor;
mod process_set;
mod processes;
mod requests;
mod roster;
mod rules;
mod snapshot;
mod supervisor;
mod survey;
mod tracing;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, Timespec};

use self::dispatch::Dispatch;
use self::gpus::Gpus;
use self::monitor::Monitor;
pub use self::monitor::Policy;
use self::processes::SetId;
pub use self::requests::{EngineError, Inspection, Question};
pub use self::roster::Scope;
use self::roster::{Grouping, Roster};
pub use self::rules::{Rule, Rules};
pub use self::snapshot::{JobView, Snapshot};
use self::supervisor::Phase;
pub use self::supervisor::Terms;
use self::tracing::Tracing;
use crate::analysis::blame::job_report::FRESH;
use crate::analysis::policy::job::History;
use crate::gpu::GpuMonitor;
use crate::observation::{Measurement, Pid, ROOT, Seconds, Uid, may_see};
use crate::probes::Probes;
use crate::report::Report;
use crate::store::Update;
use crate::summary::JobSummary;
use crate::target::Process;
use crate::{clock, health};

/// How long the loop sleeps when no ring has a backlog.
const BUSY_NAP: Seconds = 0.02;
const IDLE_NAP: std::ops::Range<Seconds> = 0.1..0.5;
const LIMIT_INTERVAL: Seconds = 1.0;
/// How long a question waits for fresh findings before it gets the last ones.
const QUESTION_PATIENCE: Seconds = 3.0;
/// Of an inspection that shows what it knows as it goes.
const PROGRESS_INTERVAL: Seconds = 4.0;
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
    /// Each with the latest report of its worker.
    inspections: BTreeMap<SetId, (Inspection, Option<Report>)>,
    /// Each with its job, and when it is answered at the latest.
    questions: Vec<(SetId, Seconds, Question)>,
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
        let (mut probes, tracer) = Probes::load()?;
        let grouping = monitor.as_ref().map(|Monitor { policy, .. }| Grouping {
            rules: policy.rules.clone(),
            budget: policy.budget,
        });
        let roster = Roster::new(scope, grouping, &mut probes);
        health::release_freed_memory();
        Ok(Self {
            tracing: Tracing::new(tracer),
            probes,
            gpus: Gpus::new(gpus),
            roster,
            monitor,
            inspections: BTreeMap::new(),
            questions: Vec::new(),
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
        let viewers: Vec<_> = self
            .inspections
            .values()
            .map(|(other, _)| other.terms.viewer)
            .collect();
        requests::check_room(terms.viewer, &viewers)?;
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
        self.inspections.insert(id, (inspection, None));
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
        let (pid, viewer) = (question.pid, question.viewer);
        self.require(pid, viewer)?;
        let Roster {
            processes, sets, ..
        } = &mut self.roster;
        // A shell is a job of its own, but whoever names it means what it has started.
        let tree = if processes
            .get(pid)
            .is_some_and(|tracked| tracked.starts_jobs)
        {
            processes.tree(pid)
        } else {
            vec![pid]
        };
        let rank = |id: &SetId| {
            let set = sets.get(id)?;
            set.job.as_ref().map(|job| {
                (
                    may_see(viewer, job.owner),
                    job.fastest_rate().map(|rate| rate as u64),
                    set.usage.held(),
                )
            })
        };
        let foremost = tree
            .into_iter()
            .filter_map(|pid| processes.get(pid)?.job)
            .max_by_key(rank);
        let (id, set) = foremost
            .and_then(|id| Some((id, sets.get_mut(&id)?)))
            .ok_or(EngineError::OutOfScope(pid))?;
        let job = set
            .job
            .as_ref()
            .filter(|job| may_see(viewer, job.owner))
            .ok_or(EngineError::JobNotYours(pid))?;
        let is_stale = job
            .findings
            .as_ref()
            .is_none_or(|(made, _)| clock::now() - made > FRESH / 3.0);
        let will_be_fresh = is_stale
            && set
                .investigation
                .as_mut()
                .is_some_and(|found| found.ask_for_report());
        self.questions.push((
            id,
            if will_be_fresh {
                clock::now() + QUESTION_PATIENCE
            } else {
                0.0
            },
            question,
        ));
        self.answer_questions();
        Ok(())
    }

    fn answer_questions(&mut self) {
        let Some(monitor) = &self.monitor else { return };
        let Roster {
            sets, processes, ..
        } = &mut self.roster;
        let is_waiting = |id: &SetId| {
            sets.get(id)
                .and_then(|set| set.investigation.as_ref())
                .is_some_and(|found| found.is_report_out())
        };
        let due: Vec<_> = self
            .questions
            .extract_if(.., |(id, latest, _)| {
                clock::now() >= *latest || !is_waiting(id)
            })
            .collect();
        for (id, _, question) in due {
            let Some(set) = sets.get_mut(&id) else {
                continue;
            };
            set.read_limits(processes);
            gaps::refresh(set, processes, &self.probes, &self.gpus.monitor);
            let Some(of_job) = monitor.report(set, question.min_growth) else {
                continue;
            };
            let mut report = match question.since_unix {
                Some(since) => of_job.since(since - clock::unix_offset()),
                None => of_job.latest(),
            };
            if set.usage.accounting.members.contains_key(&question.pid) {
                report.pid = question.pid;
            }
            (question.deliver)(report);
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
        self.attend_inspections();
        let outcome = self.dispatch().exchange();
        self.worker_failures += outcome.failures;
        for (id, report) in outcome.reports {
            self.note_report(id, report);
        }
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
            .chain(sets.filter_map(|set| set.investigation.as_ref()?.poll_fd()))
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

    fn follow_gpus(&mut self) {
        let Some((time, mut shares)) = self
            .gpus
            .shares(&mut self.roster.processes, self.probes.is_in_namespace)
        else {
            return;
        };
        for (id, set) in &mut self.roster.sets {
            let shares = shares.remove(id).unwrap_or_default();
            if shares.is_empty() && set.usage.gpu.is_none() {
                continue;
            }
            set.note(time, Measurement::Gpus(shares));
            if let Some((job, monitor)) = set.job.as_mut().zip(self.monitor.as_ref()) {
                job.follow_gpu(
                    &mut set.usage,
                    &monitor.policy.thresholds,
                    monitor::moment(),
                );
            }
        }
    }

    fn measure(&mut self) {
        let (now, may_roll_up) = (clock::now(), self.tracing.is_quiet());
        let Roster {
            sets,
            processes,
            oom_kills,
            ..
        } = &mut self.roster;
        if let Some(monitor) = &mut self.monitor {
            for (job_id, id) in oom_kills.drain(..) {
                monitor.note_oom_kill(job_id, id.and_then(|id| sets.get(&id)));
            }
        }
        for set in sets
            .values_mut()
            .filter(|set| set.meter.is_due(now) || set.meter.has_results())
        {
            if set.has_ended() || !set.measure(processes, &self.probes, may_roll_up) {
                continue;
            }
            if let Some(monitor) = &mut self.monitor {
                monitor.follow(set, processes);
            }
            let grows = set
                .job
                .as_ref()
                .is_some_and(|job| job.grown_for().is_some());
            // An epoch that outgrows all earlier ones is no growth, and can still reach the limit.
            let swings = set
                .job
                .as_ref()
                .is_some_and(|job| job.history.watch.has_moved());
            let interval = if grows || set.investigation.is_some() {
                LIMIT_INTERVAL
            } else {
                10.0 * LIMIT_INTERVAL
            };
            set.limit_checks.hasten(now + interval);
            if (grows || swings || set.investigation.is_some()) && set.limit_checks.is_due(now) {
                set.limit_checks.done(now, now, 1.0, interval);
                set.read_limits(processes);
                gaps::refresh(set, processes, &self.probes, &self.gpus.monitor);
                if let Some(monitor) = &mut self.monitor {
                    monitor.judge(set);
                }
            }
        }
    }

    fn attend_inspections(&mut self) {
        let now = clock::now();
        for (id, (inspection, _)) in &self.inspections {
            let Some(set) = self.roster.sets.get_mut(id) else {
                continue;
            };
            let Some(investigation) = set
                .investigation
                .as_mut()
                .filter(|found| found.phase == Phase::Running)
            else {
                continue;
            };
            if investigation.is_past_deadline(now)
                || inspection.finish_early.load(Ordering::Relaxed)
            {
                investigation.stop();
                if !set.has_ended() {
                    set.meter.hasten();
                    set.measure(&mut self.roster.processes, &self.probes, false);
                    set.read_limits(&self.roster.processes);
                }
            } else if inspection.progress.is_some() && set.reports.is_due(now) {
                // A report takes longer as the observation does.
                set.reports.done(
                    now,
                    now,
                    1.0,
                    PROGRESS_INTERVAL.max((now - investigation.began) / 20.0),
                );
                investigation.ask_for_report();
            }
        }
    }

    fn note_report(&mut self, id: SetId, report: Report) {
        if let Some((inspection, latest)) = self.inspections.get_mut(&id) {
            if let Some(progress) = &inspection.progress {
                // Whoever showed the progress may have stopped listening.
                let _ = progress.send(report.clone());
            }
            *latest = Some(report);
        } else if let Some((monitor, set)) =
            self.monitor.as_mut().zip(self.roster.sets.get_mut(&id))
        {
            monitor.note_report(set, report);
        }
    }

    /// Ends the turns whose workers are done, and the sets that are over.
    fn conclude(&mut self) {
        let (now, mut over) = (clock::now(), Vec::new());
        for (id, set) in &mut self.roster.sets {
            let has_ended = set.has_ended();
            match (&mut set.investigation, self.inspections.get(id)) {
                (Some(found), _) if found.phase != Phase::Over && has_ended => found.stop(),
                (Some(found), _) if found.phase != Phase::Over => {}
                // An inspection whose worker failed goes on with the counters.
                (Some(found), Some((inspection, _))) => {
                    let is_cut_short = inspection.finish_early.load(Ordering::Relaxed);
                    over.extend(
                        (has_ended || is_cut_short || found.is_past_deadline(now)).then_some(*id),
                    );
                }
                _ if has_ended => over.push(*id),
                _ => {
                    if let Some(monitor) = &self.monitor {
                        monitor.end_turn(set);
                    }
                }
            }
        }
        for id in over {
            let Some(mut set) = self.roster.remove_set(id, &mut self.probes) else {
                continue;
            };
            gaps::refresh(
                &mut set,
                &self.roster.processes,
                &self.probes,
                &self.gpus.monitor,
            );
            match (self.inspections.remove(&id), &mut self.monitor) {
                (Some((inspection, Some(report))), _) if set.failure.is_none() => {
                    (inspection.deliver)(report)
                }
                (Some((inspection, earlier)), _) => {
                    (inspection.deliver)(
                        set.report_without_worker(inspection.terms.min_growth, earlier.as_ref()),
                    );
                }
                (None, Some(monitor)) => monitor.close(set),
                (None, None) => {}
            }
        }
    }

    fn take_turns(&mut self) {
        let Some(monitor) = &self.monitor else { return };
        let placed = monitor.take_turns(&mut self.roster.sets);
        let starts: Vec<_> = placed
            .into_iter()
            .filter_map(|id| Some((id, monitor.terms_for(self.roster.sets.get(&id)?)?)))
            .collect();
        for (id, terms) in starts {
            self.is_sampling = true;
            if let Err(error) = self.dispatch().start(id, terms, None) {
                log::debug!("cannot start sampling: {error:#}");
                if let Some(job) = self
                    .roster
                    .sets
                    .get_mut(&id)
                    .and_then(|set| set.job.as_mut())
                {
                    job.calm_down();
                }
            }
        }
    }

    /// Gives everyone who waits a report of what was seen so far, and returns the last things to store.
    pub fn shut_down(mut self) -> Vec<Update> {
        let deadline = clock::now() + SHUTDOWN_PATIENCE;
        for (inspection, _) in self.inspections.values() {
            inspection.finish_early.store(true, Ordering::Relaxed);
        }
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

    pub fn take_updates(&mut self) -> Vec<Update> {
        self.monitor
            .as_mut()
            .map(|monitor| std::mem::take(&mut monitor.updates))
            .unwrap_or_default()
    }

    /// Each job's id, and the Unix time at which it started.
    pub fn job_starts(&self) -> Vec<(String, Seconds)> {
        let sets = self.roster.sets.values();
        sets.filter_map(|set| {
            Some((
                set.usage.job_id.clone(),
                set.job.as_ref()?.started + clock::unix_offset(),
            ))
        })
        .collect()
    }

    /// Takes up a job where an earlier daemon left it.
    pub fn restore(
        &mut self,
        job_id: &str,
        history: Option<History>,
        report: Option<(Uid, Report)>,
    ) {
        let Some(set) = self
            .roster
            .jobs
            .get(job_id)
            .and_then(|id| self.roster.sets.get_mut(id))
        else {
            return;
        };
        let Some(job) = &mut set.job else { return };
        if let Some(history) = history {
            job.resume(history, &mut set.usage);
        }
        if let Some((owner, report)) =
            report.filter(|(_, report)| report.all_findings().next().is_some())
        {
            let made = report
                .timeline
                .last()
                .map_or(0.0, |point| point.unix_seconds - clock::unix_offset());
            job.owner = owner;
            job.findings = Some((made, Arc::new(report)));
        }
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
