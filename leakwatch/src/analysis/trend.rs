//! Whether a series grows over the time observed, and how fast.
//!
//! The test is on the floor: at each moment, the lowest that the series ever gets from then on.
//! Spikes and sawteeth leave the floor alone; only memory that is never given back raises it.

use crate::observation::{MIB, Seconds};
use crate::report::{Cycle, Reason};

pub type Point = (Seconds, f64);

const MIN_SECONDS: Seconds = 2.0;
const MIN_POINTS: usize = 5;
/// The floor is cut into this many equal rises, whose times show its shape.
const LEVELS: usize = 60;

#[derive(Clone, Debug)]
pub struct Trend {
    pub reason: Reason,
    /// Bytes a second from `since` on.
    pub rate: f64,
    /// Later than the start if that was warm-up.
    pub since: Seconds,
    /// The bytes that the reason speaks of: the rise, the fall, or a cycle's height.
    pub amount: f64,
    /// How long it has been level, or how long a cycle lasts.
    pub duration: Seconds,
    pub cycle: Option<Cycle>,
}

/// A stretch above the floor: memory that was later given back.
struct Excursion {
    /// The point at which the series is back on the floor.
    trough: usize,
    seconds: Seconds,
    height: f64,
    peak: f64,
}

struct Floor<'a> {
    points: &'a [Point],
    levels: Vec<f64>,
    /// The longest excursions, which set how long memory must stay before it counts as kept.
    cycles: Vec<Excursion>,
    /// The points between which the floor can be trusted.
    first: usize,
    last: usize,
}

impl<'a> Floor<'a> {
    /// Needs two points or more.
    fn of(points: &'a [Point]) -> Self {
        let mut levels: Vec<f64> = points.iter().map(|point| point.1).collect();
        for index in (1..levels.len()).rev() {
            levels[index - 1] = levels[index - 1].min(levels[index]);
        }
        let mut cycles = excursions(points, &levels);
        let longest = cycles.iter().map(|cycle| cycle.seconds).fold(0.0, f64::max);
        cycles.retain(|cycle| cycle.seconds >= longest / 2.0);

        let (start, end) = (points[0].0, points[points.len() - 1].0);
        // The newest memory may be a spike or a cycle's first half. From trough to trough is exact.
        let unconfirmed = longest.max(((end - start) / 50.0).min(0.3));
        let confirmed = points
            .partition_point(|point| point.0 <= end - unconfirmed)
            .saturating_sub(1);
        let trough_near = |cycle: Option<&Excursion>, edge: Seconds| {
            cycle
                .map(|cycle| cycle.trough)
                .filter(|trough| (points[*trough].0 - edge).abs() <= 1.5 * longest)
        };
        let last = trough_near(cycles.last(), end).unwrap_or(confirmed).max(1);
        let first = trough_near(cycles.first(), start)
            .filter(|trough| *trough < last)
            .unwrap_or(0);
        Self {
            points,
            levels,
            cycles,
            first,
            last,
        }
    }

    fn start(&self) -> Seconds {
        self.points[self.first].0
    }

    fn seconds(&self) -> Seconds {
        (self.points[self.last].0 - self.start()).max(f64::EPSILON)
    }

    fn rise(&self) -> f64 {
        self.levels[self.last] - self.levels[self.first]
    }

    fn index_at(&self, fraction: f64) -> usize {
        self.points
            .partition_point(|point| point.0 < self.start() + fraction * self.seconds())
            .min(self.last)
    }

    fn rise_between(&self, from: f64, to: f64) -> f64 {
        self.level_at(to) - self.level_at(from)
    }

    /// What rose in a long gap between points, as when a GPU is traced in stretches, is spread over the gap.
    fn level_at(&self, fraction: f64) -> f64 {
        let next = self.index_at(fraction);
        let previous = next.saturating_sub(1);
        let gap = self.points[next].0 - self.points[previous].0;
        let early = self.points[next].0 - (self.start() + fraction * self.seconds());
        let share = if gap > self.seconds() / 4.0 {
            (early / gap).max(0.0)
        } else {
            0.0
        };
        self.levels[next] - share * (self.levels[next] - self.levels[previous])
    }

