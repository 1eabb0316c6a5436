//! A set of processes that is measured and reported on as one: a job, or an inspected tree.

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
use crate::probes::Probes;
use crate::report::Report;
use crate::target::limits;

/// A job that outlives its root for this long goes on with another.
const SUCCESSION: Seconds = 10.0;

pub struct ProcessSet {
    pub usage: Usage,
    pub meter: Meter,
    /// `None` for an inspected tree.
    pub job: Option<Job>,
    /// Of watching it while it is not investigated.
    budget: f64,
    pub investigation: Option<Supervisor>,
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
        self.record(time, Fact::Measured(measurement));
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

    pub fn has_ended(&self) -> bool {
        self.usage.has_ended(self.investigation.is_some())
    }

    fn pace(&self) -> Pace {
        match &self.investigation {
            Some(found) => Pace {
                budget: found.terms.budget,
                interval: planner::reading_interval(clock::now() - found.began),
                is_thorough: true,
            },
            None => Pace {
                budget: self.budget,
                interval: 1.0,
                is_thorough: false,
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
        let pace = self.pace();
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
        if let Some((ceilings, _)) =
            ceilings.filter(|(_, tracked)| tracked.process.counters().is_ok())
        {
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
            page_seed: probes.page_seed,
        });
        let mut known = Vec::new();
        for joiner in processes.joiners(usage.pids()) {
            let (pid, member) = (joiner.pid, &usage.accounting.members[&joiner.pid]);
            let joiner = crate::observation::Joiner {
                counters: member.last,
                ..joiner
            };
            // The second tells the worker to forget what it had opened.
            let times = 1 + usize::from(investigation.execs_while_preparing.contains(&pid));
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
        for measurement in known {
            investigation.record(time, Fact::Measured(measurement));
        }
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
