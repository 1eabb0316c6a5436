//! Acts on the trend test with no one asking: says which jobs are investigated and when they are
//! reported on, and hands over what must outlive them.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use super::link::PAUSE_AFTER_FAILURE;
use super::process_set::ProcessSet;
use super::processes::{ProcessTable, SetId};
use super::rules::Rules;
use super::supervisor::{Phase, Terms};
use crate::analysis::blame::job_report::{self, JobReport};
use crate::analysis::policy::job::{History, Moment};
use crate::analysis::policy::turns;
use crate::analysis::watch::Thresholds;
use crate::clock;
use crate::observation::{Ending, Seconds};
use crate::report::{Holdings, Report};
use crate::store::Update;
use crate::worker::protocol::LookRequest;

/// An investigation is begun anew after this long, or this many of the job's cycles: that bounds
/// its memory, and forgets warm-up.
const LONGEST: (Seconds, f64) = (900.0, 12.0);
/// One that has overspent goes on for this long, or this many cycles, so that it finds something.
const OVERSPENDING: (Seconds, f64) = (40.0, 3.0);
/// Reports come often at first, and then ever less often.
const REPORT_INTERVAL: std::ops::Range<Seconds> = 8.0..120.0;
/// After its turn, so that a job that waits gets the place.
const STAND_ASIDE: Seconds = 3.0;

const SAVE_HISTORY_INTERVAL: Seconds = 300.0;
/// Long enough for an alert to fire, though the job is gone.
const OOM_KILLS_SHOWN_FOR: Seconds = 900.0;
const MAX_OOM_KILLS_SHOWN: usize = 64;

#[derive(Clone, Debug)]
pub struct Policy {
    pub thresholds: Thresholds,
    pub budget: f64,
    pub rules: Rules,
}

#[derive(Clone)]
pub struct OomKill {
    pub job_id: String,
    pub site: Option<String>,
    pub unix_seconds: Seconds,
}

pub struct Monitor {
    pub policy: Policy,
    pub own_code: Vec<PathBuf>,
    pub oom_kill_count: u64,
    pub updates: Vec<Update>,
    oom_kills: VecDeque<OomKill>,
}

pub fn moment() -> Moment {
    Moment {
        now: clock::now(),
        unix_offset: clock::unix_offset(),
    }
}

/// Of a job that has ended.
pub fn leaves_report(set: &ProcessSet) -> bool {
    let usage = &set.usage;
    set.job.as_ref().is_some_and(|job| {
        job.findings.is_some() || job.holdings.is_some() || job.is_suspected(usage)
    }) || usage.oom_victim.is_some()
        || usage.fatal_signal.is_some()
        || set.has_spiked()
}

impl Monitor {
    pub fn new(policy: Policy, own_code: Vec<PathBuf>) -> Self {
        Self {
            policy,
            own_code,
            oom_kill_count: 0,
            updates: Vec::new(),
            oom_kills: VecDeque::new(),
        }
    }

    pub fn terms_for(&self, set: &ProcessSet) -> Option<Terms> {
        Some(Terms {
            viewer: set.job.as_ref()?.owner,
            budget: self.policy.budget,
            min_growth: self.policy.thresholds.min_growth,
            seconds: None,
            is_awaited: false,
            is_from_start: false,
            warm_up: 0.0,
            own_code: self.own_code.clone(),
        })
    }

    pub fn recent_oom_kills(&self) -> Vec<OomKill> {
        let is_recent =
            |kill: &&OomKill| clock::unix_now() - kill.unix_seconds < OOM_KILLS_SHOWN_FOR;
        self.oom_kills.iter().filter(is_recent).cloned().collect()
    }

