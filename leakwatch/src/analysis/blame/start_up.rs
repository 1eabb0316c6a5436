//! Where a job's start-up ends. What it imports and loads before its loop begins is no leak.

use std::collections::BTreeMap;

use crate::analysis::trend::{Point, net_rate};
use crate::observation::{MIB, Pid, Seconds};

/// Imports that follow one another this closely are one start-up: a model is built between two of them.
const IMPORT_PAUSE: Seconds = 5.0;
/// Even a large framework on a slow file server is imported by this age. Later imports are the job's own work.
const LATEST_IMPORT: Seconds = 300.0;

/// The processes that are there when an observation begins have all joined within this time.
const FIRST_MOMENT: Seconds = 0.5;

pub struct Imports {
    began: Seconds,
    is_from_start: bool,
    until: Seconds,
    latest_possible: Seconds,
    were_seen: bool,
    /// The processes that are part of the start-up, and when each was last seen to start or import.
    starting: BTreeMap<Pid, Seconds>,
}

impl Imports {
    /// For an observation that begins at `now`. With no `age`, the job begins then too.
    pub fn new(now: Seconds, age: Option<Seconds>) -> Self {
        Self {
            began: now,
            is_from_start: age.is_none(),
            until: now,
            latest_possible: now - age.unwrap_or(0.0) + LATEST_IMPORT,
            were_seen: false,
            starting: BTreeMap::new(),
        }
    }

    fn follows_on(&self, time: Seconds) -> bool {
        time - self.until <= IMPORT_PAUSE && time <= self.latest_possible
    }

    /// A launcher's ranks are part of the start-up. Workers that a loop starts, each with its own imports, are not.
    pub fn join(&mut self, pid: Pid, parent: Pid, time: Seconds) {
        let parent_starts = self
            .starting
            .get(&parent)
            .is_some_and(|seen| time - seen <= IMPORT_PAUSE);
        if parent_starts || (self.is_from_start && self.starting.is_empty()) {
            self.starting.insert(pid, time);
        } else if time - self.began <= FIRST_MOMENT {
            self.starting.insert(pid, Seconds::NEG_INFINITY);
        }
        if !self.follows_on(time) {
            self.is_from_start = false;
            self.starting.clear();
        }
    }

    /// Returns whether this import is part of the start-up.
    pub fn note(&mut self, pid: Pid, time: Seconds) -> bool {
        let follows_on = self.follows_on(time);
        let Some(seen) = self.starting.get_mut(&pid).filter(|_| follows_on) else {
            return false;
        };
        *seen = time;
        self.until = self.until.max(time);
        self.were_seen = true;
        true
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
    // The last of the loading lies within the tolerance, but is still far steeper than the line.
    let is_steep = |index: &usize| {
        floor[*index] - floor[index - 1]
            > 4.0 * rate * (points[*index].0 - points[index - 1].0) + (MIB / 8) as f64
    };
    let soon_after =
        (first + 1..=middle).take_while(|index| points[*index].0 - points[first].0 <= 1.0);
    (first > 0).then(|| points[soon_after.filter(is_steep).last().unwrap_or(first)].0)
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
        let of_age = |age| {
            let mut imports = Imports::new(100.0, Some(age));
            imports.join(1, 0, 100.0);
            imports
        };
        let mut young = of_age(1.0);
        assert_eq!(
            [101.0, 104.0, 120.0].map(|time| young.note(1, time)),
            [true, true, false]
        );
        assert_eq!(young.ended(), Some(104.0));
        assert!(!of_age(4000.0).note(1, 101.0));
    }

    #[test]
    fn a_launchers_ranks_start_up_and_each_epochs_workers_do_not() {
        let mut imports = Imports::new(0.0, None);
        imports.join(1, 0, 0.0);
        assert!(imports.note(1, 2.0));
        imports.join(2, 1, 3.0);
        assert!(imports.note(2, 6.0));
        for (worker, time) in (3..).zip([8.0, 12.0, 16.0]) {
            imports.join(worker, 2, time);
            imports.note(worker, time + 1.0);
        }
        assert_eq!(imports.ended(), Some(9.0));
    }

    #[test]
    fn the_last_bytes_of_the_loading_are_start_up_too() {
        let height = |time: f64| (time * 49.5).min(150.0) + 2.0 * (time - 3.0).max(0.0);
        let points: Vec<_> = (0..250)
            .map(|step| f64::from(step) / 10.0)
            .map(|time| (time, height(time) * MIB as f64))
            .collect();
        assert_eq!(end_of_loading(&points), Some(3.1));
    }
}
