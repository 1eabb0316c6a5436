//! A set of processes that is measured and reported on as one: a job, or an inspected tree.

use super::flight::FlightRecorder;
use super::meter::{Meter, Pace};
use super::processes::{ProcessTable, Tracked};
use super::supervisor::{Phase, Supervisor};
use crate::analysis::blame::conclusion::Circumstances;
use crate::analysis::blame::job_report;
use crate::analysis::evidence::usage::Usage;
use crate::analysis::investigation::planner;
use crate::analysis::policy::governor::Pacer;
use crate::analysis::policy::job::Job;
use crate::clock;
use crate::observation::{Ending, Fact, Gap, Measurement, Pid, Seconds, Setup};
use crate::observation::{Uid, may_see};
use crate::probes::Probes;
use crate::probes::events;
use crate::report::Report;
use crate::target::limits;

/// A job that outlives its root for this long goes on with another.
const SUCCESSION: Seconds = 10.0;
/// From here on a job is worth more than its counters, even while it is level.
const LARGE_BYTES: u64 = 64 << 20;

pub struct ProcessSet {
    pub usage: Usage,
    pub meter: Meter,
    /// `None` for an inspected tree.
    pub job: Option<Job>,
    /// Of watching it while it is not investigated.
    budget: f64,
    pub investigation: Option<Supervisor>,
    /// Only a job has one: an inspection's worker keeps its own peak.
    pub recorder: Option<FlightRecorder>,
    /// When it may next ask for one, and when its peak was last judged.
    pub next_recorder: Seconds,
    pub peak_judged: Seconds,
    /// Of its largest process, when its limits were read.
    pub cgroup: Option<std::path::PathBuf>,
    /// Why the last investigation gave no report.
    pub failure: Option<Gap>,
    /// Probes saw it use a GPU, whatever NVML says.
    pub uses_gpu: bool,
    pub limit_checks: Pacer,
    pub reports: Pacer,
    pub history_saved: Seconds,
}

impl ProcessSet {
    pub fn new(root: &Tracked, job: Option<Job>, budget: f64) -> Self {
        Self {
            usage: Usage::new(root.process.pid(), &root.stat.name, &root.job_id),
            meter: Meter::new(root.stat.started_unix_seconds()),
            job,
            budget,
            investigation: None,
            recorder: None,
            next_recorder: 0.0,
            peak_judged: 0.0,
            cgroup: None,
            failure: None,
            uses_gpu: false,
            limit_checks: Pacer::default(),
            reports: Pacer::default(),
            history_saved: clock::now(),
        }
    }

    /// The engine and the worker each keep the set's usage, from the same measurements.
    pub fn note(&mut self, time: Seconds, measurement: Measurement) {
        self.usage.apply(time, &measurement);
        if let (Measurement::Blocked(seconds), Some(job)) = (&measurement, &mut self.job) {
            job.note_stall(*seconds);
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.note(time, measurement.clone());
        }
        self.record(time, Fact::Measured(measurement));
    }

    /// `record` has the stack, which goes only to those who may see a process of `owner`.
    pub fn note_flight(
        &mut self,
        time: Seconds,
        measurement: &Measurement,
        record: &[u8],
        owner: Uid,
    ) {
        self.usage.apply(time, measurement);
        self.meter.read_by(time + 1.0);
        let for_eyes_of = |viewer| {
            if may_see(viewer, owner) {
                record
            } else {
                events::bare(record)
            }
        };
        if let Some(recorder) = &mut self.recorder {
            recorder.route(for_eyes_of(recorder.viewer));
        }
        if let Some(investigation) = &mut self.investigation {
            investigation.route(for_eyes_of(investigation.terms.viewer));
        }
    }

    pub fn begin_recording(&mut self, mut recorder: FlightRecorder, processes: &ProcessTable) {
        // It must know how long the job has been level, or it would take a pause in the climb for its start.
        let time = self.usage.peaks.began.unwrap_or(clock::now());
        for measurement in self
            .known(processes, &[])
            .into_iter()
            .chain([Measurement::Total])
        {
            recorder.note(time, measurement);
        }
        self.recorder = Some(recorder);
        if self.usage.ceilings.is_empty() {
            self.read_limits(processes);
        }
    }

