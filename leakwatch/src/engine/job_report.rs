//! A report on a job from what the daemon already knows: its history, and its latest findings.

use std::sync::Arc;

use super::job::Job;
use super::process_set::{Instruments, ProcessSet, SetId};
use super::{Engine, EngineError};
use crate::analysis::blame::conclusion;
use crate::observation::{Pid, Seconds, Uid, may_see};
use crate::report::{Comparison, Gap, GpuMemory, GpuPoint, Report, Verdict};
use crate::{clock, units};

/// Findings no older than this are given as they are.
const FRESH: Seconds = 15.0;
/// The least history that is judged, where the trend test sees no growth.
const RECENT: Seconds = 120.0;

/// An investigation that has only just begun knows less than the one before it did.
fn supersedes(report: &Report, earlier: &Report) -> bool {
    const ENOUGH: (Seconds, u32) = (300.0, 3);
    let windows = |report: &Report| report.overhead.map_or(0, |overhead| overhead.windows);
    report.observed_seconds >= earlier.observed_seconds.min(ENOUGH.0)
        || (windows(report) >= ENOUGH.1 && report.observed_seconds >= RECENT / 2.0)
}

impl ProcessSet {
    /// Returns whether the investigation had any. Earlier ones are never dropped for none.
    pub(super) fn refresh_findings(&mut self, instruments: Instruments) -> bool {
        if self.investigation.is_none() || self.job.is_none() {
            return false;
        }
        let mut report = self.report(instruments);
        let earlier = self.job.as_ref().and_then(Job::findings_not_outdated);
        let has_findings = report.is_growing()
            && report.all_findings().next().is_some()
            && earlier.is_none_or(|earlier| supersedes(&report, earlier));
        if has_findings {
            self.add_history(&mut report);
            let made = self.meter.accounting.series.points().last().map_or(0.0, |(time, _)| *time);
            self.job.iter_mut().for_each(|job| job.findings = Some((made, Arc::new(report.clone()))));
        }
        has_findings
    }

    fn add_history(&self, report: &mut Report) {
        let Some(job) = &self.job else { return };
        if !job.past.readings.points().is_empty() {
            report.timeline = conclusion::timeline(job.past.readings.points(), clock::unix_offset());
        }
        report.suspicion = job.suspicion();
        if let Some((gpu, usage)) = report.gpu.as_mut().zip(self.gpu.as_ref()) {
            let begins = gpu.timeline.first().map_or(f64::INFINITY, |point| point.unix_seconds - clock::unix_offset());
            let earlier = usage.past.readings.points().iter().take_while(|(time, _)| *time < begins - 1.0);
            let point = |&(time, used): &(Seconds, u64)| GpuPoint {
                unix_seconds: time + clock::unix_offset(),
                bytes: GpuMemory { used: Some(used), ..Default::default() },
            };
            gpu.timeline.splice(..0, earlier.map(point));
            gpu.suspicion = usage.past.suspicion;
            gpu.limit.iter_mut().filter(|_| self.ending.is_some()).for_each(|limit| limit.seconds_left = None);
        }
        report.limit = job.limit.or(report.limit);
    }

    pub(super) fn job_report(&self, instruments: Instruments) -> Report {
        let Some(job) = &self.job else { return self.report(instruments) };
        let (first, last) = job
            .past
            .readings
            .points()
            .first()
            .zip(job.past.readings.points().last())
            .map_or((0.0, 0.0), |(first, last)| (first.0, last.0));
        let mut report = match &job.findings {
            Some((made, report)) if last - made <= FRESH => Report { ended: self.ending, ..Report::clone(report) },
            earlier => {
                let on =
                    |seconds: Seconds| self.report_on(&job.past.readings.since(last - seconds), false, instruments);
                let mut seconds = job.grown_for().unwrap_or(last - first);
                let mut report = on(seconds);
                // Growth that has stopped is not the present.
                while job.grown_for().is_none()
                    && report.verdict == Verdict::Growing
                    && seconds > RECENT
                    && self.ending.is_none()
                {
                    seconds /= 2.0;
                    report = on(seconds);
                }
                if let Some((made, earlier)) = earlier.as_ref().filter(|_| report.is_growing() || self.ending.is_some())
                {
                    report.take_findings_from(earlier);
                    let message = format!(
                        "The findings are from an observation that ended {} earlier.",
                        units::duration(last - made)
                    );
                    report.gaps.push(Gap::new("earlier-findings", message));
                }
                report
            }
        };
        self.add_history(&mut report);
        report.limit.iter_mut().filter(|_| self.ending.is_some()).for_each(|limit| limit.seconds_left = None);
        report
    }

    fn report_since(&self, since: Seconds, instruments: Instruments) -> Report {
        let readings = self.job.as_ref().map(|job| job.past.readings.since(since)).unwrap_or_default();
        let mut report = self.report_on(&readings, true, instruments);
        report.suspicion = self.job.as_ref().and_then(|job| job.suspicion());
        report.comparison = report
            .timeline
            .first()
            .zip(report.timeline.last())
            .map(|(from, to)| Comparison { from: from.clone(), to: to.clone() });
        let ago = |time: Seconds| units::duration(clock::now() - time);
        if let Some((first, _)) = readings.first().filter(|(first, _)| *first > since + 1.0) {
            report
                .gaps
                .push(Gap::new("history-too-short", format!("The job's history begins only {} ago.", ago(*first))));
        }
        if let Some(started) =
            self.investigation.as_ref().map(|found| found.ledgers.started).filter(|started| *started > since + 1.0)
        {
            report
                .gaps
                .push(Gap::new("sampled-in-part", format!("The findings rest on the last {} alone.", ago(started))));
        }
        report
    }
}

impl Engine {
    /// What is known of the job of `pid`, without observing any longer.
    pub fn report_now(
        &mut self,
        pid: Pid,
        viewer: Uid,
        since_unix: Option<Seconds>,
        min_growth: u64,
    ) -> Result<Report, EngineError> {
        self.require(pid, viewer)?;
        let job_of = |id: SetId| Some((id, self.sets.get(&id)?.job.as_ref()?));
        // A shell is a job of its own, but whoever names it means what it has started.
        let tree = if self.processes.get(pid).is_some_and(|tracked| tracked.starts_jobs) {
            self.processes.tree(pid)
        } else {
            vec![pid]
        };
        let jobs = tree.into_iter().filter_map(|pid| job_of(self.processes.get(pid)?.job?));
        let size = |job: &Job| job.past.readings.points().last().map(|(_, reading)| reading.bytes.held());
        let foremost = jobs
            .max_by_key(|(_, job)| (may_see(viewer, job.owner), job.fastest_rate().map(|rate| rate as u64), size(job)));
        let (id, job) = foremost.ok_or(EngineError::OutOfScope(pid))?;
        if !may_see(viewer, job.owner) {
            return Err(EngineError::JobNotYours(pid));
        }
        if since_unix.is_none() && job.findings.as_ref().is_none_or(|(made, _)| clock::now() - made > FRESH) {
            self.save_report(id);
        }
        let set = self.sets.get(&id).ok_or(EngineError::OutOfScope(pid))?;
        let instruments = Instruments::new(&self.processes, &self.probes, &self.gpus, min_growth);
        let report = match since_unix {
            Some(since) => set.report_since(since - clock::unix_offset(), instruments),
            None => set.job_report(instruments),
        };
        Ok(if set.meter.accounting.members.contains_key(&pid) { Report { pid, ..report } } else { report })
    }
}
