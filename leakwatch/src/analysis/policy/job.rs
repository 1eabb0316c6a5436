//! What the daemon keeps of a job for as long as it lives, and what it makes of that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::turns::Claim;
use crate::analysis::evidence::accounting::Reading;
use crate::analysis::evidence::gpu::GpuHistory;
use crate::analysis::evidence::usage::Usage;
use crate::analysis::limits::first_limit;
use crate::analysis::series::Series;
use crate::analysis::trend::Trend;
use crate::analysis::watch::{Growth, Thresholds, Watch};
use crate::observation::{Ceiling, LimitKind, Seconds, Uid};
use crate::report::{GpuLimit, Holdings, Limit, Reason, Report, Suspicion};

const HISTORY_POINTS: usize = 1024;
/// An investigation goes on for this long after the growth has stopped.
const LINGER: Seconds = 60.0;
/// Copies on write show only in rollups, which are too rare to tell a trend from. So a job with
/// forks and this much memory is sampled this often, which counts its copies as they are made.
const GLANCE: (u64, Seconds) = (256 << 20, 600.0);
/// The always-on trend test needs this long to see even steady growth.
const MIN_WATCHED: Seconds = 30.0;
/// The history that is judged where that test sees no growth.
const RECENT: Seconds = 120.0;
/// A job with less time left is looked at, however much room it has.
const LAST_SECONDS: u64 = 90;
/// It is looked at again after this long, if it has grown by this factor.
const NEXT_LOOK: (Seconds, f64) = (20.0, 1.1);

/// Stored, so that a restarted daemon carries on. Its times are monotonic, and hold until a reboot.
#[derive(Clone, Serialize, Deserialize)]
pub struct History {
    pub readings: Series<Reading>,
    pub watch: Watch,
    pub suspicion: Option<Suspicion>,
    /// Only on its way to and from the store: the job's usage has it meanwhile.
    pub gpu: Option<GpuHistory>,
}

/// A time on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub now: Seconds,
    /// Add this to a monotonic time to get a Unix time.
    pub unix_offset: Seconds,
}

pub struct Job {
    pub history: History,
    /// Of its largest process: who may read its reports.
    pub owner: Uid,
    pub growth: Option<Growth>,
    pub limit: Option<Limit>,
    /// It will reach that limit, as far as its history can tell.
    pub is_alerting: bool,
    pub gpu_growth: Option<Growth>,
    pub gpu_limit: Option<GpuLimit>,
    /// The last report that had findings, and when it was made.
    pub findings: Option<(Seconds, Arc<Report>)>,
    /// From the last look, near its limit.
    pub holdings: Option<Holdings>,
    /// The names that its flight recorders gave to its highest peak, and to the latest.
    pub recorded: Vec<crate::report::Recorded>,
    /// If the kernel killed one of its processes for another job's memory.
    pub culprit: Option<crate::report::Culprit>,
    /// When that look was asked for, and the job's memory on the host and its GPUs then.
    looked: Option<(Seconds, u64)>,
    pub started: Seconds,
    /// When its last investigation ended, and until when it must then be left alone.
    pub last_turn: Option<(Seconds, Seconds)>,
    has_gpu_moved: bool,
    /// When it last grew, or might have.
    restless_at: Seconds,
    first_seen: Seconds,
    /// Readings less this are what the trend test sees. `None` before the first.
    baseline: Option<f64>,
    stalled: Seconds,
}

impl Job {
    pub fn new(owner: Uid, started: Seconds, now: Seconds) -> Self {
        Self {
            history: History {
                readings: Series::new(HISTORY_POINTS),
                watch: Watch::default(),
                suspicion: None,
                gpu: None,
            },
            owner,
            growth: None,
            limit: None,
            is_alerting: false,
            gpu_growth: None,
            gpu_limit: None,
            findings: None,
            holdings: None,
            recorded: Vec::new(),
            culprit: None,
            looked: None,
            started,
            last_turn: None,
            has_gpu_moved: false,
            restless_at: Seconds::NEG_INFINITY,
            first_seen: now,
            baseline: None,
            stalled: 0.0,
        }
    }

    /// A service or a requeued job has the same id in each run, so a history may be an earlier run's.
    pub fn resume(&mut self, mut history: History, usage: &mut Usage) {
        if history
            .readings
            .points()
            .last()
            .is_some_and(|(time, _)| *time >= self.started)
        {
            if let Some(of_gpu) = history.gpu.take() {
                usage.gpu.get_or_insert_default().past = of_gpu;
            }
            self.growth = history.watch.growth();
            self.history = history;
        }
    }

