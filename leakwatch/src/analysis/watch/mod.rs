//! The always-on trend test. It has three levels: growth, which starts attribution; suspicion, which is worth a look;
//! and the alert that a limit will be reached, which wakes people.

mod level;
mod pyramid;
#[cfg(test)]
mod simulation;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::level::{Climb, Level};
use self::pyramid::{Block, Pyramid, Scale, Tick};
use crate::observation::{Ceiling, Seconds};
use crate::report::{Cause, Suspicion};

/// Dips shorter than this are left out of the second pyramid.
const DIP_SECONDS: usize = 30;
const DIPS_ARE_COMMON: Tick = 5400;
/// Time in which the daemon did not run counts as no more than this.
const MAX_GAP: Seconds = 30.0;
/// Rises in a row that tell lasting growth from a few unrelated steps.
const LASTING_RISES: u32 = 6;
/// A rise must be this many times what the job has been seen to release.
const RELEASE_MARGIN: f32 = 2.5;
const RISE_IN_WOBBLES: f32 = 14.0;
/// Rises and cycles must be this many times the usual change between two readings.
const RISE_IN_JITTERS: f32 = 4.5;
const CYCLE_IN_JITTERS: f32 = 10.0;
/// Cycles raise a suspicion once the floor has risen by this many times `min_growth`.
const SUSPICIOUS_RISE: f32 = 8.0;
const NEAR_LIMIT_HEADROOM: f64 = 0.2;
/// Growth that ends at a limit this soon alerts however new it is: a minute, and the error of a young rate.
const SHORTEST_FORECAST: Seconds = 65.0;
/// Smooth growth may be a warm-up or an epoch's upswing, so it is trusted to go on for this share of the time that it
/// has lasted. Chosen in the simulation: a larger share warns earlier, and of more teeth that turn back in time.
const FORECAST_SHARE: f64 = 0.2;
/// The same, once whole cycles have come and gone and each has left more behind.
const FORECAST_SHARE_OF_CYCLES: f64 = 1.0;

#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub min_growth: u64,
    pub suspect_after: Seconds,
}

impl Thresholds {
    /// A young job's floor rises over its first cycles just as a leak's does.
    pub fn warm_up(&self) -> Seconds {
        self.suspect_after * 2.0 / 3.0
    }

