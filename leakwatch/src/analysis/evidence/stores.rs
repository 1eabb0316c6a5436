//! The hits of watchpoints: which stacks write to the word that grows with a holder.

use std::collections::BTreeMap;

use crate::analysis::site::{Names, site_of};
use crate::observation::{Pid, RowKey, Seconds, StackId, WATCHPOINT_HITS, WatchTarget, WordKind};
use crate::report::Site;

/// The newest are kept. One burst is enough to name a line, so this is plenty.
const MAX_BURSTS: usize = 256;

/// One watchpoint, from when it is set until it has had its hits or is cleared.
pub struct Burst {
    pub pid: Pid,
    pub target: WatchTarget,
    pub began: Seconds,
    pub cleared: Option<Seconds>,
    /// Each with how it changed a length. A store into a pointer counts as one more.
    pub hits: Vec<(Option<StackId>, i64)>,
    times: Vec<Seconds>,
    length: u64,
    /// The latest reading of the word, and when it was taken.
    reading: (u64, Seconds),
    is_trusted: bool,
}

impl Burst {
    /// From then on some thread's watchpoint may be off, and a change could be another's doing.
    pub fn is_full(&self) -> bool {
        self.hits.len() >= WATCHPOINT_HITS as usize
    }

    /// Whether it has named a line, and has ended or lasted long enough to name others.
    pub fn has_answered(&self, now: Seconds, long_enough: Seconds) -> bool {
        let has_store = self
            .hits
            .iter()
            .any(|(stack, change)| stack.is_some() && *change > 0);
        self.is_full() || (has_store && (self.cleared.is_some() || now - self.began > long_enough))
    }

    /// For a hit that came before its store, whose effect shows only later.
    fn settle_last_hit(&mut self, length: u64) {
        if let Some((_, change)) = self.hits.last_mut() {
            *change = length.wrapping_sub(self.length) as i64;
        }
    }

    /// The next hit settles it for good.
    fn settle_by_reading(&mut self) {
        let (length, read) = self.reading;
        if !self.is_full() && self.times.last().is_some_and(|hit| *hit < read) {
            self.settle_last_hit(length);
        }
    }
}

#[derive(Default)]
pub struct StoreLedger {
    pub bursts: Vec<Burst>,
    /// As on arm64. A hit then has the word's old value.
    pub hits_precede_stores: bool,
}

impl StoreLedger {
    pub fn begin(&mut self, pid: Pid, target: WatchTarget, length: u64, time: Seconds) {
        if self.bursts.len() == MAX_BURSTS
            && let Some(oldest) = self.bursts.iter().position(|burst| burst.cleared.is_some())
        {
            self.bursts.remove(oldest);
        }
        self.bursts.push(Burst {
            pid,
            target,
            began: time,
            cleared: None,
            hits: Vec::new(),
            times: Vec::new(),
            length,
            reading: (length, time),
            is_trusted: true,
        });
    }

    fn latest(&mut self, pid: Pid, word: u64) -> Option<&mut Burst> {
        self.bursts
            .iter_mut()
            .rfind(|burst| (burst.pid, burst.target.word) == (pid, word))
    }

    pub fn was_watched(&self, pid: Pid, time: Seconds) -> bool {
        self.bursts.iter().any(|burst| {
            burst.pid == pid
                && (burst.began..burst.cleared.unwrap_or(f64::INFINITY)).contains(&time)
        })
    }

    pub fn is_length(&self, pid: Pid, word: u64) -> bool {
        let burst = self
            .bursts
            .iter()
            .rfind(|burst| (burst.pid, burst.target.word) == (pid, word));
        burst.is_some_and(|burst| burst.target.kind == WordKind::Length)
    }

    pub fn note_length(&mut self, pid: Pid, word: u64, length: u64, time: Seconds) {
        if let Some(burst) = self.latest(pid, word) {
            burst.reading = (length, time);
            burst.settle_by_reading();
        }
    }

    pub fn hit(&mut self, pid: Pid, word: u64, length: u64, stack: Option<StackId>, time: Seconds) {
        let precedes = self.hits_precede_stores;
        let Some(burst) = self.latest(pid, word) else {
            return;
        };
        // Another investigation's watchpoint on the same word sends hits too.
        if time >= burst.began
            && burst.cleared.is_none_or(|cleared| time <= cleared)
            && !burst.is_full()
        {
            let change = match burst.target.kind {
                WordKind::Length if precedes => {
                    burst.settle_last_hit(length);
                    burst.length = length;
                    0
                }
                WordKind::Length => {
                    length.wrapping_sub(std::mem::replace(&mut burst.length, length)) as i64
                }
                WordKind::Pointer => 1,
            };
            burst.hits.push((stack, change));
            burst.times.push(time);
            // A hit is heard of later than a reading is.
            burst.settle_by_reading();
        }
    }

    pub fn clear(&mut self, pid: Pid, word: u64, is_intact: bool, time: Seconds) {
        if let Some(burst) = self.latest(pid, word) {
            burst.cleared = Some(time);
            burst.is_trusted &= is_intact;
        }
    }

    pub fn end_process(&mut self, pid: Pid, time: Seconds) {
        for burst in self.bursts.iter_mut().filter(|burst| burst.pid == pid) {
            burst.cleared.get_or_insert(time);
        }
    }

