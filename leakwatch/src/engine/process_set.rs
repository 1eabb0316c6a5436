//! A set of processes that is measured and reported on as one: a job, or an inspected tree.

use super::gaps;
use super::investigation::Investigation;
use super::job::Job;
use super::meter::{Meter, Pace};
use super::processes::{ProcessTable, Tracked};
use crate::analysis::blame::conclusion::{self, Circumstances};
use crate::analysis::evidence::accounting::Reading;
use crate::analysis::gpu::GpuUsage;
use crate::clock;
use crate::gpu::GpuMonitor;
use crate::observation::{Ceiling, Pid, Seconds};
use crate::probes::Probes;
use crate::report::{Ending, Kind, Reason, Report};
use crate::target::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(pub u64);

/// A job that ends this soon after one of its processes was OOM-killed ended because of that.
const AFTERMATH: Seconds = 60.0;
/// A job that outlives its root for this long goes on with another.
const SUCCESSION: Seconds = 10.0;

/// What the engine lends to a process set that is reported on.
#[derive(Clone, Copy)]
pub struct Instruments<'a> {
    pub processes: &'a ProcessTable,
    pub probes: &'a Probes,
    pub gpus: &'a GpuMonitor,
    pub min_growth: u64,
}

impl<'a> Instruments<'a> {
    pub fn new(processes: &'a ProcessTable, probes: &'a Probes, gpus: &'a GpuMonitor, min_growth: u64) -> Self {
        Self { processes, probes, gpus, min_growth }
    }
}

pub struct ProcessSet {
    pub root: Pid,
    pub name: String,
    pub job_id: String,
    pub meter: Meter,
    /// `None` until NVML lists one of its processes.
    pub gpu: Option<Box<GpuUsage>>,
    /// `None` for an inspected tree.
    pub job: Option<Job>,
    pub investigation: Option<Box<Investigation>>,
    /// The root's.
    pub ending: Option<Ending>,
    /// The last process that the OOM killer chose, and when.
    pub oom_victim: Option<(Pid, Seconds)>,
    /// What the process set held when its root ended.
    held_at_ending: u64,
    /// As last seen, for when the processes are gone.
    pub ceilings: Vec<Ceiling>,
}

impl ProcessSet {
    pub fn new(root: &Tracked, job: Option<Job>) -> Self {
        Self {
            root: root.process.pid(),
            name: root.stat.name.clone(),
            job_id: root.job_id.clone(),
            meter: Meter::new(root.stat.started_unix_seconds()),
            ceilings: if job.is_none() { limits::ceilings(&root.process) } else { Vec::new() },
            job,
            gpu: None,
            investigation: None,
            ending: None,
            oom_victim: None,
            held_at_ending: 0,
        }
    }

    pub fn remove_member(&mut self, pid: Pid, ending: Option<Ending>, time: Seconds) {
        let accounting = &self.meter.accounting;
        if ending.is_some_and(|ending| ending.oom_killed) {
            self.oom_victim = Some((pid, time));
        }
        if (pid == self.root
            || (accounting.members.len() == 1 && !accounting.members.contains_key(&self.root) && self.ending.is_none()))
            && ending.is_some()
        {
            let oom_killed = self.oom_victim.is_some_and(|(_, killed)| time - killed < AFTERMATH);
            let ending =
                ending.map(|ending| Ending { oom_killed: oom_killed && ending.exit_code != Some(0), ..ending });
            (self.ending, self.held_at_ending) = (ending, accounting.latest().map_or(0, |bytes| bytes.held()));
        }
        let parent = accounting.members.get(&pid).filter(|member| member.is_fork).and_then(|member| member.parent);
        self.meter.leave(pid, time);
        let Some(investigation) = &mut self.investigation else { return };
        investigation.ledgers.processes.end(pid, time);
        let members = &self.meter.accounting.members;
        let shares_pages = |pid: &Pid| {
            members.get(pid).is_some_and(|m| m.is_fork) || members.values().any(|m| m.is_fork && m.parent == Some(*pid))
        };
        if let Some(parent) = parent.filter(|parent| !shares_pages(parent)) {
            investigation.ledgers.pages.end_copies(parent, time);
        }
    }

    /// A root that leaves most of the memory behind was only the job's launcher.
    pub fn has_ended(&self) -> bool {
        let accounting = &self.meter.accounting;
        let only_stragglers = || accounting.latest().is_some_and(|bytes| bytes.held() < self.held_at_ending / 2);
        accounting.members.is_empty()
            || (self.ending.is_some_and(|ending| ending.oom_killed || self.investigation.is_some())
                && only_stragglers())
    }

