//! Acts on the trend test with no one asking: investigates jobs that grow, and hands over what
//! must outlive them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::process_set::{Instruments, ProcessSet, SetId};
use super::{Engine, History, Rules};
use crate::analysis::policy::watch::Thresholds;
use crate::clock;
use crate::observation::{Pid, Seconds, Uid};
use crate::report::Report;

const MAX_INVESTIGATIONS: usize = 6;
/// An investigation goes on for this long after the growth has stopped.
const LINGER: Seconds = 60.0;
/// One is begun anew after this long, or this many of the job's cycles: that bounds its memory,
/// forgets warm-up, and gives another job a turn.
const INVESTIGATION_SECONDS: Seconds = 900.0;
const INVESTIGATION_CYCLES: f64 = 12.0;
/// One that has overspent goes on for this long, or this many cycles, so that it finds something.
const OVERSPENDING_SECONDS: Seconds = 40.0;
const OVERSPENDING_CYCLES: f64 = 3.0;
/// Naming stacks holds up the loop, so reports come often at first and then ever less often.
const REPORT_SHARE: f64 = 0.02;
const REPORT_INTERVAL: std::ops::Range<Seconds> = 10.0..120.0;
/// After its turn, so that a job that waits gets the place.
const STAND_ASIDE: Seconds = 3.0;
const GLANCE_INTERVAL: Seconds = 600.0;
const GLANCE_BYTES: u64 = 256 << 20;
const LIMIT_INTERVAL: Seconds = 1.0;
const SAVE_PAST_INTERVAL: Seconds = 300.0;
/// Long enough for an alert to fire, though the job is gone.
const OOM_KILLS_SHOWN_FOR: Seconds = 900.0;
const MAX_OOM_KILLS_SHOWN: usize = 64;

#[derive(Clone, Debug)]
pub struct Policy {
    pub thresholds: Thresholds,
    pub budget: f64,
    pub rules: Rules,
}

/// What the engine wants kept.
pub enum Update {
    Report { owner: Uid, report: Arc<Report> },
    History { job_id: String, past: Option<Box<History>> },
}

#[derive(Clone)]
pub struct OomKill {
    pub job_id: String,
    pub site: Option<String>,
    pub unix_seconds: Seconds,
}

pub(super) struct Monitor {
    pub policy: Policy,
    pub jobs: HashMap<String, SetId>,
    pub oom_kill_count: u64,
    oom_kills: VecDeque<OomKill>,
    updates: Vec<Update>,
}

impl Monitor {
    pub fn new(policy: Policy) -> Self {
        Self { policy, jobs: HashMap::new(), oom_kill_count: 0, oom_kills: VecDeque::new(), updates: Vec::new() }
    }

    pub fn recent_oom_kills(&self) -> Vec<OomKill> {
        self.oom_kills
            .iter()
            .filter(|kill| clock::unix_now() - kill.unix_seconds < OOM_KILLS_SHOWN_FOR)
            .cloned()
            .collect()
    }

    /// For a suspect with no new findings. It never takes the place of a saved report that has some.
    fn keep_suspect(&mut self, set: &ProcessSet, instruments: Instruments) {
        let Some(job) = set.job.as_ref().filter(|_| set.is_suspected()) else { return };
        let report = set.job_report(instruments);
        if job.findings.is_none() || report.all_findings().next().is_some() {
            self.updates.push(Update::Report { owner: job.owner, report: Arc::new(report) });
        }
    }

    fn keep_past(&mut self, set: &mut ProcessSet) {
        if let Some(job) = set.job.as_mut().filter(|job| job.has_moved()) {
            job.past_saved_at = clock::now();
            let past = History { gpu: set.gpu.as_ref().map(|usage| usage.past.clone()), ..job.past.clone() };
            self.updates.push(Update::History { job_id: set.job_id.clone(), past: Some(Box::new(past)) });
        }
    }
}

impl Engine {
    /// Each job's id, and the Unix time at which it started.
    pub fn job_starts(&self) -> Vec<(String, Seconds)> {
        self.sets
            .values()
            .filter_map(|set| Some((set.job_id.clone(), set.job.as_ref()?.started + clock::unix_offset())))
            .collect()
    }