    /// A slot that a later scan finds elsewhere has been reused, by code that stores other things.
    pub fn distrust_moved_slots(&mut self, pid: Pid, targets: &[WatchTarget]) {
        for burst in self
            .bursts
            .iter_mut()
            .filter(|burst| burst.pid == pid && burst.target.kind == WordKind::Pointer)
        {
            let mut of_row = targets
                .iter()
                .filter(|target| target.key == burst.target.key)
                .peekable();
            burst.is_trusted &=
                of_row.peek().is_none() || of_row.any(|target| target.word == burst.target.word);
        }
    }

    /// An interpreter that shuts down frees its containers, which refutes nothing.
    pub fn rewind(&mut self, moment: Seconds) {
        for burst in self
            .bursts
            .iter_mut()
            .filter(|burst| burst.cleared.is_some_and(|cleared| cleared > moment))
        {
            burst.is_trusted |= burst.target.kind == WordKind::Length;
            burst
                .hits
                .truncate(burst.times.partition_point(|time| *time <= moment));
        }
    }

    pub fn of(&self, pid: Pid, key: RowKey) -> impl Iterator<Item = &Burst> {
        self.bursts
            .iter()
            .filter(move |burst| (burst.pid, burst.target.key) == (pid, key) && burst.is_trusted)
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.bursts
            .iter()
            .flat_map(|burst| &burst.hits)
            .filter_map(|(stack, _)| *stack)
    }

    /// Most often first. A queue's consumer only lowers the length, and a sort lowers it as often as it raises it.
    pub fn keepers<'a>(&self, pid: Pid, key: RowKey, names: &'a Names) -> Vec<&'a Site> {
        let mut balances: BTreeMap<&Site, i64> = BTreeMap::new();
        for (stack, change) in self.of(pid, key).flat_map(|burst| &burst.hits) {
            if let Some(site) = site_of(names, *stack) {
                *balances.entry(site).or_default() += change.signum();
            }
        }
        let mut keepers: Vec<_> = balances
            .into_iter()
            .filter(|(_, balance)| *balance > 0)
            .collect();
        keepers.sort_by_key(|(_, balance)| std::cmp::Reverse(*balance));
        keepers.into_iter().map(|(site, _)| site).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::site::tests::at_lines;

    const LIST: WatchTarget = WatchTarget {
        key: 1,
        word: 16,
        kind: WordKind::Length,
        owner: None,
    };

    /// Each hit is a line and the length that it leaves.
    fn keepers(
        target: WatchTarget,
        hits: &[(u32, u64)],
        then: impl FnOnce(&mut StoreLedger),
    ) -> Vec<u32> {
        let mut ledger = StoreLedger::default();
        ledger.begin(1, target, 5, 0.0);
        for (line, length) in hits {
            ledger.hit(1, 16, *length, Some(StackId(*line)), 1.0);
        }
        then(&mut ledger);
        ledger
            .keepers(1, 1, &at_lines(0..9))
            .iter()
            .filter_map(|site| site.line)
            .collect()
    }

    #[test]
    fn neither_a_consumer_nor_a_sort_keeps() {
        assert_eq!(
            keepers(
                LIST,
                &[(1, 6), (2, 5), (1, 6), (3, 0), (3, 6), (4, 7), (1, 8)],
                |_| ()
            ),
            [1, 4]
        );
    }

    #[test]
    fn a_hit_before_its_store_is_settled_by_the_next_or_by_a_reading() {
        let mut ledger = StoreLedger {
            hits_precede_stores: true,
            ..StoreLedger::default()
        };
        let changes = |ledger: &StoreLedger| -> Vec<_> {
            ledger.bursts[0]
                .hits
                .iter()
                .map(|(_, change)| *change)
                .collect()
        };
        ledger.begin(1, LIST, 5, 0.0);
        ledger.hit(1, LIST.word, 5, None, 1.0);
        ledger.hit(1, LIST.word, 6, None, 2.0);
        assert_eq!(changes(&ledger), [1, 0]);
        // It has the effect of a third hit too, which is still on its way.
        ledger.note_length(1, LIST.word, 7, 4.0);
        ledger.hit(1, LIST.word, 5, None, 3.0);
        assert_eq!(changes(&ledger), [1, -1, 2]);
    }

    #[test]
    fn hits_on_an_address_that_was_reused_do_not_count() {
        assert!(keepers(LIST, &[(1, 6)], |ledger| ledger.clear(1, 16, false, 2.0)).is_empty());
        let slot = WatchTarget {
            kind: WordKind::Pointer,
            ..LIST
        };
        assert_eq!(
            keepers(slot, &[(1, 0)], |ledger| ledger
                .distrust_moved_slots(1, &[slot])),
            [1]
        );
        let moved = WatchTarget { word: 80, ..slot };
        assert!(
            keepers(slot, &[(1, 0)], |ledger| ledger
                .distrust_moved_slots(1, &[moved]))
            .is_empty()
        );
    }

    #[test]
    fn a_consumer_that_outlasts_the_producers_watchpoint_gains_nothing() {
        let produced = (1..=u64::from(WATCHPOINT_HITS)).map(|count| (1, 5 + count));
        assert_eq!(
            keepers(
                LIST,
                &produced.chain([(2, 900), (2, 1800)]).collect::<Vec<_>>(),
                |_| ()
            ),
            [1]
        );
    }
}
