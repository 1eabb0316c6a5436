//! Length probes: one container of a row, whose length is read far more often than the heap is
//! scanned. That tells one which keeps growing from one which is refilled.

use crate::observation::{ContainerId, Seconds};

#[derive(Clone, Copy)]
pub struct LengthProbe {
    pub id: ContainerId,
    pub since: Seconds,
    /// Its first length and its highest.
    range: Option<(u64, u64)>,
    pub rises: u32,
    pub ended: Option<(Seconds, Ending)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// A variable that is rebound to a longer copy may be growing all the same.
    Freed,
    /// It gave back a good part of what it had gained.
    Shrank,
}

impl LengthProbe {
    pub fn new(id: ContainerId, since: Seconds) -> Self {
        Self {
            id,
            since,
            range: None,
            rises: 0,
            ended: None,
        }
    }

    pub fn note(&mut self, length: Option<u64>, now: Seconds) {
        let Some(length) = length else {
            // A variable may be rebound under one reading, and still be there at the next.
            if !self.id.is_in_variable() {
                self.ended = Some((now, Ending::Freed));
            }
            return;
        };
        let (first, highest) = self.range.unwrap_or((length, length));
        self.rises += u32::from(length > highest);
        self.range = Some((first, highest.max(length)));
        if highest.saturating_sub(length) > (highest - first) / 8 {
            self.ended = Some((now, Ending::Shrank));
        }
    }

    pub fn shrank_at(&self) -> Option<Seconds> {
        self.ended
            .filter(|(_, ending)| *ending == Ending::Shrank)
            .map(|(time, _)| time)
    }
}
