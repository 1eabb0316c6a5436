//! The counts of objects by type over the scans, garbage included.

use std::collections::BTreeMap;

use crate::observation::{Seconds, TypeCount};
use crate::report::TypeGrowth;

/// The first, and the latest ones.
const POINTS_KEPT: usize = 8;
const MIN_OBJECTS_GAINED: u64 = 30;
const LISTED_TYPES: usize = 8;

#[derive(Clone, Copy, Default)]
struct Count {
    time: Seconds,
    all: u64,
    reached: u64,
}

#[derive(Clone, Default)]
pub struct TypeCounts(BTreeMap<String, Vec<Count>>);

impl TypeCounts {
    pub fn note(&mut self, counts: Vec<TypeCount>, time: Seconds) {
        let mut totals: BTreeMap<String, Count> = BTreeMap::new();
        for count in counts {
            let total = totals.entry(count.name).or_insert(Count {
                time,
                ..Count::default()
            });
            total.all = total.all.saturating_add(count.allocated.max(count.reached));
            total.reached = total.reached.saturating_add(count.reached);
        }
        self.0.retain(|name, _| totals.contains_key(name));
        for (name, total) in totals {
            let points = self.0.entry(name).or_default();
            if points.len() == POINTS_KEPT {
                points.remove(1);
            }
            points.push(total);
        }
    }

    /// A walk that was cut short says nothing about what cannot be reached.
    pub fn growing(&self, is_capped: bool) -> Vec<TypeGrowth> {
        let growth = |(name, points): (&String, &Vec<Count>)| {
            let (first, last) = (points[0], points[points.len() - 1]);
            let rate = |of: fn(Count) -> u64| {
                ((of(last) as f64 - of(first) as f64) / (last.time - first.time) * 10.0)
                    .round()
                    .max(0.0)
                    / 10.0
            };
            // Two scans can fall between two steps of the job.
            let rises = points
                .windows(2)
                .filter(|pair| pair[1].all > pair[0].all)
                .count();
            let keeps_rising =
                2 * rises >= points.len() && points.is_sorted_by_key(|point| point.all);
            (keeps_rising && last.all - first.all >= MIN_OBJECTS_GAINED).then(|| TypeGrowth {
                name: name.clone(),
                objects: last.all,
                objects_per_second: rate(|count| count.all),
                unreached_per_second: if is_capped {
                    0.0
                } else {
                    rate(|count| count.all - count.reached)
                },
            })
        };
        let mut growing: Vec<_> = self.0.iter().filter_map(growth).collect();
        growing.sort_by(|a, b| {
            b.objects_per_second
                .total_cmp(&a.objects_per_second)
                .then(a.name.cmp(&b.name))
        });
        growing.truncate(LISTED_TYPES);
        growing
    }
}
