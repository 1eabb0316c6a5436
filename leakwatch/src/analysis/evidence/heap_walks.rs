//! What the walks of one process's glibc heaps found, over time.

use std::collections::BTreeMap;

use crate::observation::{HeapWalk, Occupant, Seconds, Tally};

const MAX_HEAP_WALKS: usize = 32;

#[derive(Default)]
pub struct HeapWalkLog(Vec<(Seconds, BTreeMap<Occupant, Tally>)>);

impl HeapWalkLog {
    pub fn push(&mut self, time: Seconds, heap_walk: HeapWalk) {
        if self.0.len() == MAX_HEAP_WALKS {
            self.0.remove(MAX_HEAP_WALKS / 2);
        }
        self.0.push((time, heap_walk.occupants));
    }

    pub fn latest(&self) -> Option<&BTreeMap<Occupant, Tally>> {
        self.0.last().map(|(_, occupants)| occupants)
    }

    pub fn rewind(&mut self, moment: Seconds) {
        self.0.retain(|(time, _)| *time <= moment);
    }

    /// Bytes a second for each occupant, from the medians of the first few and the last few
    /// heap walks: each one catches the job at another point of its step.
    pub fn rates(&self) -> Option<BTreeMap<Occupant, f64>> {
        let few = if self.0.len() >= 6 { 3 } else { 1 };
        let (early, late) = (self.0.get(..few)?, &self.0[self.0.len() - few..]);
        let seconds = late[few / 2].0 - early[few / 2].0;
        let median = |heap_walks: &[(Seconds, BTreeMap<Occupant, Tally>)], occupant| {
            let mut bytes: Vec<_> = heap_walks
                .iter()
                .map(|(_, c)| {
                    c.get(occupant)
                        .map_or(0, |tally: &Tally| tally.resident_bytes)
                })
                .collect();
            bytes.sort_unstable();
            bytes[few / 2] as f64
        };
        let occupants = early
            .iter()
            .chain(late)
            .flat_map(|(_, heap_walk)| heap_walk.keys());
        (seconds > 0.0).then(|| {
            occupants
                .map(|occupant| {
                    (
                        *occupant,
                        (median(late, occupant) - median(early, occupant)) / seconds,
                    )
                })
                .collect()
        })
    }
}
