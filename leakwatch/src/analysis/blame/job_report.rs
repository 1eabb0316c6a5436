//! A report on a job from what the daemon already knows: its history, and its latest findings.

use std::sync::Arc;

use super::conclusion::{self, Circumstances};
use super::death;
use super::peak;
use crate::analysis::evidence::accounting::Reading;
use crate::analysis::evidence::gpu::GpuSeries;
use crate::analysis::evidence::usage::Usage;
use crate::analysis::policy::job::{Job, Moment};
use crate::analysis::trend::Trend;
use crate::observation::Seconds;
use crate::report::Recorded;
use crate::report::{Comparison, Gap, GapCode, GpuMemory, GpuPoint, Report, Verdict};
use crate::units;

/// Findings no older than this are given as they are.
pub const FRESH: Seconds = 15.0;

/// An investigation that has only just begun knows less than the one before it did.
fn supersedes(report: &Report, earlier: &Report) -> bool {
    let windows = report.overhead.map_or(0, |overhead| overhead.windows);
    report.observed_seconds >= earlier.observed_seconds.min(300.0)
        || (windows >= 3 && report.observed_seconds >= 60.0)
}

/// Takes an investigation's findings for the job's, and returns whether it did. Earlier ones are
/// never dropped for none.
pub fn adopt(job: &mut Job, usage: &Usage, mut report: Report, at: Moment) -> bool {
    let is_better = report.is_growing()
        && (report.all_findings().next().is_some() || report.answer.is_some())
        && job
            .findings_not_outdated(at.now)
            .is_none_or(|earlier| supersedes(&report, earlier));
    if is_better {
        let of_job = JobReport {
            job,
            usage,
            min_growth: 0,
            at,
        };
        of_job.add_history(&mut report);
        of_job.add_peak(&mut report);
        job.findings = Some((
            usage
                .accounting
                .series
                .points()
                .last()
                .map_or(0.0, |(time, _)| *time),
            Arc::new(report),
        ));
    }
    is_better
}

/// From the kernel's and NVML's counters alone.
pub fn of_counters(circumstances: &Circumstances, trend: Option<&Trend>) -> Report {
    let mut report = circumstances.report(trend);
    circumstances.add_gpu(&mut report, &mut GpuSeries::default());
    report.death = death::of(&report, circumstances.usage, None);
    report
}

pub struct JobReport<'a> {
    pub job: &'a Job,
    pub usage: &'a Usage,
    pub min_growth: u64,
    pub at: Moment,
}