    pub fn note_oom_kill(&mut self, job_id: String, set: Option<&ProcessSet>) {
        let findings = set.and_then(|set| set.job.as_ref()?.findings_not_outdated(clock::now()));
        self.oom_kill_count += 1;
        self.oom_kills.retain(|earlier| earlier.job_id != job_id);
        self.oom_kills.truncate(MAX_OOM_KILLS_SHOWN - 1);
        self.oom_kills.push_front(OomKill {
            job_id,
            site: findings.and_then(Report::top_site),
            unix_seconds: clock::unix_now(),
        });
    }

    /// After each reading of a job.
    pub fn follow(&mut self, set: &mut ProcessSet, processes: &ProcessTable) {
        let (now, Some(job)) = (clock::now(), &mut set.job) else {
            return;
        };
        job.follow(&mut set.usage, &self.policy.thresholds);
        // Findings were sampled for one user's eyes, so the owner is settled once there are some.
        if set.investigation.is_none() && job.findings.is_none() && !job.was_looked_at() {
            job.owner = processes
                .largest(set.usage.pids())
                .map_or(job.owner, |tracked| tracked.owner);
        }
        if let Some(investigation) = set
            .investigation
            .as_mut()
            .filter(|found| found.phase == Phase::Running)
        {
            let (seconds, cycles) = if investigation.standing.is_deep_in_debt {
                OVERSPENDING
            } else {
                LONGEST
            };
            let age = now - investigation.began;
            if !job.is_restless(now) || age > seconds.max(cycles * job.scale()) {
                investigation.stop();
            } else if set.reports.is_due(now) && age >= REPORT_INTERVAL.start {
                set.reports.done(
                    now,
                    now,
                    1.0,
                    (age / 4.0).clamp(REPORT_INTERVAL.start, REPORT_INTERVAL.end),
                );
                investigation.ask_for_report();
            }
        }
        if now - set.history_saved > SAVE_HISTORY_INTERVAL {
            self.save_history(set);
        }
    }

    /// After a job's limits and gaps have been read.
    pub fn judge(&mut self, set: &mut ProcessSet) {
        let (at, Some(job)) = (moment(), &mut set.job) else {
            return;
        };
        job.judge(&set.usage, &self.policy.thresholds, at);
        // One that waits for its turn must leave a report too.
        if set.investigation.is_none() && job.is_suspected(&set.usage) && set.reports.is_due(at.now)
        {
            set.reports.done(at.now, at.now, 1.0, REPORT_INTERVAL.end);
            self.save_suspect(set);
        }
    }

    pub fn look_if_near_limit(
        &self,
        set: &mut ProcessSet,
        processes: &ProcessTable,
    ) -> Option<LookRequest> {
        let (job, usage) = (set.job.as_mut()?, &set.usage);
        job.wants_look(usage, clock::now()).then(|| {
            processes.look_request(
                usage.root,
                usage.pids().collect(),
                job.owner,
                self.own_code.clone(),
            )
        })
    }

    pub fn note_look(&mut self, set: &mut ProcessSet, outcome: Result<Holdings, String>) {
        match (outcome, &mut set.job) {
            (Ok(holdings), Some(job)) => {
                job.holdings = Some(holdings);
                self.save_suspect(set);
            }
            (Err(cause), _) => log::warn!("the look at job {} failed: {cause}", set.usage.job_id),
            (_, None) => {}
        }
    }

    /// Stops the investigations that must give way, and returns the jobs that get a place.
    pub fn take_turns(&self, sets: &mut BTreeMap<SetId, ProcessSet>) -> Vec<SetId> {
        let (now, mut ids, mut claims, mut leaving) = (clock::now(), Vec::new(), Vec::new(), 0);
        for (id, set) in sets.iter() {
            let Some(job) = &set.job else { continue };
            if set
                .investigation
                .as_ref()
                .is_some_and(|found| found.phase > Phase::Running)
            {
                leaving += 1;
            } else if let Some(claim) = job.claim(
                set.investigation.as_ref().map(|found| now - found.began),
                now,
            ) {
                ids.push(*id);
                claims.push(claim);
            }
        }
        let changes = turns::assign(&claims, leaving);
        for index in changes.end {
            if let Some(investigation) = sets
                .get_mut(&ids[index])
                .and_then(|set| set.investigation.as_mut())
            {
                investigation.stop();
            }
        }
        changes.begin.into_iter().map(|index| ids[index]).collect()
    }

