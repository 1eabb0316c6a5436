//! The engine's jobs at one moment, for those who must not wait for it.

use std::collections::BTreeMap;

use super::process_set::ProcessSet;
use super::processes::Tracked;
use super::{Engine, OomKill};
use crate::analysis::series;
use crate::clock;
use crate::observation::{Counters, Pid, Seconds, Uid, may_see};
use crate::probes::{Family, Status};
use crate::report::Kind;
use crate::summary::{GpuSummary, JobSummary};

/// A process must have lasted this long to get series of its own.
const MIN_PROCESS_AGE: Seconds = 3.0;
/// The trend test needs this long to see anything, so until then growth is unknown.
const MIN_WATCHED: Seconds = 20.0;
const MAX_JOBS: usize = 2000;
const MAX_PROCESSES: usize = 4000;
const MAX_PROCESSES_PER_JOB: usize = 32;
const MAX_SITES_PER_JOB: usize = 8;
const SPARKLINE_POINTS: usize = 40;

#[derive(Default)]
pub struct Snapshot {
    pub taken: Seconds,
    pub jobs: Vec<JobView>,
    pub jobs_left_out: usize,
    /// Jobs that grow, and wait for their turn to be sampled.
    pub jobs_waiting: usize,
    pub probes: Vec<(Family, Status)>,
    pub gpu_bytes_of_others: BTreeMap<String, u64>,
    pub events_lost: u64,
    pub oom_kill_count: u64,
    pub oom_kills: Vec<OomKill>,
}

pub struct JobView {
    pub summary: JobSummary,
    pub overhead_ratio: f64,
    pub sites: BTreeMap<(Kind, String), u64>,
    /// The largest ones.
    pub processes: Vec<ProcessView>,
    pub processes_left_out: usize,
}

pub struct ProcessView {
    pub pid: Pid,
    pub name: String,
    pub counters: Counters,
    pub calls: [u64; 4],
    pub gpus: Vec<(String, Option<u64>)>,
}

impl Engine {
    /// Those that grow first, then the largest.
    fn ranked_jobs(&self) -> Vec<&ProcessSet> {
        let mut jobs: Vec<_> = self.sets.values().filter(|set| set.job.is_some()).collect();
        jobs.sort_by_cached_key(|set| {
            let rate = set.job.as_ref().and_then(|job| job.fastest_rate());
            std::cmp::Reverse((rate.map(|rate| rate as u64), set.meter.accounting.latest().map(|bytes| bytes.held())))
        });
        jobs
    }

    pub fn snapshot(&self) -> Snapshot {
        let (ranked, counters, mut room) = (self.ranked_jobs(), self.probes.counters(), MAX_PROCESSES);
        let is_waiting = |set: &&&ProcessSet| {
            set.investigation.is_none() && set.job.as_ref().is_some_and(|job| job.grown_for().is_some())
        };
        let boot = clock::unix_boot_time();
        Snapshot {
            taken: clock::now(),
            jobs: ranked
                .iter()
                .take(MAX_JOBS)
                .filter_map(|job| self.view(job, clock::unix_now() - boot, &mut room))
                .collect(),
            jobs_left_out: ranked.len().saturating_sub(MAX_JOBS),
            jobs_waiting: ranked.iter().filter(is_waiting).count(),
            probes: self.probes.statuses.clone().into_iter().collect(),
            gpu_bytes_of_others: self.gpu_bytes_of_others.clone(),
            events_lost: counters.lifecycle_lost
                + counters.samples_lost
                + counters.stacks_lost
                + counters.processes_lost,
            oom_kill_count: self.monitor.as_ref().map_or(0, |monitor| monitor.oom_kill_count),
            oom_kills: self.monitor.as_ref().map(|monitor| monitor.recent_oom_kills()).unwrap_or_default(),
        }
    }