    /// How far ahead an alert looks, unless a cycle is longer: an hour, or more for an operator who is patient.
    fn longest_forecast(&self) -> Seconds {
        (self.suspect_after * 2.0).max(3600.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub rate: f64,
    /// How long it has been seen for.
    pub seconds: Seconds,
    /// The shortest time over which it shows: a cycle or more.
    pub scale: Seconds,
    /// How far the next peak is expected to stand above the latest reading.
    pub peak_above_now: f64,
    pub suspicion: Option<Cause>,
    /// The share of `rate` that the latest readings bear out. A climb outlasts the growth that it follows.
    pub momentum: f64,
}

impl Growth {
    /// It is a peak that hits a limit.
    pub fn is_near(
        &self,
        ceiling: &Ceiling,
        seconds_left: Seconds,
        thresholds: &Thresholds,
    ) -> bool {
        ceiling.headroom as f64 - self.peak_above_now < ceiling.bytes as f64 * NEAR_LIMIT_HEADROOM
            && seconds_left < thresholds.suspect_after
    }

    /// Whether this growth can be trusted to go on for the `seconds_left` that its rate gives until a limit.
    pub fn will_reach(&self, seconds_left: Seconds, thresholds: &Thresholds) -> bool {
        // Until growth is suspected, an earlier peak may be the top of this same upswing and not one more to come.
        let seconds_left = seconds_left
            + if self.suspicion.is_some() {
                0.0
            } else {
                self.peak_above_now / self.rate
            };
        let share = if self.suspicion == Some(Cause::FloorRose) {
            FORECAST_SHARE_OF_CYCLES
        } else {
            FORECAST_SHARE
        };
        let trusted = (self.seconds * share).min(thresholds.longest_forecast().max(self.scale));
        self.momentum > 0.0 && seconds_left <= trusted.max(SHORTEST_FORECAST) * self.momentum
    }

    /// An `earlier` suspicion keeps its start, whatever the cause is now.
    pub fn renew_suspicion(
        &self,
        earlier: Option<Suspicion>,
        is_near: bool,
        unix_now: Seconds,
    ) -> Option<Suspicion> {
        let since_unix_seconds = earlier.map_or(unix_now, |earlier| earlier.since_unix_seconds);
        self.suspicion
            .or(is_near.then_some(Cause::LimitNear))
            .map(|cause| Suspicion {
                cause,
                since_unix_seconds,
            })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Moving {
    /// The job's age at tick 0.
    age_at_start: Seconds,
    clock: Seconds,
    /// Of the second in progress.
    open: f32,
    range: (f32, f32),
    recent_highs: VecDeque<f32>,
    /// The usual change between two readings: noise, and how far a reading can miss a trough.
    jitter: f32,
    /// Of the readings, and of their highest over the last [`DIP_SECONDS`].
    #[serde(rename = "ladders")]
    pyramids: [Pyramid; 2],
    growth: Level,
    suspicion: Level,
}

/// Its serialised form is stored, so that a restarted daemon carries on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watch {
    first: Option<f32>,
    /// The job's age and its bytes.
    last: (Seconds, f32),
    /// Most processes of a host never move, and cost nothing.
    moving: Option<Box<Moving>>,
}

impl Watch {
    pub fn push(&mut self, age: Seconds, bytes: f64, thresholds: &Thresholds) {
        let (bytes, first) = (bytes as f32, *self.first.get_or_insert(bytes as f32));
        let (last_age, last) = std::mem::replace(&mut self.last, (age, bytes));
        if self.moving.is_none() && (bytes - first).abs() < thresholds.min_growth as f32 / 8.0 {
            return;
        }
        let moving = self
            .moving
            .get_or_insert_with(|| Box::new(Moving::new(last_age, last)));
        let before = moving.clock as Tick;
        moving.clock += (age - last_age).clamp(0.0, MAX_GAP);
        for tick in before + 1..=moving.clock as Tick {
            moving.end_second(tick, last, thresholds);
        }
        moving.range = (moving.range.0.min(bytes), moving.range.1.max(bytes));
        // Clipped, so that steps and releases hardly count.
        let change = (bytes - last)
            .abs()
            .min(3.0 * moving.jitter + thresholds.min_growth as f32 / 8.0);
        moving.jitter += (change - moving.jitter) / 64.0;
    }

    pub fn last_bytes(&self) -> Option<f64> {
        self.first.map(|_| self.last.1.into())
    }

    pub fn has_moved(&self) -> bool {
        self.moving.is_some()
    }

    /// Whether the job will reach a limit on the bytes that are pushed here. For a limit on anything else, such as
    /// `/dev/shm`, give its own time left to [`Growth::will_reach`].
    pub fn alert(&self, ceiling: &Ceiling, thresholds: &Thresholds) -> bool {
        let Some(moving) = &self.moving else {
            return false;
        };
        let (pyramid, headroom) = (&moving.pyramids[0], ceiling.headroom as f64);
        let growth_reaches = |growth: Growth| {
            growth.rate > 0.0
                && growth.will_reach((headroom - growth.peak_above_now) / growth.rate, thresholds)
        };
        // An upswing is no growth while earlier ones were given back, yet one that outgrows them all can kill.
        let upswing_reaches = |scale: &Scale| {
            let (run, risen_since) = (scale.run, f64::from(self.last.1 - scale.low()));
            let share = FORECAST_SHARE
                .min(thresholds.longest_forecast() / f64::from(run.rises * scale.width));
            risen_since >= 0.0
                && headroom + risen_since <= share * f64::from(run.bytes)
                && pyramid.sets_record(scale)
        };
        self.growth().is_some_and(growth_reaches) || pyramid.scales().any(upswing_reaches)
    }

    pub fn growth(&self) -> Option<Growth> {
        let moving = self.moving.as_ref()?;
        let climb = moving
            .suspicion
            .climb
            .as_ref()
            .or(moving.growth.climb.as_ref())?;
        let highs = moving.pyramids[0].highs(climb.width()..=4 * climb.width());
        let as_of_now = |(time, high): (Tick, f32)| {
            f64::from(high) + climb.rate * (moving.clock - f64::from(time.max(climb.since)))
        };
        let peak = highs.map(as_of_now).fold(0.0, f64::max);
        Some(Growth {
            rate: climb.rate,
            seconds: moving.clock - f64::from(climb.since),
            scale: climb.width().into(),
            peak_above_now: (peak - f64::from(self.last.1)).max(0.0),
            suspicion: climb.cause,
            momentum: moving.momentum(climb),
        })
    }
}

impl Moving {
    fn new(age: Seconds, bytes: f32) -> Self {
        let (recent_highs, pyramids, growth, suspicion) = Default::default();
        Self {
            age_at_start: age,
            clock: 0.0,
            open: bytes,
            range: (bytes, bytes),
            recent_highs,
            jitter: 0.0,
            pyramids,
            growth,
            suspicion,
        }
    }

    fn momentum(&self, climb: &Climb) -> f64 {
        if climb.has_paused(self.clock as Tick) {
            return 0.0;
        }
        // Growth that shows within seconds is smooth enough for the last seconds to tell its present rate.
        let Some(latest) = self.recent_highs.back() else {
            return 1.0;
        };
        let lasted = (self.clock as Tick - climb.since) as usize;
        let earlier = self
            .recent_highs
            .iter()
            .rev()
            .enumerate()
            .take(lasted)
            .skip(2 * climb.width() as usize);
        let shares = earlier.map(|(ago, high)| f64::from(latest - high) / ago as f64 / climb.rate);
        shares.fold(1.0, f64::min).max(0.0)
    }

    fn end_second(&mut self, now: Tick, close: f32, thresholds: &Thresholds) {
        let (low, high) = std::mem::replace(&mut self.range, (close, close));
        let gain = close - std::mem::replace(&mut self.open, close);
        let envelope = |highs: &VecDeque<f32>| highs.iter().copied().reduce(f32::max);
        let earlier = envelope(&self.recent_highs).unwrap_or(low);
        if self.recent_highs.len() == DIP_SECONDS {
            self.recent_highs.pop_front();
        }
        self.recent_highs.push_back(high);
        let undipped = envelope(&self.recent_highs).unwrap_or(high);
        let fall = high - low - gain.max(0.0);
        let second = |low, high, gain: f32| Block {
            low,
            low_at: now,
            high,
            high_at: now,
            fall,
            gains: [gain / 2.0; 2],
            lurch: 0.0,
        };
        let seconds = [
            second(low, high, gain),
            second(undipped.min(earlier), undipped, undipped - earlier),
        ];

        let min_growth = thresholds.min_growth as f32;
        let least_rise = min_growth.max(RISE_IN_JITTERS * self.jitter);
        let least_cycle = (4.0 * min_growth).max(CYCLE_IN_JITTERS * self.jitter);
        for (index, (pyramid, second)) in self.pyramids.iter_mut().zip(seconds).enumerate() {
            pyramid.push(now, second, |scale, nearby_release| {
                self.growth.follow(now, index, scale);
                self.suspicion.follow(now, index, scale);
                let Some(pattern) = scale.pattern() else {
                    return;
                };
                // Long blocks nearly all hold a dip. In short ones, the peaks of a cycle vary too much.
                let is_trusted = match (index, scale.width >= DIPS_ARE_COMMON) {
                    (0, is_long) => !is_long,
                    (_, is_long) => is_long || pattern.bytes >= pattern.least_fall / 4.0,
                };
                let noise = (RELEASE_MARGIN * scale.release).max(RISE_IN_WOBBLES * scale.wobble);
                if !is_trusted || pattern.bytes < least_rise.max(noise) {
                    return;
                }
                let has_cycles = pattern.least_cycle >= least_cycle;
                let is_warm =
                    self.age_at_start + f64::from(pattern.first_low_at) >= thresholds.warm_up();
                let has_lasted = scale.run.rises >= LASTING_RISES
                    && f64::from(scale.run.rises * scale.width) >= thresholds.suspect_after
                    && (has_cycles || scale.run.bytes >= RELEASE_MARGIN * nearby_release);
                let cause =
                    if has_cycles && is_warm && pattern.bytes >= SUSPICIOUS_RISE * min_growth {
                        Some(Cause::FloorRose)
                    } else {
                        has_lasted.then_some(Cause::Lasted)
                    };
                if pattern.first_low_at >= self.growth.cleared_at {
                    self.growth.note(now, index, scale, None);
                }
                if pattern.first_low_at >= self.suspicion.cleared_at
                    && (has_lasted
                        || ((cause.is_some() || (self.suspicion.climb.is_some() && has_cycles))
                            && self.suspicion.is_seconded(now, scale)))
                {
                    self.suspicion.note(now, index, scale, cause);
                }
            });
        }
        let max_pause = (thresholds.suspect_after / 3.0) as Tick;
        self.growth.expire(now, max_pause);
        self.suspicion.expire(now, max_pause);
    }
}

/// How soon memory that moves at `bytes_per_second` is read again: a fast cycle's troughs are brief.
pub fn reading_interval(bytes_per_second: f64) -> Seconds {
    const BYTES_BETWEEN_READINGS: f64 = (8 << 20) as f64;
    (BYTES_BETWEEN_READINGS / bytes_per_second).clamp(0.1, 1.0)
}