    /// Takes up a job where an earlier daemon left it.
    pub fn restore(&mut self, job_id: &str, past: Option<History>, report: Option<(Uid, Report)>) {
        let id = self.monitor.as_ref().and_then(|monitor| monitor.jobs.get(job_id));
        let Some(ProcessSet { job: Some(job), gpu, .. }) = id.and_then(|id| self.sets.get_mut(id)) else { return };
        let is_of_this_run =
            |past: &History| past.readings.points().last().is_some_and(|(time, _)| *time >= job.started);
        past.filter(is_of_this_run).into_iter().for_each(|past| job.past = past);
        job.growth = job.past.watch.growth();
        job.past.gpu.take().into_iter().for_each(|past| gpu.get_or_insert_default().past = past);
        if let Some((owner, report)) = report.filter(|(_, report)| report.all_findings().next().is_some()) {
            let made = report.timeline.last().map_or(0.0, |point| point.unix_seconds - clock::unix_offset());
            (job.owner, job.findings) = (owner, Some((made, Arc::new(report))));
        }
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        self.monitor.as_mut().map(|monitor| std::mem::take(&mut monitor.updates)).unwrap_or_default()
    }

    pub(super) fn last_updates(&mut self) -> Vec<Update> {
        for id in self.sets.keys().copied().collect::<Vec<_>>() {
            self.save_report(id);
            self.monitor.iter_mut().zip(self.sets.get_mut(&id)).for_each(|(monitor, set)| monitor.keep_past(set));
        }
        self.take_updates()
    }

    /// After each reading of a job.
    pub(super) fn keep_monitor(&mut self, id: SetId) {
        let (Some(monitor), Some(set)) = (&mut self.monitor, self.sets.get_mut(&id)) else { return };
        let (now, thresholds) = (clock::now(), monitor.policy.thresholds);
        let owner = set.largest(&self.processes).map(|tracked| tracked.owner);
        let Some(job) = &mut set.job else { return };
        let accounting = &mut set.meter.accounting;
        // The first round of rollups can take hours in a large job, so the trend test does not wait for it.
        accounting.first_correction.take().into_iter().for_each(|unseen| job.correct_level(unseen));
        if let Some((time, reading)) = accounting.series.points().last() {
            job.note_reading(*time, *reading, accounting.level_is_known, &thresholds);
        }
        // Copies on write show only in rollups, which are too rare to tell a trend from.
        if std::mem::take(&mut accounting.last_correction) >= thresholds.min_growth as f64 {
            job.restless_at = now;
        }
        // So a large job with forks is also sampled now and then, which counts its copies as they are made.
        if now - job.restless_at > GLANCE_INTERVAL
            && accounting.latest().is_some_and(|bytes| bytes.held() >= GLANCE_BYTES)
            && accounting.members.values().any(|member| member.is_fork)
        {
            job.restless_at = now;
        }
        // Findings were sampled for one user's eyes, so the owner is settled once there are some.
        if set.investigation.is_none() && job.findings.is_none() {
            job.owner = owner.unwrap_or(job.owner);
        }
        let is_restless = now - job.restless_at < LINGER;
        let (scale, is_report_due, is_past_due) =
            (job.scale(), job.reports.is_due(now), now - job.past_saved_at > SAVE_PAST_INTERVAL);
        if job.grown_for().is_some() && job.limit_checks.is_due(now) {
            job.limit_checks.done(now, now, 1.0, LIMIT_INTERVAL);
            set.ceilings = set.current_ceilings(&self.processes);
            set.job.iter_mut().for_each(|job| job.judge(&set.ceilings, &thresholds));
        }
        if is_past_due {
            monitor.keep_past(set);
        }
        let max_age = if set.investigation.as_ref().is_some_and(|found| found.governor.is_deep_in_debt()) {
            OVERSPENDING_SECONDS.max(OVERSPENDING_CYCLES * scale)
        } else {
            INVESTIGATION_SECONDS.max(INVESTIGATION_CYCLES * scale)
        };
        match set.investigation.as_ref().map(|investigation| now - investigation.ledgers.started) {
            None if is_restless => self.begin_unasked(id),
            Some(age) if !is_restless || age > max_age => self.end_unasked(id),
            Some(_) if is_report_due => self.save_report(id),
            _ => {}
        }
    }

    fn begin_unasked(&mut self, id: SetId) {
        let has_room = self.investigations() - self.inspections.len() < MAX_INVESTIGATIONS;
        let job = self.sets.get_mut(&id).and_then(|set| set.job.as_mut());
        let Some(job) = job.filter(|job| has_room && clock::now() >= job.next_turn) else {
            return self.save_waiting_suspect(id);
        };
        if let Err(error) = self.probes.begin_sampling() {
            job.restless_at = Seconds::NEG_INFINITY;
            return log::debug!("cannot start sampling: {error:#}");
        }
        job.reports.done(clock::now(), clock::now(), 1.0, REPORT_INTERVAL.start);
        let (owner, budget) = (job.owner, job.budget);
        self.investigate(id, owner, budget, None);
    }