    /// When the floor passed each level.
    fn crossings(&self) -> Vec<Seconds> {
        let level = |number: usize| {
            self.levels[self.first] + self.rise() * (number as f64 + 0.5) / LEVELS as f64
        };
        let crossing = |number| {
            self.levels
                .partition_point(|reached| *reached < level(number))
                .min(self.last)
        };
        (0..LEVELS)
            .map(|number| self.points[crossing(number)].0)
            .collect()
    }

    /// How far the lowest point of the second half lies below that of the first.
    fn fall(&self) -> f64 {
        let lowest = |part: &[Point]| {
            part.iter()
                .map(|point| point.1)
                .fold(f64::INFINITY, f64::min)
        };
        let middle = (self.points[0].0 + self.points[self.points.len() - 1].0) / 2.0;
        let (early, late) = self.points.split_at(
            self.points
                .partition_point(|point| point.0 <= middle)
                .min(self.points.len() - 1),
        );
        (lowest(early) - lowest(late)).max(0.0)
    }

    fn rate(&self) -> f64 {
        let half =
            (self.points[self.points.len() - 1].0 - self.points[0].0).max(f64::EPSILON) / 2.0;
        if self.fall() > self.rise() {
            -self.fall() / half
        } else {
            self.rise() / self.seconds()
        }
    }
}

fn excursions(points: &[Point], levels: &[f64]) -> Vec<Excursion> {
    const SIGNIFICANT: f64 = 2.0 * MIB as f64;
    let heights: Vec<f64> = points
        .iter()
        .zip(levels)
        .map(|(point, level)| point.1 - level)
        .collect();
    let mut found = Vec::new();
    let (mut left_at, mut height, mut peak) = (0, 0.0_f64, f64::MIN);
    for (index, point) in points.iter().enumerate() {
        // Troughs are never exactly alike, so coming most of the way down counts as a return.
        if heights[index] > (height / 5.0).max(SIGNIFICANT / 4.0) {
            (height, peak) = (height.max(heights[index]), peak.max(point.1));
            continue;
        }
        if height >= SIGNIFICANT {
            found.push(Excursion {
                trough: index,
                seconds: point.0 - points[left_at].0,
                height,
                peak,
            });
        }
        (left_at, height, peak) = (index, 0.0, f64::MIN);
    }
    found
}

/// The rate alone, with no verdict. `None` without two points.
pub fn net_rate(points: &[Point]) -> Option<f64> {
    (points.len() >= 2).then(|| Floor::of(points).rate())
}

impl Trend {
    /// In all, if it is rising.
    pub fn gain(&self) -> Option<u64> {
        (self.reason == Reason::Rising).then_some(self.amount as u64)
    }

    /// `None` without two points.
    pub fn of(points: &[Point], min_growth: f64) -> Option<Self> {
        let [first, .., last] = points else {
            return None;
        };
        let floor = Floor::of(points);
        let mut trend = Self {
            reason: Reason::Rising,
            rate: floor.rate(),
            since: first.0,
            amount: floor.rise(),
            duration: 0.0,
            cycle: None,
        };
        if points.len() < MIN_POINTS || last.0 - first.0 < MIN_SECONDS {
            trend.reason = Reason::TooShort;
        } else if floor.rise() < min_growth {
            trend.explain_small_rise(&floor, min_growth);
        } else {
            trend.explain_large_rise(&floor, min_growth);
        }
        Some(trend)
    }

