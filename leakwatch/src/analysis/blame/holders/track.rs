//! One path's history over the scans.

use super::probes::LengthProbe;
use crate::observation::{PathRow, Reach, RowKey, Seconds};

/// The first, and the latest that differ.
const POINTS_KEPT: usize = 8;

#[derive(Clone, Copy)]
pub struct Point {
    pub time: Seconds,
    pub objects: u64,
    pub containers: u64,
    pub items: u64,
    pub reached: Reach,
    pub retained_bytes: u64,
}

impl Point {
    fn of(row: &PathRow) -> Self {
        let PathRow {
            objects,
            containers,
            items,
            reached,
            retained_bytes,
            ..
        } = *row;
        Self {
            time: row.read_at,
            objects,
            containers,
            items,
            reached,
            retained_bytes,
        }
    }

    pub fn bytes(&self) -> f64 {
        self.reached.total_bytes() as f64
    }
}

#[derive(Clone)]
pub struct Track {
    /// As it was last seen.
    pub row: PathRow,
    pub parent: Option<RowKey>,
    pub points: Vec<Point>,
    /// How many scans in a row have looked for it in vain.
    pub misses: u32,
    /// The path has named another object since it was first seen.
    pub is_rebound: bool,
    pub probe: Option<LengthProbe>,
    /// When an earlier probe last saw it shrink.
    pub shrank_at: Option<Seconds>,
}

impl Track {
    pub fn new(row: PathRow, parent: Option<RowKey>) -> Self {
        let points = vec![Point::of(&row)];
        Self {
            row,
            parent,
            points,
            misses: 0,
            is_rebound: false,
            probe: None,
            shrank_at: None,
        }
    }

    pub fn note(&mut self, row: PathRow, parent: Option<RowKey>) {
        if self.points.len() == POINTS_KEPT {
            // Dropping the pauses keeps the rises of what grows once an epoch.
            let is_pause = |three: &[Point]| {
                three
                    .iter()
                    .all(|point| (point.items, point.reached) == (three[0].items, three[0].reached))
            };
            self.points
                .remove(1 + self.points.windows(3).position(is_pause).unwrap_or(0));
        }
        self.points.push(Point::of(&row));
        self.is_rebound |= row.objects == 1 && row.largest.address != self.row.largest.address;
        self.row = row;
        self.parent = parent;
        self.misses = 0;
    }

    pub fn readings(&self, of: impl Fn(&Point) -> f64) -> Vec<(Seconds, f64)> {
        self.points
            .iter()
            .map(|point| (point.time, of(point)))
            .collect()
    }

    pub fn has_grown(&self) -> bool {
        let first = &self.points[0];
        self.row.items > first.items
            || (self.row.containers == 0
                && self.row.reached.total_bytes() > first.reached.total_bytes())
    }

    /// Whether a length probe has seen it rise time and again, over a good part of the time that the scans cover.
    pub fn keeps_rising(&self, probed_at: Seconds) -> bool {
        let seconds = self.row.read_at - self.points[0].time;
        self.probe.is_some_and(|probe| {
            probe.ended.is_none() && probe.rises >= 2 && probed_at - probe.since >= seconds / 4.0
        })
    }

    /// Over the time that the latest points cover.
    pub fn has_shrunk(&self) -> bool {
        let since = self.points[usize::from(self.points.len() == POINTS_KEPT)].time;
        self.probe
            .and_then(|probe| probe.shrank_at())
            .or(self.shrank_at)
            .is_some_and(|time| time >= since)
    }
}