    /// On the host, or into an out-of-memory error on a GPU.
    pub fn has_spiked(&self) -> bool {
        self.usage.gpu_full.is_some()
            || crate::analysis::blame::peak::of(&self.usage, 0.0).is_some_and(|peak| peak.is_spike)
    }

    /// Returns whether newer names are to come.
    pub fn ask_recorder(&mut self) -> bool {
        let state = (
            self.usage.peaks.top().map_or(0, |top| top.bytes),
            self.usage.gpu_full.map_or(0, |(.., count)| count),
        );
        self.recorder
            .as_mut()
            .is_some_and(|recorder| recorder.ask(state))
    }

    pub fn record(&mut self, time: Seconds, fact: Fact) {
        if let Some(investigation) = &mut self.investigation {
            investigation.record(time, fact);
        }
    }

    /// Also after an exec.
    pub fn join(&mut self, pid: Pid, time: Seconds, processes: &mut ProcessTable, probes: &Probes) {
        let parent = processes
            .get(pid)
            .and_then(|tracked| tracked.parent)
            .unwrap_or(0);
        // A fork's own memory is what it has beyond its parent's of the same moment.
        if self.usage.accounting.members.contains_key(&parent)
            && let Some(counters) = processes
                .get_mut(parent)
                .and_then(|tracked| tracked.read(probes))
        {
            self.note(
                clock::now(),
                Measurement::Counters {
                    pid: parent,
                    counters,
                },
            );
        }
        let Some(tracked) = processes.get_mut(pid) else {
            return;
        };
        let counters = tracked.read(probes).unwrap_or_default();
        if let Some(investigation) = self
            .investigation
            .as_mut()
            .filter(|found| found.phase == Phase::Preparing)
        {
            investigation.execs_while_preparing.push(pid);
        }
        self.note(
            time,
            Measurement::Join(crate::observation::Joiner {
                counters,
                ..tracked.as_joiner()
            }),
        );
        if self.usage.held().is_some() {
            self.meter.note_change();
        }
    }

    pub fn leave(&mut self, pid: Pid, ending: Option<Ending>, time: Seconds) {
        self.note(time, Measurement::Leave { pid, ending });
        self.meter.note_change();
    }

    pub fn is_large(&self) -> bool {
        self.usage.held() >= Some(LARGE_BYTES)
    }

    pub fn has_ended(&self) -> bool {
        self.usage.has_ended(self.investigation.is_some())
    }

    fn pace(&self, probes: &Probes) -> Pace {
        match &self.investigation {
            Some(found) => Pace {
                budget: found.terms.budget,
                interval: planner::reading_interval(clock::now() - found.began),
                is_thorough: true,
                counts_copies: probes.programs().is_some(),
            },
            None => Pace {
                budget: self.budget,
                interval: 1.0,
                is_thorough: false,
                counts_copies: true,
            },
        }
    }

    /// Returns whether a reading was taken.
    pub fn measure(
        &mut self,
        processes: &mut ProcessTable,
        probes: &Probes,
        may_roll_up: bool,
    ) -> bool {
        if self.job.is_some()
            && self
                .usage
                .ending
                .is_some_and(|ending| clock::unix_now() - ending.unix_seconds > SUCCESSION)
            && let Some(heir) = processes.largest(self.usage.pids())
        {
            self.note(
                clock::now(),
                Measurement::Root {
                    pid: heir.process.pid(),
                    name: heir.stat.name.clone(),
                },
            );
        }
        let pace = self.pace(probes);
        for measurement in self.meter.collect(processes, pace) {
            self.note(clock::now(), measurement);
        }
        if !self.meter.is_due(clock::now()) {
            return false;
        }
        let measurements = self
            .meter
            .measure(&self.usage, processes, probes, pace, may_roll_up);
        let (now, has_total) = (
            clock::now(),
            measurements
                .iter()
                .any(|found| matches!(found, Measurement::Total)),
        );
        for measurement in measurements {
            self.note(now, measurement);
        }
        has_total
    }