    /// For its host memory or its GPU memory.
    pub fn is_suspected(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.suspicion().is_some())
            || self.gpu.as_ref().is_some_and(|usage| usage.past.suspicion.is_some())
    }

    pub fn is_due(&self, now: Seconds) -> bool {
        self.investigation.is_some() || self.meter.is_due(now) || self.meter.accounting.members.is_empty()
    }

    pub fn awaits_quiet(&self, now: Seconds) -> bool {
        self.meter.wants_rollups(now)
            || self.investigation.as_ref().is_some_and(|investigation| investigation.wants_heap_walk(now))
    }

    /// Returns whether a reading was taken.
    pub fn attend(
        &mut self,
        processes: &mut ProcessTable,
        probes: &mut Probes,
        may_stall: bool,
        is_last: bool,
    ) -> bool {
        if self.has_ended() {
            return false;
        }
        if self.job.is_some()
            && self.ending.is_some_and(|ending| clock::unix_now() - ending.unix_seconds > SUCCESSION)
            && let Some(heir) = self.largest(processes)
        {
            (self.root, self.name, self.ending) = (heir.process.pid(), heir.stat.name.clone(), None);
        }
        let watching =
            Pace { budget: self.job.as_ref().map_or(0.0, |job| job.budget), interval: 1.0, is_thorough: false };
        let pace = self.investigation.as_ref().map_or(watching, |investigation| investigation.pace());
        let measured = (is_last || self.meter.is_due(clock::now()))
            .then(|| self.meter.measure(processes, probes, pace, may_stall && !is_last));
        let has_measured = measured.is_some();
        if let Some((job, measured)) = self.job.as_mut().zip(measured.as_ref()) {
            job.note_stall(measured.stall);
        }
        if let Some(investigation) = &mut self.investigation {
            measured.into_iter().for_each(|measured| investigation.note_measured(measured));
            investigation.attend(self.root, &self.meter.accounting, processes, probes, may_stall, is_last);
        }
        has_measured
    }

    pub fn rewind_teardown(&mut self) {
        let Some(moment) = self.ending.and_then(|_| self.meter.accounting.rewind_teardown()) else { return };
        if let Some(investigation) = &mut self.investigation {
            investigation.ledgers.rewind(moment);
            investigation.scans.ledgers.values_mut().for_each(|ledger| ledger.rewind(moment));
        }
        self.job.iter_mut().for_each(|job| job.past.readings.truncate(moment));
        self.gpu.iter_mut().for_each(|usage| usage.past.readings.truncate(moment));
    }

    pub fn largest<'a>(&self, processes: &'a ProcessTable) -> Option<&'a Tracked> {
        let members = self.meter.accounting.members.keys().filter_map(|pid| processes.get(*pid));
        members.max_by_key(|tracked| tracked.counters.anonymous)
    }

    /// Limits are read for the largest process: it is the one that will hit them.
    pub fn current_ceilings(&self, processes: &ProcessTable) -> Vec<Ceiling> {
        self.largest(processes).map_or_else(|| self.ceilings.clone(), |tracked| limits::ceilings(&tracked.process))
    }

    /// On the time of the investigation, with its findings.
    pub fn report(&self, instruments: Instruments) -> Report {
        self.report_on(self.meter.accounting.series.points(), true, instruments)
    }

    pub fn report_on(&self, readings: &[(Seconds, Reading)], with_findings: bool, instruments: Instruments) -> Report {
        let Instruments { processes, min_growth, .. } = instruments;
        let accounting = &self.meter.accounting;
        let circumstances = Circumstances {
            pid: self.root,
            name: accounting.members.get(&self.root).map_or(&self.name, |root| &root.name),
            job_id: &self.job_id,
            accounting,
            readings,
            ceilings: &self.current_ceilings(processes),
            min_growth,
            unix_offset: clock::unix_offset(),
            ended: self.ending,
        };
        let trend = circumstances.trend();
        let mut report = circumstances.report(trend.as_ref());
        let (investigation, start) =
            (self.investigation.as_ref().filter(|_| with_findings), readings.first().map_or(0.0, |first| first.0));
        let mut on_gpu = investigation.map(|found| found.ledgers.devices.series()).unwrap_or_default();
        let used = self.gpu.iter().flat_map(|usage| usage.past.readings.since(start));
        on_gpu.used = used.map(|(time, bytes)| (time, bytes as f64)).collect();
        let gpu_trend = on_gpu.trend(min_growth);
        report.gpu = on_gpu.report(gpu_trend.as_ref(), clock::unix_offset());
        if let Some((gpu, usage)) = report.gpu.as_mut().zip(self.gpu.as_ref()) {
            let rate = gpu_trend
                .as_ref()
                .filter(|trend| trend.reason == Reason::Rising && self.ending.is_none())
                .map(|trend| trend.rate);
            (gpu.limit, gpu.suspicion) = (usage.first_limit(rate, start).map(|(limit, _)| limit), usage.past.suspicion);
        }
        if let Some(investigation) = investigation {
            investigation.complete(&mut report, trend.as_ref(), (gpu_trend.as_ref(), &on_gpu), accounting);
            if report.is_growing() {
                report.gaps.extend(gaps::of_scans(self, processes));
            }
            let is_unseen = report.findings.iter().all(|finding| finding.kind != Kind::Pinned);
            report
                .gaps
                .extend(conclusion::uncounted_pinned_memory(&investigation.ledgers, min_growth).filter(|_| is_unseen));
        }
        report.gaps.extend(gaps::of_set(self, instruments.probes));
        report.gaps.extend(gaps::of_gpus(self, instruments, report.gpu.is_some()));
        report
    }
}