    fn explain_small_rise(&mut self, floor: &Floor, min_growth: f64) {
        let each_third_rises = [0.0, 1.0, 2.0]
            .iter()
            .all(|third| floor.rise_between(third / 3.0, (third + 1.0) / 3.0) > floor.rise() / 5.0);
        let tall: Vec<_> = floor
            .cycles
            .iter()
            .filter(|cycle| cycle.height >= min_growth / 2.0)
            .collect();
        if floor.rise() >= min_growth / 4.0 && each_third_rises {
            self.reason = Reason::BelowMinimum;
        } else if let [first, .., last] = tall[..] {
            self.reason = Reason::ReleasedEachCycle;
            self.amount = tall.iter().map(|cycle| cycle.height).fold(0.0, f64::max);
            self.duration = (floor.points[last.trough].0 - floor.points[first.trough].0)
                / (tall.len() - 1) as f64;
        } else if floor.points[floor.points.len() - 1].1 - floor.levels[floor.last] >= min_growth
            && !tall.is_empty()
        {
            self.reason = Reason::WithinEarlierPeak;
        } else if floor.fall() >= min_growth {
            (self.reason, self.amount) = (Reason::Shrinking, floor.fall());
        } else {
            self.reason = Reason::Flat;
        }
    }

    fn explain_large_rise(&mut self, floor: &Floor, min_growth: f64) {
        let (seconds, crossings) = (floor.seconds(), floor.crossings());
        // Noise on a plateau can pass the last levels at any time.
        let climb = &crossings[..LEVELS - 2];
        let longest_pause = climb
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .fold(0.0, f64::max);
        let level_for = floor.start() + seconds - climb[climb.len() - 1];
        let late_rise = floor.rise_between(0.5, 1.0);
        let is_one_step = crossings[LEVELS - 3] - crossings[2] < seconds / 12.0;
        let has_stopped = level_for > (2.0 * longest_pause).max(seconds / 5.0);
        let slows = late_rise < floor.rise() / 4.0
            && (longest_pause < seconds / 4.0 || late_rise < floor.rise() / 8.0);

        // A steep start may be warm-up that hides a slower leak: the second half then decides.
        if (slows || is_one_step) && late_rise >= min_growth && late_rise < floor.rise() / 2.0 {
            let late = Self::of(&floor.points[floor.index_at(0.5).max(1)..], min_growth);
            if let Some(late) = late.filter(|late| late.reason == Reason::Rising) {
                *self = late;
                return;
            }
        }
        let ends_below = |cycle: &Excursion| {
            cycle.seconds > seconds / 8.0
                && floor.levels[floor.last] < cycle.peak + min_growth / 2.0
        };
        self.duration = level_for;
        self.reason = match &floor.cycles[..] {
            [only] if ends_below(only) => Reason::WithinEarlierPeak,
            _ if is_one_step && level_for < seconds / 3.0 => Reason::RecentStep,
            _ if is_one_step => Reason::SteppedUp,
            _ if has_stopped
                || (slows && late_rise < min_growth / 4.0 && longest_pause < seconds / 4.0) =>
            {
                Reason::LevelledOff
            }
            _ if slows => Reason::Slowing,
            _ => Reason::Rising,
        };
        match self.reason {
            Reason::Rising => self.cycle = steps(&crossings, floor.rise()),
            Reason::LevelledOff | Reason::SteppedUp => {
                let recent = (level_for / seconds).clamp(0.2, 1.0) * 0.9;
                self.rate = floor.rise_between(1.0 - recent, 1.0) / (recent * seconds);
                self.duration = level_for.max(recent * seconds);
            }
            _ => {}
        }
    }
}

