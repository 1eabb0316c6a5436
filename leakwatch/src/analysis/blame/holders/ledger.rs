//! Compares the scans of one process, and tells containers that keep growing from those that are
//! rebuilt or refilled, whose lengths can rise from scan to scan by chance.

use std::collections::HashMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::observation::{ContainerId, ContainerRow, HeapScan, Pid, Seconds};
use crate::report::{PythonHeap, TypeGrowth};

/// The first, and the latest ones.
const POINTS_KEPT: usize = 8;
const MAX_WITNESSES: usize = 400;
/// Without a witness, this many scans must rise at about one rate.
const CONVINCING_SCANS: usize = 5;
const MAX_UNEVENNESS: f64 = 1.6;
const MIN_OBJECTS_GAINED: u64 = 30;
const LISTED_TYPES: usize = 8;

#[derive(Clone, Copy)]
struct Point {
    time: Seconds,
    containers: u64,
    items: u64,
    bytes: f64,
    opacity: f64,
}

/// One container of a row, whose length is read far more often than the heap is scanned.
struct Witness {
    id: ContainerId,
    since: Seconds,
    /// Its first length and its highest.
    range: Option<(u64, u64)>,
    rises: u32,
    dismissed: Option<Seconds>,
}

struct Track {
    first: Point,
    last_scan: u32,
    /// Most rows never change, and cost no more than the above.
    change: Option<Box<(ContainerRow, Vec<Point>)>>,
}

/// A row that keeps growing.
pub struct Grower<'a> {
    pub row: &'a ContainerRow,
    pub items_per_second: f64,
    pub bytes_per_second: f64,
    pub opacity_per_item: f64,
}

#[derive(Default)]
pub struct HolderLedger {
    /// By a hash of the path.
    tracks: FxHashMap<u64, Track>,
    witnesses: FxHashMap<u64, Witness>,
    /// For each type: a time, and its objects in all and those reached.
    types: HashMap<String, Vec<(Seconds, u64, u64)>>,
    /// When the witnesses were last read.
    questioned: Seconds,
    pub scans: u32,
    /// Without its rows and types.
    pub latest: HeapScan,
}

fn push_bounded<T>(points: &mut Vec<T>, point: T) {
    if points.len() == POINTS_KEPT {
        points.remove(1);
    }
    points.push(point);
}

impl HolderLedger {
    pub fn note_scan(&mut self, mut scan: HeapScan) {
        self.scans += 1;
        let mut watched = Vec::new();
        for row in std::mem::take(&mut scan.rows) {
            let point = Point {
                time: row.read_at,
                containers: row.containers,
                items: row.items,
                bytes: row.bytes,
                opacity: row.opacity,
            };
            let key = FxBuildHasher.hash_one((&row.path, &row.container));
            let track = self.tracks.entry(key).or_insert(Track { first: point, last_scan: 0, change: None });
            let has_grown = row.items > track.first.items;
            // Before anything has grown, the likeliest are those nearest to the user's variables.
            let steps = row.path.matches(['.', '[']).count();
            watched.extend((has_grown || row.is_users).then_some((
                (!has_grown, steps, u64::MAX - row.items),
                key,
                row.largest,
            )));
            if track.change.is_some() || row.items != track.first.items {
                let mut points = track.change.take().map_or(vec![track.first], |change| change.1);
                push_bounded(&mut points, point);
                track.change = Some(Box::new((row, points)));
            }
            track.last_scan = self.scans;
        }
        // A row can be missing from one scan because something on its path changed under the read.
        self.tracks.retain(|_, track| track.last_scan + 1 >= self.scans);
        watched.sort_unstable_by_key(|(rank, ..)| *rank);
        let mut earlier = std::mem::take(&mut self.witnesses);
        for (_, key, id) in watched.into_iter().take(MAX_WITNESSES) {
            let kept = earlier
                .remove(&key)
                .filter(|witness| witness.dismissed.is_none() && (witness.rises > 0 || witness.id == id));
            self.witnesses.insert(
                key,
                kept.unwrap_or(Witness {
                    id,
                    since: scan.started + scan.seconds,
                    range: None,
                    rises: 0,
                    dismissed: None,
                }),
            );
        }
        let mut totals: HashMap<String, (u64, u64)> = HashMap::new();
        for count in std::mem::take(&mut scan.types) {
            let (all, reached) = totals.entry(count.name).or_default();
            (*all, *reached) = (*all + count.allocated.max(count.reached), *reached + count.reached);
        }
        self.types.retain(|name, _| totals.contains_key(name));
        totals.into_iter().for_each(|(name, (all, reached))| {
            push_bounded(self.types.entry(name).or_default(), (scan.started, all, reached))
        });
        self.latest = scan;
    }

