//! The engine's jobs at one moment, for those who must not wait for it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::monitor::{Monitor, OomKill};
use super::process_set::ProcessSet;
use super::processes::{ProcessTable, Tracked};
use super::roster::Roster;
use crate::analysis::series;
use crate::clock;
use crate::health::Health;
use crate::observation::{Counters, Pid, Role, Seconds, Uid, may_see};
use crate::probes::{Family, Probes, Status};
use crate::report::Kind;
use crate::summary::{GpuSummary, JobSummary};

/// A process must have lasted this long to get series of its own.
const MIN_PROCESS_AGE: Seconds = 3.0;
/// The trend test needs this long to see anything, so until then growth is unknown.
const MIN_WATCHED: Seconds = 20.0;
/// These keep a scrape under a few MiB.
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
    pub worker_failures: u64,
    pub health: Health,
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
    pub role: Role,
    pub counters: Counters,
    pub calls: [u64; 4],
    pub gpus: Vec<(String, Option<u64>)>,
}

/// Those that grow first, then the largest.
fn ranked_jobs(roster: &Roster) -> Vec<&ProcessSet> {
    let mut jobs: Vec<_> = roster
        .sets
        .values()
        .filter(|set| set.job.is_some())
        .collect();
    jobs.sort_by_cached_key(|set| {
        Reverse((
            set.job
                .as_ref()
                .and_then(|job| job.fastest_rate())
                .map(|rate| rate as u64),
            set.usage.held(),
        ))
    });
    jobs
}

impl Snapshot {
    pub(super) fn of(roster: &Roster, monitor: Option<&Monitor>, probes: &Probes) -> Self {
        let (ranked, counters, mut room) = (ranked_jobs(roster), probes.counters(), MAX_PROCESSES);
        let is_waiting = |set: &&&ProcessSet| {
            set.investigation.is_none()
                && set
                    .job
                    .as_ref()
                    .is_some_and(|job| job.grown_for().is_some())
        };
        Self {
            taken: clock::now(),
            jobs: ranked
                .iter()
                .take(MAX_JOBS)
                .filter_map(|set| view(set, &roster.processes, &mut room))
                .collect(),
            jobs_left_out: ranked.len().saturating_sub(MAX_JOBS),
            jobs_waiting: ranked.iter().filter(is_waiting).count(),
            probes: probes
                .statuses()
                .map(|(family, status)| (*family, status.clone()))
                .collect(),
            events_lost: counters.lifecycle_lost
                + counters.samples_lost
                + counters.stacks_lost
                + super::flight::STACKS_DROPPED.load(std::sync::atomic::Ordering::Relaxed)
                + counters.processes_lost,
            oom_kill_count: monitor.map_or(0, |monitor| monitor.oom_kill_count),
            oom_kills: monitor.map(Monitor::recent_oom_kills).unwrap_or_default(),
            health: Health::now(),
            ..Self::default()
        }
    }
}

pub fn summaries(roster: &Roster, monitor: &Monitor, viewer: Uid) -> Vec<JobSummary> {
    let in_full = |set: &ProcessSet| {
        let job = set.job.as_ref().filter(|job| may_see(viewer, job.owner))?;
        let history = job
            .history
            .readings
            .project(|reading| reading.bytes.held() as f64);
        Some(JobSummary {
            verdict: job
                .trend(monitor.policy.thresholds.min_growth)
                .map(|(trend, _)| trend.reason.verdict()),
            history_bytes: series::resample(&history, SPARKLINE_POINTS)
                .into_iter()
                .map(|bytes| bytes as u64)
                .collect(),
            ..summary(set)?
        })
    };
    ranked_jobs(roster)
        .into_iter()
        .filter_map(in_full)
        .take(MAX_JOBS)
        .collect()
}