    pub fn end_turn(&self, set: &mut ProcessSet) {
        let Some((investigation, job)) = set.investigation.take().zip(set.job.as_mut()) else {
            return;
        };
        let least = if set.failure.is_some() {
            PAUSE_AFTER_FAILURE
        } else {
            STAND_ASIDE
        };
        job.last_turn = Some((
            clock::now(),
            clock::now() + investigation.standing.seconds_to_repay.max(least),
        ));
        set.usage.accounting.restart(false);
    }

    /// From the job's worker.
    pub fn note_report(&mut self, set: &mut ProcessSet, report: Report) {
        let Some(job) = &mut set.job else { return };
        let is_adopted = job_report::adopt(job, &set.usage, report, moment());
        match &job.findings {
            // Its last report is saved when it is closed.
            _ if set.usage.ending.is_some() => {}
            Some((_, report)) if is_adopted => {
                self.updates.push(Update::Report {
                    owner: job.owner,
                    report: report.clone(),
                });
                self.save_history(set);
            }
            _ => self.save_suspect(set),
        }
    }

    pub fn report<'a>(
        &self,
        set: &'a ProcessSet,
        min_growth: Option<u64>,
    ) -> Option<JobReport<'a>> {
        let min_growth = min_growth.unwrap_or(self.policy.thresholds.min_growth);
        Some(JobReport {
            job: set.job.as_ref()?,
            usage: &set.usage,
            min_growth,
            at: moment(),
        })
    }

    /// For a suspect with no new findings. It never takes the place of a saved report that has some.
    fn save_suspect(&mut self, set: &ProcessSet) {
        // The report of a job that has ended is final, so a look that comes in after that must not save one.
        let Some(suspect) = self
            .report(set, None)
            .filter(|of| of.job.is_suspected(&set.usage) && set.usage.ending.is_none())
        else {
            return;
        };
        let report = suspect.latest();
        if suspect.job.findings.is_none() || report.all_findings().next().is_some() {
            self.updates.push(Update::Report {
                owner: suspect.job.owner,
                report: Arc::new(report),
            });
        }
    }

    pub fn save_history(&mut self, set: &mut ProcessSet) {
        set.history_saved = clock::now();
        if let Some(job) = set.job.as_ref().filter(|job| job.has_moved()) {
            let history = History {
                gpu: set.usage.gpu.as_ref().map(|gpu| gpu.past.clone()),
                ..job.history.clone()
            };
            self.updates.push(Update::History {
                job_id: set.usage.job_id.clone(),
                past: Some(Box::new(history)),
            });
        }
    }

    /// For a job that has ended.
    pub fn close(&mut self, mut set: ProcessSet) {
        if let Some((moment, job)) = set.usage.rewind_teardown().zip(set.job.as_mut()) {
            job.history.readings.truncate(moment);
        }
        set.usage.ending.get_or_insert(Ending {
            unix_seconds: clock::unix_now(),
            ..Ending::default()
        });
        let Some(ended) = self.report(&set, None) else {
            return;
        };
        let (job, job_id) = (ended.job, &set.usage.job_id);
        if leaves_report(&set) {
            let report = Arc::new(ended.latest());
            for kill in self
                .oom_kills
                .iter_mut()
                .filter(|kill| kill.job_id == *job_id)
            {
                kill.site = report.top_site();
            }
            self.updates.push(Update::Report {
                owner: job.owner,
                report,
            });
        }
        if job.has_moved() {
            self.updates.push(Update::History {
                job_id: job_id.clone(),
                past: None,
            });
        }
    }
}
