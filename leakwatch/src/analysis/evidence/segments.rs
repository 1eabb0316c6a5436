//! The ledger of shared-memory segments. Their sizes are exact; samples only say whose they are.

use rustc_hash::FxHashMap;

use super::lives::Life;
use crate::observation::{FileId, Pid, Seconds, Segment, StackId};

const MAX_FINISHED: usize = 50_000;
/// A segment is noticed by a sample up to this long before a reading shows it.
const GRACE: Seconds = 10.0;

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub creator: Option<(Pid, Option<StackId>)>,
    pub toucher: Option<StackId>,
    pub samples: u64,
    /// `None` until a reading shows it.
    pub latest: Option<Segment>,
    /// One for each time that it grew.
    pub lives: Vec<Life>,
    noticed: Seconds,
}

#[derive(Default)]
pub struct SegmentLedger {
    current: FxHashMap<FileId, Record>,
    finished: Vec<Record>,
    pub readings: Vec<Seconds>,
}

impl SegmentLedger {
    fn record(&mut self, file: FileId, time: Seconds) -> &mut Record {
        self.current.entry(file).or_insert_with(|| Record {
            noticed: time,
            ..Record::default()
        })
    }

    pub fn note_mapping(&mut self, file: FileId, pid: Pid, stack: Option<StackId>, time: Seconds) {
        self.record(file, time).creator.get_or_insert((pid, stack));
    }

    pub fn note_touch(&mut self, file: FileId, pid: Pid, stack: Option<StackId>, time: Seconds) {
        let record = self.record(file, time);
        record.creator.get_or_insert((pid, None));
        record.samples += 1;
        record.toucher = stack.or(record.toucher);
    }

    pub fn note_reading(&mut self, segments: &[Segment], time: Seconds) {
        let is_first = self.readings.is_empty();
        self.readings.push(time);
        let mut earlier = std::mem::take(&mut self.current);
        for segment in segments {
            let mut record = earlier.remove(&segment.file).unwrap_or_default();
            let gained = segment.bytes as f64
                - record
                    .latest
                    .as_ref()
                    .map_or(0.0, |latest| latest.bytes as f64);
            if gained != 0.0 && !is_first {
                record.lives.push(Life {
                    born: time,
                    died: None,
                    weight: gained,
                });
            }
            record.latest = Some(segment.clone());
            self.current.insert(segment.file, record);
        }
        for (file, mut record) in earlier {
            if record.latest.is_none() {
                self.current
                    .extend((time - record.noticed < GRACE).then_some((file, record)));
            } else if !record.lives.is_empty() && self.finished.len() < MAX_FINISHED {
                record
                    .lives
                    .iter_mut()
                    .for_each(|life| life.died = Some(time));
                self.finished.push(record);
            }
        }
    }

    pub fn rewind(&mut self, moment: Seconds) {
        self.readings.retain(|reading| *reading <= moment);
        let lives = self
            .finished
            .iter_mut()
            .flat_map(|record| &mut record.lives);
        lives.for_each(|life| life.died = life.died.filter(|died| *died <= moment));
    }

    /// Those that grew during the observation.
    pub fn grown(&self) -> impl Iterator<Item = &Record> {
        self.current
            .values()
            .chain(&self.finished)
            .filter(|record| !record.lives.is_empty())
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.grown()
            .flat_map(|record| [record.toucher, record.creator.and_then(|(_, stack)| stack)])
            .flatten()
    }
}