    pub fn note_stall(&mut self, seconds: Seconds) {
        self.stalled += seconds;
    }

    /// Of watching alone.
    pub fn overhead(&self, now: Seconds) -> f64 {
        self.stalled / (now - self.first_seen).max(1.0)
    }

    /// After each reading.
    pub fn follow(&mut self, usage: &mut Usage, thresholds: &Thresholds) {
        let accounting = &mut usage.accounting;
        // The first round of rollups can take hours in a large job, so the trend test does not wait for it.
        if let Some(unseen) = accounting.first_correction.take() {
            self.correct_level(unseen);
        }
        let Some(&(now, reading)) = accounting.series.points().last() else {
            return;
        };
        let held = reading.bytes.held() as f64;
        // After a restart, a level that is still to be corrected would pass for a release.
        let resumed = self
            .history
            .watch
            .last_bytes()
            .filter(|_| !accounting.level_is_known);
        let baseline = *self
            .baseline
            .get_or_insert(resumed.map_or(0.0, |last| held - last));
        self.history
            .readings
            .push_ageing(now, reading, |reading| reading.bytes.held() as f64);
        self.history
            .watch
            .push(now - self.started, held - baseline, thresholds);
        self.growth = self.history.watch.growth();
        if self.growth.is_none() {
            self.limit = None;
            self.history.suspicion = None;
            self.is_alerting &= self.history.watch.has_moved();
        }
        let has_copied =
            std::mem::take(&mut accounting.last_correction) >= thresholds.min_growth as f64;
        let needs_glance = now - self.restless_at > GLANCE.1
            && reading.bytes.held() >= GLANCE.0
            && accounting.members.values().any(|member| member.is_fork);
        if self.growth.is_some() || has_copied || needs_glance {
            self.restless_at = now;
        }
    }

    /// For memory that was there all along, and so is no growth.
    fn correct_level(&mut self, unseen: i64) {
        self.baseline = self.baseline.map(|baseline| baseline + unseen as f64);
        for reading in self.history.readings.values_since_mut(self.first_seen) {
            reading.bytes.anonymous = reading.bytes.anonymous.saturating_add_signed(unseen);
        }
    }

    /// After each of NVML's readings.
    pub fn follow_gpu(&mut self, usage: &mut Usage, thresholds: &Thresholds, at: Moment) {
        let Some(gpu) = &mut usage.gpu else { return };
        self.gpu_limit = gpu.judge(
            at.now,
            at.now + at.unix_offset,
            at.now - self.started,
            thresholds,
        );
        self.gpu_growth = gpu.latest.and(gpu.past.watch.growth());
        self.has_gpu_moved = gpu.past.watch.has_moved();
        if self.gpu_growth.is_some() {
            self.restless_at = at.now;
        }
    }

    /// Once its limits have been read.
    pub fn judge(&mut self, usage: &Usage, thresholds: &Thresholds, at: Moment) {
        // The other limits are on a part of the job's memory, which the watch does not follow.
        let is_on_all =
            |ceiling: &&Ceiling| matches!(ceiling.kind, LimitKind::Cgroup | LimitKind::Host);
        self.is_alerting = usage
            .ceilings
            .iter()
            .filter(is_on_all)
            .any(|ceiling| self.history.watch.alert(ceiling, thresholds));
        let Some(growth) = self.growth else { return };
        let recent = self.history.readings.since(at.now - growth.seconds);
        self.limit = first_limit(
            &usage.ceilings,
            &recent,
            Some((growth.rate, growth.peak_above_now)),
        );
        let first = self.limit.and_then(|limit| {
            let ceiling = usage
                .ceilings
                .iter()
                .find(|ceiling| (ceiling.kind, ceiling.bytes) == (limit.kind, limit.bytes));
            ceiling.zip(limit.seconds_left)
        });
        let is_near = first
            .is_some_and(|(ceiling, seconds)| growth.is_near(ceiling, seconds as f64, thresholds));
        self.history.suspicion =
            growth.renew_suspicion(self.history.suspicion, is_near, at.now + at.unix_offset);
        self.is_alerting |= first.is_some_and(|(ceiling, seconds)| {
            !is_on_all(&ceiling) && growth.will_reach(seconds as f64, thresholds)
        });
    }

