//! Where a job's start-up ends. What it imports and loads before its loop begins is no leak.

use crate::analysis::trend::{Point, net_rate};
use crate::observation::{MIB, Seconds};

/// Imports that follow one another this closely are one start-up: a model is built between two of them.
const IMPORT_PAUSE: Seconds = 5.0;
/// Even a large framework on a slow file server is imported by this age. Later imports are the job's own work.
const LATEST_IMPORT: Seconds = 300.0;

pub struct Imports {
    until: Seconds,
    latest_possible: Seconds,
    were_seen: bool,
}

impl Imports {
    /// For an observation that begins at `now`, of a job of that `age`.
    pub fn new(now: Seconds, age: Seconds) -> Self {
        Self {
            until: now,
            latest_possible: now - age + LATEST_IMPORT,
            were_seen: false,
        }
    }

    /// Returns whether this import is part of the start-up.
    pub fn note(&mut self, time: Seconds) -> bool {
        let follows_on = time - self.until <= IMPORT_PAUSE && time <= self.latest_possible;
        if follows_on {
            self.until = self.until.max(time);
            self.were_seen = true;
        }
        follows_on
    }

    pub fn ended(&self) -> Option<Seconds> {
        self.were_seen.then_some(self.until)
    }
}

/// When the floor first comes near the line that it follows in the second half. `None` if it starts there.
pub fn end_of_loading(points: &[Point]) -> Option<Seconds> {
    let (start, end) = (points.first()?.0, points.last()?.0);
    let middle = points.partition_point(|point| point.0 < (start + end) / 2.0);
    let rate = net_rate(&points[middle..])?.max(0.0);
    let mut floor: Vec<_> = points.iter().map(|point| point.1).collect();
    for index in (1..floor.len()).rev() {
        floor[index - 1] = floor[index - 1].min(floor[index]);
    }
    // Noise, or a tenth of what the second half gained, which is within the error of its rate.
    let tolerance = (rate * (end - start) / 20.0).max(MIB as f64);
    let on_line = |index: usize| floor[middle] - rate * (points[middle].0 - points[index].0);
    let first = (0..=middle).find(|index| on_line(*index) - floor[*index] <= tolerance)?;
    (first > 0).then_some(points[first].0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loading(shape: impl Fn(f64) -> f64) -> Option<Seconds> {
        let points: Vec<_> = (0..300)
            .map(|tick| f64::from(tick) / 10.0)
            .map(|t| (t, shape(t) * MIB as f64))
            .collect();
        end_of_loading(&points).map(f64::round)
    }

    #[test]
    fn loading_ends_where_the_steep_rise_does() {
        assert_eq!(loading(|t| (60.0 * t).min(300.0) + 4.0 * t), Some(5.0));
        assert_eq!(loading(|t| (60.0 * t).min(300.0)), Some(5.0));
        assert_eq!(
            loading(|t| 40.0 * t),
            None,
            "a job that dies while it loads has nothing else to show"
        );
    }

    #[test]
    fn a_late_import_and_those_of_an_old_job_are_no_start_up() {
        let mut young = Imports::new(100.0, 1.0);
        assert_eq!(
            [101.0, 104.0, 120.0].map(|time| young.note(time)),
            [true, true, false]
        );
        assert_eq!(young.ended(), Some(104.0));
        assert!(!Imports::new(100.0, 4000.0).note(101.0));
    }
}