    /// Limits are read for the largest process: it is the one that will hit them.
    pub fn read_limits(&mut self, processes: &ProcessTable) {
        let largest = processes.largest(self.usage.pids());
        let ceilings = largest.map(|tracked| (limits::ceilings(&tracked.process), tracked));
        // A process that has just ended has lost its own limits, but not the host's.
        if let Some((ceilings, tracked)) =
            ceilings.filter(|(_, tracked)| tracked.process.counters().is_ok())
        {
            self.cgroup = tracked.process.memory_cgroup();
            self.note(clock::now(), Measurement::Limits(ceilings));
        }
    }

    /// Begins the observation, and tells the worker what is known of the set already.
    pub fn begin_observing(&mut self, processes: &mut ProcessTable, probes: &Probes) {
        self.meter.hasten();
        self.meter.abandon_round();
        self.usage.accounting.restart(true);
        let (usage, time) = (&self.usage, clock::now());
        let Some(investigation) = &mut self.investigation else {
            return;
        };
        let (terms, age) = (
            &investigation.terms,
            processes.get(usage.root).map_or(Seconds::MAX, Tracked::age),
        );
        investigation.begin(Setup {
            time,
            unix_offset: clock::unix_offset(),
            root: usage.root,
            name: usage.name.clone(),
            job_id: usage.job_id.clone(),
            age: (!terms.is_from_start).then_some(age),
            seconds: terms.seconds,
            is_awaited: terms.is_awaited,
            budget: terms.budget,
            min_growth: terms.min_growth,
            page_seed: probes.page_seed(),
        });
        let rejoining = investigation.execs_while_preparing.clone();
        for measurement in self.known(processes, &rejoining) {
            self.record(time, Fact::Measured(measurement));
        }
    }

    /// The measurements from which a new worker can carry on.
    fn known(&self, processes: &ProcessTable, rejoining: &[Pid]) -> Vec<Measurement> {
        let (usage, mut known) = (&self.usage, Vec::new());
        for joiner in processes.joiners(usage.pids()) {
            let (pid, member) = (joiner.pid, &usage.accounting.members[&joiner.pid]);
            let joiner = crate::observation::Joiner {
                counters: member.last,
                ..joiner
            };
            // The second tells the worker to forget what it had opened.
            let times = 1 + usize::from(rejoining.contains(&pid));
            known.extend(std::iter::repeat_n(Measurement::Join(joiner), times));
            known.push(Measurement::Role {
                pid,
                role: member.role,
            });
        }
        if usage.accounting.level_is_known && usage.held().is_some() {
            for (pid, rollup) in usage.accounting.as_rollups() {
                known.push(Measurement::Rollup {
                    pid,
                    counters: usage.accounting.members[&pid].last,
                    rollup,
                });
            }
            known.push(Measurement::RoundComplete);
        }
        known.extend(self.meter.segments.clone().map(Measurement::Segments));
        known.push(Measurement::Limits(usage.ceilings.clone()));
        known.extend(usage.ending.map(|ending| Measurement::Leave {
            pid: usage.root,
            ending: Some(ending),
        }));
        known
    }

    /// For an inspection whose worker failed: what the counters say, with any findings that it had given.
    pub fn report_without_worker(&mut self, min_growth: u64, earlier: Option<&Report>) -> Report {
        self.usage.rewind_teardown();
        let (usage, unix_offset) = (&self.usage, clock::unix_offset());
        let circumstances = Circumstances {
            usage,
            readings: usage.accounting.series.points(),
            min_growth,
            unix_offset,
        };
        let mut report = job_report::of_counters(&circumstances, circumstances.trend().as_ref());
        if let Some(earlier) = earlier.filter(|_| report.is_growing()) {
            report.take_findings_from(earlier);
        }
        report
    }
}