    /// A witness that is gone, or has given back a good part of what it gained, is dismissed.
    pub fn question_witnesses(&mut self, length_of: impl Fn(&ContainerId) -> Option<u64>, now: Seconds) {
        self.questioned = now;
        for witness in self.witnesses.values_mut().filter(|witness| witness.dismissed.is_none()) {
            let holds_up = length_of(&witness.id).is_some_and(|length| {
                let (first, highest) = witness.range.unwrap_or((length, length));
                witness.rises += u32::from(length > highest);
                witness.range = Some((first, highest.max(length)));
                highest.saturating_sub(length) <= (highest - first) / 8
            });
            witness.dismissed = (!holds_up).then_some(now);
        }
    }

    /// An interpreter that shuts down frees its containers, which refutes nothing.
    pub fn rewind(&mut self, moment: Seconds) {
        self.witnesses
            .values_mut()
            .for_each(|witness| witness.dismissed = witness.dismissed.filter(|time| *time < moment));
    }

    pub fn growers(&self) -> impl Iterator<Item = Grower<'_>> {
        self.tracks.iter().filter_map(|(key, track)| {
            let (row, points) = track.change.as_deref()?;
            let (first, last) = (points[0], points[points.len() - 1]);
            let (seconds, gained) = (last.time - first.time, last.items as f64 - first.items as f64);
            // More containers of the usual size are the growth of whatever holds them.
            let in_new_containers =
                last.containers.saturating_sub(first.containers) as f64 * first.items as f64 / first.containers as f64;
            let rates = || {
                points
                    .windows(2)
                    .map(|pair| (pair[1].items as f64 - pair[0].items as f64) / (pair[1].time - pair[0].time))
            };
            let (slowest, fastest) = (rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max));
            let is_witnessed = self.witnesses.get(key).is_some_and(|witness| {
                witness.dismissed.is_none() && witness.rises >= 2 && self.questioned - witness.since >= seconds / 4.0
            });
            let is_even = points.len() >= CONVINCING_SCANS && fastest <= slowest * MAX_UNEVENNESS;
            let is_growing =
                gained >= 2.0 && in_new_containers < gained / 2.0 && slowest >= 0.0 && (is_witnessed || is_even);
            let per_item = |of: fn(&Point) -> f64| {
                if row.is_sampled { of(&last) / last.items as f64 } else { (of(&last) - of(&first)).max(0.0) / gained }
            };
            is_growing.then(|| Grower {
                row,
                items_per_second: gained / seconds,
                bytes_per_second: per_item(|point| point.bytes) * gained / seconds,
                opacity_per_item: per_item(|point| point.opacity),
            })
        })
    }

    pub fn summary(&self, pid: Pid) -> PythonHeap {
        let growth = |(name, points): (&String, &Vec<(Seconds, u64, u64)>)| {
            let (first, last) = (points[0], points[points.len() - 1]);
            let rate =
                |from: u64, to: u64| ((to as f64 - from as f64) / (last.0 - first.0) * 10.0).round().max(0.0) / 10.0;
            // A walk that was cut short says nothing about what cannot be reached.
            let unreached_per_second =
                if self.latest.is_capped { 0.0 } else { rate(first.1 - first.2, last.1 - last.2) };
            // Two scans can fall between two steps of the job.
            let rises = points.windows(2).filter(|pair| pair[1].1 > pair[0].1).count();
            let keeps_rising = 2 * rises >= points.len() && points.is_sorted_by_key(|point| point.1);
            (last.1 >= first.1 + MIN_OBJECTS_GAINED && keeps_rising).then(|| TypeGrowth {
                name: name.clone(),
                objects: last.1,
                objects_per_second: rate(first.1, last.1),
                unreached_per_second,
            })
        };
        let mut growing_types: Vec<_> = self.types.iter().filter_map(growth).collect();
        growing_types.sort_by(|a, b| b.objects_per_second.total_cmp(&a.objects_per_second).then(a.name.cmp(&b.name)));
        growing_types.truncate(LISTED_TYPES);
        let HeapScan { objects, seconds, collector_enabled, .. } = self.latest;
        PythonHeap {
            pid,
            scans: self.scans,
            objects,
            scan_seconds: (seconds * 100.0).round() / 100.0,
            collector_enabled,
            growing_types,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(ledger: &mut HolderLedger, time: Seconds, containers: u64, items: u64) {
        let row = ContainerRow { containers, items, is_users: true, read_at: time, ..Default::default() };
        ledger.note_scan(HeapScan { started: time, rows: vec![row], ..Default::default() });
    }

    /// A scan before and after, and a reading of the witness each second between them.
    fn witnessed(lengths: [u64; 5]) -> HolderLedger {
        let mut ledger = HolderLedger::default();
        scan(&mut ledger, 0.0, 1, lengths[0]);
        for (second, length) in (0..).zip(lengths) {
            ledger.question_witnesses(|_| Some(length), f64::from(second));
        }
        scan(&mut ledger, 4.0, 1, lengths[4]);
        ledger
    }

    fn rates(ledger: &HolderLedger) -> Vec<f64> {
        ledger.growers().map(|grower| grower.items_per_second).collect()
    }

    fn rates_from_scans_alone(containers_and_items: &[(u64, u64)]) -> Vec<f64> {
        let mut ledger = HolderLedger::default();
        for (second, &(containers, items)) in (0..).zip(containers_and_items) {
            scan(&mut ledger, f64::from(second), containers, items);
        }
        rates(&ledger)
    }

    #[test]
    fn a_witness_tells_growth_from_a_refill_and_from_one_step() {
        assert_eq!(rates(&witnessed([100, 110, 120, 130, 140])), [10.0]);
        assert!(rates(&witnessed([100, 150, 200, 20, 140])).is_empty());
        assert!(rates(&witnessed([100, 100, 140, 140, 140])).is_empty());
    }

    #[test]
    fn a_container_freed_at_shutdown_still_counts() {
        let mut ledger = witnessed([100, 110, 120, 130, 140]);
        ledger.question_witnesses(|_| None, 5.0);
        assert!(rates(&ledger).is_empty());
        ledger.rewind(4.5);
        assert_eq!(rates(&ledger), [10.0]);
    }

    #[test]
    fn without_a_witness_five_scans_must_rise_evenly() {
        let even = [10, 20, 30, 40, 50].map(|items| (1, items));
        assert_eq!(rates_from_scans_alone(&even), [10.0]);
        assert!(rates_from_scans_alone(&even[..4]).is_empty());
        assert!(rates_from_scans_alone(&[10, 12, 30, 33, 50].map(|items| (1, items))).is_empty());
    }

    #[test]
    fn more_containers_of_one_size_are_no_growing_container() {
        assert!(rates_from_scans_alone(&[1, 2, 3, 4, 5].map(|containers| (containers, 10 * containers))).is_empty());
    }
}