    /// The one verdict that `top` and `inspect` both give, with the time that it rests on. `None`
    /// while the job is too new for the always-on test.
    pub fn trend(&self, min_growth: u64) -> Option<(Trend, Vec<(Seconds, Reading)>)> {
        let points = self.history.readings.points();
        let (first, last) = (points.first()?.0, points.last()?.0);
        let seconds = self
            .growth
            .map(|growth| growth.seconds)
            .or((last - first >= MIN_WATCHED).then_some(RECENT))?;
        let readings = self.history.readings.since(last - seconds);
        let held: Vec<_> = readings
            .iter()
            .map(|(time, reading)| (*time, reading.bytes.held() as f64))
            .collect();
        let mut trend = Trend::of(&held, min_growth as f64)?;
        match (self.growth, trend.reason) {
            (Some(growth), _) => {
                trend.reason = Reason::Rising;
                trend.rate = growth.rate;
            }
            // A level stretch is kept as two points, however long it is.
            (None, Reason::TooShort) if trend.amount < min_growth as f64 => {
                trend.reason = Reason::Flat
            }
            (None, Reason::Rising) => trend.reason = Reason::NotLasting,
            (None, _) => {}
        }
        Some((trend, readings))
    }

    /// Says so once for each level. A small job on a full host is not what fills it.
    pub fn wants_look(&mut self, usage: &Usage, now: Seconds) -> bool {
        let held = usage.held().unwrap_or(0);

        let seconds_left = [
            self.limit.and_then(|limit| limit.seconds_left),
            self.gpu_limit.as_ref().and_then(|limit| limit.seconds_left),
        ];
        let is_near = usage
            .ceiling_at(held)
            .is_some_and(|ceiling| crate::analysis::evidence::usage::is_reached(&ceiling, held))
            || seconds_left
                .into_iter()
                .flatten()
                .any(|seconds| seconds < LAST_SECONDS);
        let level = held + usage.gpu.as_ref().and_then(|gpu| gpu.latest).unwrap_or(0);
        let is_news = self.looked.is_none_or(|(time, then)| {
            now - time > NEXT_LOOK.0 && level as f64 > then as f64 * NEXT_LOOK.1
        });
        if is_near && is_news {
            self.looked = Some((now, level));
        }
        is_near && is_news
    }

    /// A recorder that started late knows nothing of a higher peak before.
    pub fn note_recorded(&mut self, recorded: crate::report::Recorded) {
        let bytes =
            |recorded: &crate::report::Recorded| recorded.peak.as_ref().map(|peak| peak.bytes);
        self.recorded.truncate(1);
        self.recorded
            .retain(|highest| bytes(highest) > bytes(&recorded));
        self.recorded.push(recorded);
    }

    pub fn was_looked_at(&self) -> bool {
        self.looked.is_some()
    }

    pub fn is_restless(&self, now: Seconds) -> bool {
        now - self.restless_at < LINGER
    }

    pub fn calm_down(&mut self) {
        self.restless_at = Seconds::NEG_INFINITY;
    }

    /// `None` if it neither has a place nor wants one.
    pub fn claim(&self, placed_for: Option<Seconds>, now: Seconds) -> Option<Claim> {
        let is_rested = self
            .last_turn
            .is_none_or(|(_, not_before)| now >= not_before);
        let limits = [
            self.limit.and_then(|limit| limit.seconds_left),
            self.gpu_limit.as_ref().and_then(|limit| limit.seconds_left),
        ];
        (placed_for.is_some() || (self.is_restless(now) && is_rested)).then(|| Claim {
            placed_for,
            last_turn: self.last_turn.map(|(ended, _)| ended),
            seconds_to_limit: limits
                .into_iter()
                .flatten()
                .min()
                .map(|seconds| seconds as f64),
            has_findings: self.findings_not_outdated(now).is_some(),
            cycle: self.scale(),
        })
    }

    pub fn has_moved(&self) -> bool {
        self.history.watch.has_moved() || self.has_gpu_moved
    }

    /// For its host memory or its GPU memory.
    pub fn is_suspected(&self, usage: &Usage) -> bool {
        self.history.suspicion.is_some()
            || usage
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.past.suspicion.is_some())
    }

    /// `None` if they explain growth that ended, such as warm-up, and other growth has begun since.
    pub fn findings_not_outdated(&self, now: Seconds) -> Option<&Report> {
        let (made, report) = self.findings.as_ref()?;
        self.grown_for()
            .is_none_or(|seconds| *made >= now - seconds)
            .then_some(report)
    }

    /// Of the growth that there is now.
    pub fn current_findings(&self, now: Seconds) -> Option<&Report> {
        self.grown_for().and(self.findings_not_outdated(now))
    }

    /// The largest of the host's figure and the GPU's.
    fn largest(&self, figure: fn(&Growth) -> f64) -> Option<f64> {
        self.growth
            .iter()
            .chain(&self.gpu_growth)
            .map(figure)
            .reduce(f64::max)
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