    /// Fastest growing first.
    pub fn summaries(&self, viewer: Uid) -> Vec<JobSummary> {
        let with_history = |set: &ProcessSet| {
            let job = set.job.as_ref().filter(|job| may_see(viewer, job.owner))?;
            let history =
                series::resample(&job.past.readings.project(|reading| reading.bytes.held() as f64), SPARKLINE_POINTS);
            Some(JobSummary { history_bytes: history.into_iter().map(|bytes| bytes as u64).collect(), ..summary(set)? })
        };
        self.ranked_jobs().into_iter().filter_map(with_history).take(MAX_JOBS).collect()
    }

    fn view(&self, set: &ProcessSet, uptime: Seconds, room: &mut usize) -> Option<JobView> {
        let job = set.job.as_ref()?;
        let mut lasting: Vec<_> =
            set.meter.accounting.members.keys().filter_map(|pid| self.processes.get(*pid)).collect();
        lasting.retain(|tracked| uptime - tracked.stat.started_since_boot() >= MIN_PROCESS_AGE);
        lasting.sort_by_key(|tracked| {
            std::cmp::Reverse((!tracked.gpus.is_empty(), tracked.counters.anonymous + tracked.counters.shared))
        });
        lasting.first()?;
        let process = |tracked: &&Tracked| ProcessView {
            pid: tracked.process.pid(),
            name: tracked.stat.name.clone(),
            counters: tracked.counters,
            calls: tracked.calls,
            gpus: tracked.gpus.clone(),
        };
        let shown = lasting.len().min(MAX_PROCESSES_PER_JOB).min(*room);
        *room -= shown;
        let mut sites = BTreeMap::new();
        if let Some(report) = job.current_findings() {
            let gpu = report.gpu.iter().flat_map(|gpu| gpu.findings.iter().take(MAX_SITES_PER_JOB));
            for finding in report.findings.iter().take(MAX_SITES_PER_JOB).chain(gpu) {
                let site = finding.site.as_ref().map_or("unknown".into(), ToString::to_string);
                *sites.entry((finding.kind, site)).or_default() += finding.bytes_per_second;
            }
        }
        let sampling =
            set.investigation.as_ref().map(|investigation| investigation.governor.overhead().estimated_ratio);
        Some(JobView {
            summary: summary(set)?,
            overhead_ratio: sampling.unwrap_or_else(|| job.overhead(clock::now())),
            sites,
            processes: lasting[..shown].iter().map(process).collect(),
            processes_left_out: lasting.len() - shown,
        })
    }
}

fn summary(set: &ProcessSet) -> Option<JobSummary> {
    let (job, accounting) = (set.job.as_ref()?, &set.meter.accounting);
    let no_growth =
        job.past.readings.points().first().filter(|(first, _)| clock::now() - first >= MIN_WATCHED).map(|_| 0);
    let (pid, member) = accounting.members.get_key_value(&set.root).or(accounting.members.first_key_value())?;
    Some(JobSummary {
        job_id: set.job_id.clone(),
        pid: *pid,
        name: member.name.clone(),
        processes: accounting.members.len(),
        memory_bytes: accounting.latest().map(|bytes| bytes.held()),
        growth_bytes_per_second: job.growth.map(|growth| growth.rate as i64).or(no_growth),
        leak_suspected: job.suspicion().is_some(),
        seconds_to_limit: job.limit.and_then(|limit| limit.seconds_left),
        top_site: job.current_findings().and_then(|report| report.top_site()),
        gpu: set.gpu.as_ref().and_then(|usage| {
            Some(GpuSummary {
                memory_bytes: usage.latest?,
                growth_bytes_per_second: job.gpu_growth.map(|growth| growth.rate as i64).or(no_growth),
                leak_suspected: usage.past.suspicion.is_some(),
                seconds_to_limit: job.gpu_limit.as_ref().and_then(|limit| limit.seconds_left),
            })
        }),
        history_bytes: Vec::new(),
    })
}