    fn save_waiting_suspect(&mut self, id: SetId) {
        let (Some(monitor), Some(set)) = (&mut self.monitor, self.sets.get_mut(&id)) else { return };
        let (now, is_suspected) = (clock::now(), set.is_suspected());
        let Some(job) = set.job.as_mut().filter(|job| is_suspected && job.reports.is_due(now)) else {
            return;
        };
        job.reports.done(now, now, 1.0, REPORT_INTERVAL.end);
        let instruments =
            Instruments::new(&self.processes, &self.probes, &self.gpus, monitor.policy.thresholds.min_growth);
        monitor.keep_suspect(set, instruments);
    }

    fn end_unasked(&mut self, id: SetId) {
        if self.window_owner.is_some_and(|(owner, _)| owner == id) {
            return self.tracer.close_early();
        }
        self.save_report(id);
        let Some(set) = self.sets.get_mut(&id) else { return };
        set.meter.accounting.restart(false);
        let (mut investigation, pids) = (set.investigation.take(), set.meter.pids());
        let pause = investigation.as_ref().map_or(0.0, |found| found.governor.seconds_to_repay()).max(STAND_ASIDE);
        set.job.iter_mut().for_each(|job| job.next_turn = clock::now() + pause);
        for pid in pids {
            self.forget_blocks(pid, investigation.as_deref_mut());
            self.sync_sampling(pid);
        }
    }

    pub(super) fn save_report(&mut self, id: SetId) {
        let (Some(monitor), Some(set)) = (&mut self.monitor, self.sets.get_mut(&id)) else { return };
        let Some(age) = set.investigation.as_ref().map(|found| clock::now() - found.ledgers.started) else {
            return;
        };
        let started = clock::now();
        let instruments =
            Instruments::new(&self.processes, &self.probes, &self.gpus, monitor.policy.thresholds.min_growth);
        let is_new = set.refresh_findings(instruments);
        let Some(job) = &mut set.job else { return };
        let interval = (age / 4.0).clamp(REPORT_INTERVAL.start, REPORT_INTERVAL.end);
        job.reports.done(started, clock::now(), REPORT_SHARE, interval);
        if let Some((_, report)) = job.findings.as_ref().filter(|_| is_new) {
            monitor.updates.push(Update::Report { owner: job.owner, report: report.clone() });
            monitor.keep_past(set);
        } else {
            monitor.keep_suspect(set, instruments);
        }
        super::release_freed_memory();
    }

    pub(super) fn on_oom_kill(&mut self, pid: Pid) {
        let Some(tracked) = self.processes.get_mut(pid) else { return };
        // The kernel marks each of a victim's threads.
        let is_news = !std::mem::replace(&mut tracked.oom_killed, true);
        let Some(monitor) = self.monitor.as_mut().filter(|_| is_news) else { return };
        let Some(tracked) = self.processes.get(pid) else { return };
        // A pod's or a batch script's first process outlives the training, whose end is the one that matters.
        let job = tracked.job.and_then(|id| self.sets.get_mut(&id));
        if let Some(set) =
            job.filter(|set| set.largest(&self.processes).is_some_and(|largest| largest.process.pid() == pid))
        {
            (set.root, set.name) = (pid, tracked.stat.name.clone());
        }
        let findings = tracked.job.and_then(|id| self.sets.get(&id)?.job.as_ref()?.findings_not_outdated());
        let site = findings.and_then(Report::top_site);
        monitor.oom_kill_count += 1;
        monitor.oom_kills.retain(|earlier| earlier.job_id != tracked.job_id);
        monitor.oom_kills.truncate(MAX_OOM_KILLS_SHOWN - 1);
        monitor.oom_kills.push_front(OomKill { job_id: tracked.job_id.clone(), site, unix_seconds: clock::unix_now() });
    }

    /// For a job that has ended.
    pub(super) fn close_job(&mut self, set: &mut ProcessSet) {
        let Some(monitor) = &mut self.monitor else { return };
        monitor.jobs.remove(&set.job_id);
        let instruments =
            Instruments::new(&self.processes, &self.probes, &self.gpus, monitor.policy.thresholds.min_growth);
        let unknown =
            crate::report::Ending { unix_seconds: clock::unix_now(), exit_code: None, signal: None, oom_killed: false };
        set.ending.get_or_insert(unknown);
        set.refresh_findings(instruments);
        let Some(job) = &set.job else { return };
        if job.findings.is_some() || set.is_suspected() || set.oom_victim.is_some() {
            let report = Arc::new(set.job_report(instruments));
            let kills = monitor.oom_kills.iter_mut().filter(|kill| kill.job_id == set.job_id);
            kills.for_each(|kill| kill.site = report.top_site());
            monitor.updates.push(Update::Report { owner: job.owner, report });
        }
        if job.has_moved() {
            monitor.updates.push(Update::History { job_id: set.job_id.clone(), past: None });
        }
    }
}