fn view(set: &ProcessSet, processes: &ProcessTable, room: &mut usize) -> Option<JobView> {
    let job = set.job.as_ref()?;
    let mut lasting: Vec<_> = set
        .usage
        .pids()
        .filter_map(|pid| processes.get(pid))
        .collect();
    lasting.retain(|tracked| tracked.age() >= MIN_PROCESS_AGE);
    lasting.sort_by_key(|tracked| {
        Reverse((
            !tracked.gpus.is_empty(),
            tracked.counters.anonymous + tracked.counters.shared,
        ))
    });
    lasting.first()?;
    let process = |tracked: &&Tracked| ProcessView {
        pid: tracked.process.pid(),
        name: tracked.stat.name.clone(),
        role: tracked.role,
        counters: tracked.counters,
        calls: tracked.calls,
        gpus: tracked.gpus.clone(),
    };
    let shown = lasting.len().min(MAX_PROCESSES_PER_JOB).min(*room);
    *room -= shown;
    let mut sites = BTreeMap::new();
    if let Some(report) = job.current_findings(clock::now()) {
        let gpu = report
            .gpu
            .iter()
            .flat_map(|gpu| gpu.findings.iter().take(MAX_SITES_PER_JOB));
        for finding in report.findings.iter().take(MAX_SITES_PER_JOB).chain(gpu) {
            let site = finding
                .site
                .as_ref()
                .map_or("unknown".into(), ToString::to_string);
            *sites.entry((finding.kind, site)).or_default() += finding.bytes_per_second;
        }
    }
    Some(JobView {
        summary: summary(set)?,
        overhead_ratio: set.investigation.as_ref().map_or_else(
            || job.overhead(clock::now()),
            |found| found.standing.overhead_ratio,
        ),
        sites,
        processes: lasting[..shown].iter().map(process).collect(),
        processes_left_out: lasting.len() - shown,
    })
}

fn summary(set: &ProcessSet) -> Option<JobSummary> {
    let (job, usage, now) = (set.job.as_ref()?, &set.usage, clock::now());
    let no_growth = job
        .history
        .readings
        .points()
        .first()
        .filter(|(first, _)| now - first >= MIN_WATCHED)
        .map(|_| 0);
    let members = &usage.accounting.members;
    let (pid, member) = members
        .get_key_value(&usage.root)
        .or(members.first_key_value())?;
    let peak = usage.peaks.top().map(|top| top.bytes);
    let findings = job.current_findings(now);
    let answer = findings.and_then(|report| report.answer.as_ref());
    Some(JobSummary {
        job_id: usage.job_id.clone(),
        pid: *pid,
        name: member.name.clone(),
        processes: members.len(),
        verdict: None,
        memory_bytes: usage.held(),
        peak_bytes: peak,
        peak_limit_ratio: peak
            .and_then(|bytes| crate::analysis::blame::peak::limit_at(usage, bytes))
            .map(|limit| limit.ratio),
        growth_bytes_per_second: job.growth.map(|growth| growth.rate as i64).or(no_growth),
        leak_suspected: job.history.suspicion.is_some(),
        limit_alert: job.is_alerting,
        seconds_to_limit: job.limit.and_then(|limit| limit.seconds_left),
        top_site: findings.and_then(|report| report.top_site()),
        holder: answer.and_then(|answer| answer.holder.clone()),
        kept_at: answer.and_then(|answer| Some(answer.kept_at.as_ref()?.site.to_string())),
        role: members
            .get(&answer.map_or(*pid, |answer| answer.pid))
            .and_then(|member| member.role.label()),
        gpu: usage.gpu.as_ref().and_then(|gpu| {
            Some(GpuSummary {
                memory_bytes: gpu.latest?,
                growth_bytes_per_second: job
                    .gpu_growth
                    .map(|growth| growth.rate as i64)
                    .or(no_growth),
                leak_suspected: gpu.past.suspicion.is_some(),
                seconds_to_limit: job.gpu_limit.as_ref().and_then(|limit| limit.seconds_left),
            })
        }),
        history_bytes: Vec::new(),
    })
}