/// The size and period of the floor's steps, if it rises in steps of like size.
fn steps(crossings: &[Seconds], rise: f64) -> Option<Cycle> {
    const MIN_PERIOD: Seconds = 1.5;
    let longest_pause = crossings
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .fold(0.0, f64::max);
    let steps: Vec<_> = crossings
        .chunk_by(|earlier, later| later - earlier < longest_pause / 2.0)
        .collect();
    let (first, last) = (
        steps.first()?,
        steps
            .last()
            .filter(|_| (2..=LEVELS / 3).contains(&steps.len()))?,
    );
    let seconds = (last[last.len() / 2] - first[first.len() / 2]) / (steps.len() - 1) as f64;
    let is_step = |step: &&[Seconds]| {
        step[step.len() - 1] - step[0] < seconds / 2.0 && step.len() * steps.len() * 2 >= LEVELS
    };
    (seconds >= MIN_PERIOD && steps.iter().all(is_step)).then(|| Cycle {
        bytes: (rise / steps.len() as f64) as u64,
        seconds,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Verdict;

    /// Twenty seconds of a shape given in MiB, with a little noise.
    fn trend(shape: impl Fn(f64) -> f64) -> Trend {
        let mut random = fastrand::Rng::with_seed(7);
        let times = (0..=200).map(|tick| f64::from(tick) / 10.0);
        let points: Vec<_> = times
            .map(|t| (t, (300.0 + shape(t) + random.f64() * 0.3) * MIB as f64))
            .collect();
        Trend::of(&points, 8.0 * MIB as f64).unwrap()
    }

    fn assert_grows(trend: &Trend, mib_per_second: f64) {
        assert_eq!(trend.reason, Reason::Rising, "{trend:?}");
        assert!(
            (trend.rate / MIB as f64 / mib_per_second - 1.0).abs() < 0.12,
            "{trend:?}"
        );
    }

    fn phases(period: f64) -> impl Iterator<Item = f64> {
        (1..10).map(move |tenth| f64::from(tenth) * period / 10.0)
    }

    #[test]
    fn a_leak_is_measured_through_spikes_sawteeth_and_warm_up() {
        assert_grows(&trend(|t| 0.5 * t), 0.5);
        assert_grows(&trend(|t| t + (50.0 * t).min(200.0)), 1.0);
        for phase in phases(3.0) {
            assert_grows(
                &trend(|t| 4.0 * t + if (t + phase) % 1.0 < 0.2 { 100.0 } else { 0.0 }),
                4.0,
            );
            assert_grows(&trend(|t| 2.0 * t + 30.0 * ((t + phase) % 3.0)), 2.0);
        }
    }

    #[test]
    fn steps_are_growth_with_a_period() {
        for phase in phases(10.0) {
            let found = trend(|t| 50.0 * ((t + phase) / 10.0).floor());
            assert_grows(&found, 5.0);
            let cycle = found.cycle.unwrap();
            assert_eq!(
                (cycle.bytes.div_ceil(MIB / 2) / 2, cycle.seconds.round()),
                (50, 10.0)
            );
        }
        assert_eq!(trend(|t| 4.0 * t).cycle, None);
    }

    #[test]
    fn healthy_shapes_are_told_why() {
        assert_eq!(trend(|_| 0.0).reason, Reason::Flat);
        assert_eq!(trend(|t| -3.0 * t).reason, Reason::Shrinking);
        assert_eq!(trend(|t| (8.0 * t).min(40.0)).reason, Reason::LevelledOff);
        assert_eq!(trend(|t| (8.0 * t).min(110.0)).reason, Reason::LevelledOff);
        assert_eq!(
            trend(|t| if t > 6.0 { 500.0 } else { 0.0 }).reason,
            Reason::SteppedUp
        );
        for period in [1.0, 3.0, 7.0] {
            for phase in phases(period) {
                assert_eq!(
                    trend(|t| 8.0 * ((t + phase) % period)).reason,
                    Reason::ReleasedEachCycle,
                    "{period} {phase}"
                );
            }
        }
    }

    #[test]
    fn what_cannot_be_known_yet_is_not_called_growth() {
        assert_eq!(trend(|t| 0.25 * t).reason, Reason::BelowMinimum);
        assert_eq!(
            trend(|t| if t > 18.0 { 500.0 } else { 0.0 }).reason,
            Reason::RecentStep
        );
        assert_ne!(
            trend(|t| 100.0 * (1.0 - (-t / 4.0).exp())).reason.verdict(),
            Verdict::Growing
        );
        for phase in phases(14.0) {
            assert_ne!(
                trend(|t| 8.0 * ((t + phase) % 14.0)).reason.verdict(),
                Verdict::Growing,
                "{phase}"
            );
        }
    }
}
