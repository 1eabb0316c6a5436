//! What the daemon keeps of a job for as long as it lives.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::processes::Tracked;
use crate::analysis::blame::conclusion::first_limit;
use crate::analysis::evidence::accounting::Reading;
use crate::analysis::gpu::{GpuHistory, GpuUsage};
use crate::analysis::policy::governor::Pacer;
use crate::analysis::policy::watch::{Growth, Thresholds, Watch};
use crate::analysis::series::Series;
use crate::clock;
use crate::observation::{Ceiling, Seconds, Uid};
use crate::report::{GpuLimit, Limit, Report, Suspicion};

const HISTORY_POINTS: usize = 1024;

/// Stored, so that a restarted daemon carries on. Its times are monotonic, and hold until a reboot.
#[derive(Clone, Serialize, Deserialize)]
pub struct History {
    pub readings: Series<Reading>,
    pub(super) watch: Watch,
    pub(super) suspicion: Option<Suspicion>,
    /// Only on its way to and from the store: the process set keeps it meanwhile.
    pub(super) gpu: Option<GpuHistory>,
}

pub struct Job {
    pub past: History,
    pub budget: f64,
    /// Of its largest process: who may read its reports.
    pub owner: Uid,
    pub growth: Option<Growth>,
    pub limit: Option<Limit>,
    pub gpu_growth: Option<Growth>,
    pub gpu_limit: Option<GpuLimit>,
    has_gpu_moved: bool,
    /// When it last grew, or might have.
    pub restless_at: Seconds,
    /// The last report that had findings, and when it was made.
    pub findings: Option<(Seconds, Arc<Report>)>,
    pub reports: Pacer,
    pub limit_checks: Pacer,
    pub past_saved_at: Seconds,
    pub first_seen: Seconds,
    /// When it may next be investigated, if others wait.
    pub next_turn: Seconds,
    pub started: Seconds,
    /// Readings less this are what the trend test sees. `None` before the first.
    baseline: Option<f64>,
    stalled: Seconds,
}

impl Job {
    pub fn new(root: &Tracked, budget: f64) -> Self {
        Self {
            past: History {
                readings: Series::new(HISTORY_POINTS),
                watch: Watch::default(),
                suspicion: None,
                gpu: None,
            },
            budget,
            owner: root.owner,
            growth: None,
            limit: None,
            gpu_growth: None,
            gpu_limit: None,
            has_gpu_moved: false,
            restless_at: Seconds::NEG_INFINITY,
            findings: None,
            reports: Pacer::default(),
            limit_checks: Pacer::default(),
            past_saved_at: clock::now(),
            first_seen: clock::now(),
            started: root.stat.started_unix_seconds() - clock::unix_offset(),
            next_turn: 0.0,
            baseline: None,
            stalled: 0.0,
        }
    }

    pub fn note_stall(&mut self, seconds: Seconds) {
        self.stalled += seconds;
    }

    /// Of watching alone.
    pub fn overhead(&self, now: Seconds) -> f64 {
        self.stalled / (now - self.first_seen).max(1.0)
    }

    /// For memory that was there all along, and so is no growth.
    pub fn correct_level(&mut self, unseen: i64) {
        self.baseline = self.baseline.map(|baseline| baseline + unseen as f64);
        let since = self.first_seen;
        self.past
            .readings
            .values_since_mut(since)
            .for_each(|reading| reading.bytes.anonymous = reading.bytes.anonymous.saturating_add_signed(unseen));
    }

    pub fn note_reading(&mut self, time: Seconds, reading: Reading, level_is_known: bool, thresholds: &Thresholds) {
        let held = reading.bytes.held() as f64;
        // After a restart, a level that is still to be corrected would pass for a release.
        let resumed = self.past.watch.last_bytes().filter(|_| !level_is_known);
        let baseline = *self.baseline.get_or_insert(resumed.map_or(0.0, |last| held - last));
        self.past.readings.push_ageing(time, reading, |reading| reading.bytes.held() as f64);
        self.past.watch.push(time - self.started, held - baseline, thresholds);
        self.growth = self.past.watch.growth();
        match self.growth {
            Some(_) => self.restless_at = time,
            None => (self.limit, self.past.suspicion) = (None, None),
        }
    }

    pub fn note_gpu(&mut self, usage: &mut GpuUsage, thresholds: &Thresholds) {
        let now = clock::now();
        self.gpu_limit = usage.judge(now, clock::unix_now(), now - self.started, thresholds);
        (self.gpu_growth, self.has_gpu_moved) =
            (usage.latest.and(usage.past.watch.growth()), usage.past.watch.has_moved());
        self.restless_at = if self.gpu_growth.is_some() { now } else { self.restless_at };
    }

    /// For a job that grows.
    pub fn judge(&mut self, ceilings: &[Ceiling], thresholds: &Thresholds) {
        let Some(growth) = self.growth else { return };
        let recent = self.past.readings.since(clock::now() - growth.seconds);
        self.limit = first_limit(ceilings, &recent, Some((growth.rate, growth.peak_above_now)));
        let first = self.limit.and_then(|limit| {
            Some((ceilings.iter().find(|c| (c.kind, c.bytes) == (limit.kind, limit.bytes))?, limit.seconds_left?))
        });
        let is_near = first.is_some_and(|(ceiling, seconds)| growth.is_near(ceiling, seconds as f64, thresholds));
        self.past.suspicion = growth.renew_suspicion(self.past.suspicion, is_near, clock::unix_now());
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        self.past.suspicion
    }

    pub fn has_moved(&self) -> bool {
        self.past.watch.has_moved() || self.has_gpu_moved
    }

    /// `None` if they explain growth that ended, such as warm-up, and other growth has begun since.
    pub fn findings_not_outdated(&self) -> Option<&Report> {
        let (made, report) = self.findings.as_ref()?;
        self.grown_for().is_none_or(|seconds| *made >= clock::now() - seconds).then_some(report)
    }

    /// Of the growth that there is now.
    pub fn current_findings(&self) -> Option<&Report> {
        self.grown_for().and(self.findings_not_outdated())
    }

    /// The largest of the host's figure and the GPU's.
    fn largest(&self, figure: fn(&Growth) -> f64) -> Option<f64> {
        self.growth.iter().chain(&self.gpu_growth).map(figure).reduce(f64::max)
    }

    /// The shortest time over which its growth shows.
    pub fn scale(&self) -> Seconds {
        self.largest(|growth| growth.scale).unwrap_or(0.0)
    }

    pub fn fastest_rate(&self) -> Option<f64> {
        self.largest(|growth| growth.rate)
    }

    pub fn grown_for(&self) -> Option<Seconds> {
        self.largest(|growth| growth.seconds)
    }
}
