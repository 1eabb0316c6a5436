//! Schedules the scans of a job's Python heaps. They run on a thread, one at a time on the host.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use super::processes::Tracked;
use crate::analysis::holders::HolderLedger;
use crate::clock;
use crate::observation::{HeapScan, Pid, Seconds};

pub const MAX_HEAPS_SCANNED: usize = 3;
/// Of one of our own CPUs: while someone waits for the report, and otherwise.
const CPU_SHARE: (f64, f64) = (0.3, 0.05);
const MIN_INTERVAL: Seconds = 1.0;
/// Each takes up to 300 MiB.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

struct Running {
    pid: Pid,
    cancelled: Arc<AtomicBool>,
    thread: Option<JoinHandle<Option<HeapScan>>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }
}

struct Turn;

impl Drop for Turn {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Scans {
    pub ledgers: BTreeMap<Pid, HolderLedger>,
    running: Option<Running>,
    not_before: Seconds,
}

impl Scans {
    /// Returns how long a scan that has just ended spent reading. `reading_share` of the time may go to that.
    pub fn collect(&mut self, reading_share: f64, is_awaited: bool) -> Option<Seconds> {
        let running = self.running.as_mut()?;
        let scan = running.thread.take_if(|thread| thread.is_finished())?.join().ok().flatten();
        let pid = self.running.take()?.pid;
        self.not_before = clock::now() + MIN_INTERVAL;
        let (scan, ledger) = scan.zip(self.ledgers.get_mut(&pid))?;
        let (reading, cpu_share) = (scan.reading_seconds, if is_awaited { CPU_SHARE.0 } else { CPU_SHARE.1 });
        self.not_before = scan.started + (reading / reading_share).max(scan.seconds / cpu_share);
        ledger.note_scan(scan);
        super::release_freed_memory();
        Some(reading)
    }

    /// A heap is scanned once for a start, and again only while the job `grows`.
    pub fn begin<'a>(
        &mut self,
        candidates: impl Iterator<Item = &'a Tracked>,
        grows: bool,
        began: Seconds,
        deadline: Option<Seconds>,
    ) {
        let now = clock::now();
        let is_due = |ledger: Option<&HolderLedger>| {
            let Some(HolderLedger { scans: scans @ 1.., latest, .. }) = ledger else { return now >= self.not_before };
            // A second scan is worth more than keeping to the pace: it is the last chance for one.
            let spare = deadline.map_or(f64::INFINITY, |deadline| deadline - now - 1.3 * latest.seconds);
            let interval = deadline.map_or((now - began) / 4.0, |deadline| (deadline - began) / 7.0).max(MIN_INTERVAL);
            let is_paced = now >= self.not_before && now >= latest.started + interval;
            grows && spare > 0.0 && (is_paced || (*scans == 1 && spare < 1.0 + latest.seconds / 2.0))
        };
        let has_room = |pid: &Pid| self.ledgers.contains_key(pid) || self.ledgers.len() < MAX_HEAPS_SCANNED;
        let due = candidates
            .filter(|tracked| has_room(&tracked.process.pid()) && is_due(self.ledgers.get(&tracked.process.pid())));
        let due = due.filter_map(|tracked| Some((tracked.process.clone(), tracked.sampled.as_ref()?.python_heap()?)));
        let fewest_scans =
            due.min_by_key(|(process, _)| self.ledgers.get(&process.pid()).map_or(0, |ledger| ledger.scans));
        let Some((process, heap)) = fewest_scans.filter(|_| self.running.is_none()) else { return };
        let (others, turn) = (RUNNING.fetch_add(1, Ordering::Relaxed), Turn);
        if others > 0 {
            return;
        }
        let (pid, cancelled) = (process.pid(), Arc::new(AtomicBool::new(false)));
        let flag = cancelled.clone();
        let scan = move || {
            let _turn = turn;
            heap.scan(&process, &flag)
        };
        self.ledgers.entry(pid).or_default();
        self.running = std::thread::Builder::new().name("scan".into()).spawn(scan).ok().map(|thread| Running {
            pid,
            cancelled,
            thread: Some(thread),
        });
    }

    /// What was learnt stays if it can be reported, and there is room for others.
    pub fn end_process(&mut self, pid: Pid) {
        self.running.take_if(|running| running.pid == pid);
        if self.ledgers.get(&pid).is_some_and(|ledger| ledger.scans < 2) || self.ledgers.len() == MAX_HEAPS_SCANNED {
            self.ledgers.remove(&pid);
        }
    }
}