impl JobReport<'_> {
    fn on(&self, readings: &[(Seconds, Reading)], verdict: Option<Trend>) -> Report {
        let circumstances = Circumstances {
            usage: self.usage,
            readings,
            min_growth: self.min_growth,
            unix_offset: self.at.unix_offset,
        };
        // Its own trend can also say what it is that rises in a steady job.
        let own = circumstances.trend();
        let agrees = |given: &Trend| {
            own.as_ref()
                .is_some_and(|own| own.reason.verdict() == given.reason.verdict())
        };
        let trend = verdict
            .filter(|given| given.reason.verdict() == Verdict::Growing || !agrees(given))
            .or(own);
        of_counters(&circumstances, trend.as_ref())
    }

    fn add_history(&self, report: &mut Report) {
        let (job, offset) = (self.job, self.at.unix_offset);
        if !job.history.readings.points().is_empty() {
            report.timeline = conclusion::timeline(job.history.readings.points(), offset);
        }
        report.suspicion = job.history.suspicion;
        report.holdings.clone_from(&job.holdings);
        if let Some((gpu, usage)) = report.gpu.as_mut().zip(self.usage.gpu.as_ref()) {
            let begins = gpu
                .timeline
                .first()
                .map_or(f64::INFINITY, |point| point.unix_seconds - offset);
            let earlier = usage
                .past
                .readings
                .points()
                .iter()
                .take_while(|(time, _)| *time < begins - 1.0);
            let point = |&(time, used): &(Seconds, u64)| GpuPoint {
                unix_seconds: time + offset,
                bytes: GpuMemory {
                    used: Some(used),
                    ..Default::default()
                },
            };
            gpu.timeline.splice(..0, earlier.map(point));
            gpu.suspicion = usage.past.suspicion;
        }
        report.limit = job.limit.or(report.limit);
        if self.usage.ending.is_some() {
            if let Some(limit) = &mut report.limit {
                limit.seconds_left = None;
            }
            if let Some(limit) = report.gpu.as_mut().and_then(|gpu| gpu.limit.as_mut()) {
                limit.seconds_left = None;
            }
        }
    }

    /// The job's own peak is older and newer than an investigation's, but has no names.
    fn add_peak(&self, report: &mut Report) {
        let (job, usage, offset) = (self.job, self.usage, self.at.unix_offset);
        report.peak = peak::of(usage, offset);
        if let Some(gpu) = &mut report.gpu {
            gpu.out_of_memory = peak::out_of_memory(usage, offset);
        }
        let investigated = job.findings.as_ref().map(|(_, earlier)| Recorded {
            peak: earlier.peak.clone(),
            out_of_memory: None,
        });
        for recorded in job.recorded.iter().chain(&investigated) {
            peak::adopt(report, recorded);
        }
        report.death = death::of(report, usage, job.culprit.as_ref());
        peak::mark(report, usage);
    }

    /// The gaps of the investigation go with its findings.
    fn add_findings(&self, report: &mut Report) {
        let Some((made, earlier)) = &self.job.findings else {
            return;
        };
        report.take_findings_from(earlier);
        for gap in &earlier.gaps {
            if report.gaps.iter().all(|known| known.code != gap.code) {
                report.gaps.push(gap.clone());
            }
        }
        let age = self
            .job
            .history
            .readings
            .points()
            .last()
            .map_or(0.0, |(last, _)| last - made);
        if age > FRESH {
            let message = format!(
                "The findings are from an observation that ended {} earlier.",
                units::duration(age)
            );
            report
                .gaps
                .push(Gap::new(GapCode::EarlierFindings, message));
        }
    }

    pub fn latest(&self) -> Report {
        let (job, ending) = (self.job, self.usage.ending);
        let last = job
            .history
            .readings
            .points()
            .last()
            .map_or(0.0, |(time, _)| *time);
        let standing = job.trend(self.min_growth).filter(|_| ending.is_none());
        let agrees = |report: &Report| {
            standing
                .as_ref()
                .is_none_or(|(trend, _)| trend.reason.verdict() == report.verdict)
        };
        let mut report = match &job.findings {
            Some((made, report)) if last - made <= FRESH && agrees(report) => Report {
                ended: ending,
                ..Report::clone(report)
            },
            _ => {
                let mut report = match standing {
                    Some((trend, readings)) => self.on(&readings, Some(trend)),
                    None => self.on(
                        &job.history
                            .readings
                            .since(last - job.grown_for().unwrap_or(last)),
                        None,
                    ),
                };
                if report.is_growing() || ending.is_some() {
                    self.add_findings(&mut report);
                }
                report
            }
        };
        self.add_history(&mut report);
        self.add_peak(&mut report);
        report
    }

    pub fn since(&self, since: Seconds) -> Report {
        let readings = self.job.history.readings.since(since);
        let mut report = self.on(&readings, None);
        report.suspicion = self.job.history.suspicion;
        let ends = report.timeline.first().zip(report.timeline.last());
        report.comparison = ends.map(|(from, to)| Comparison {
            from: from.clone(),
            to: to.clone(),
        });
        for recorded in &self.job.recorded {
            peak::adopt(&mut report, recorded);
        }
        let ago = |time: Seconds| units::duration(self.at.now - time);
        if let Some((first, _)) = readings.first().filter(|(first, _)| *first > since + 1.0) {
            let message = format!("The job's history begins only {} ago.", ago(*first));
            report
                .gaps
                .push(Gap::new(GapCode::HistoryTooShort, message));
        }
        let findings = self
            .job
            .findings
            .as_ref()
            .filter(|(made, _)| *made > since && report.is_growing());
        if let Some((made, earlier)) = findings {
            self.add_findings(&mut report);
            let began = made - earlier.observed_seconds;
            if began > since + 1.0 {
                let message = format!("The findings rest on the last {} alone.", ago(began));
                report.gaps.push(Gap::new(GapCode::SampledInPart, message));
            }
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::watch::Thresholds;
    use crate::observation::{Ceiling, Counters, Joiner, LimitKind, MIB, Measurement};

    #[test]
    fn a_job_has_one_verdict_and_no_time_to_live_once_its_growth_has_stopped() {
        let thresholds = Thresholds {
            min_growth: 8 * MIB,
            suspect_after: 1800.0,
        };
        let (mut usage, mut job) = (Usage::new(1, "server", "job"), Job::new(0, 0.0, 0.0));
        usage.ceilings = vec![Ceiling {
            kind: LimitKind::Host,
            bytes: 1 << 36,
            headroom: 1 << 35,
        }];
        usage.apply(
            0.0,
            &Measurement::Join(Joiner {
                pid: 1,
                ..Joiner::default()
            }),
        );
        let mut verdicts = Vec::new();
        for second in 0..400 {
            let at = Moment {
                now: second as f64,
                unix_offset: 0.0,
            };
            let counters = Counters {
                anonymous: (500 + 3 * second.min(100)) * MIB,
                ..Counters::default()
            };
            usage.apply(at.now, &Measurement::Counters { pid: 1, counters });
            usage.apply(at.now, &Measurement::Total);
            job.follow(&mut usage, &thresholds);
            job.judge(&usage, &thresholds, at);
            let report = JobReport {
                job: &job,
                usage: &usage,
                min_growth: 8 * MIB,
                at,
            }
            .latest();
            if second == 95 {
                assert!(adopt(&mut job, &usage, report.clone(), at) == report.answer.is_some());
                job.findings = Some((at.now, Arc::new(report.clone())));
            }
            if let Some((trend, _)) = job.trend(8 * MIB) {
                assert_eq!(report.verdict, trend.reason.verdict(), "{second}");
                assert_eq!(
                    report.verdict == Verdict::Growing,
                    job.growth.is_some(),
                    "{second}"
                );
                assert_eq!(
                    report.limit.unwrap().seconds_left.is_some(),
                    job.growth.is_some(),
                    "{second}"
                );
                verdicts.push(report.verdict);
            }
        }
        assert_eq!(
            (verdicts[0], verdicts[verdicts.len() - 1]),
            (Verdict::Growing, Verdict::Steady)
        );
    }
}
