//! Schedules the scans of a job's Python heaps. They run on a thread, one at a time on the host.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use super::{Investigation, with_memory};
use crate::analysis::blame::holders::HolderLedger;
use crate::analysis::evidence::accounting::Accounting;
use crate::analysis::site::is_users_python_code;
use crate::clock;
use crate::engine::processes::{ProcessTable, Tracked};
use crate::observation::{HeapScan, MIB, Pid, Seconds};
use crate::python::heap::ScanRequest;

const MAX_HEAPS_SCANNED: usize = 3;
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
        self.not_before = scan.started + (reading / reading_share).max(scan.cpu_seconds / cpu_share);
        ledger.note_scan(scan);
        crate::engine::release_freed_memory();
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
            heap.scan(&process, &ScanRequest { is_users: &is_users_python_code, asked: &[], cancelled: &flag })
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

impl Investigation {
    /// Of the Pythons that gained most, and of the outermost one, which may hold what others made.
    pub(super) fn attend_scans(&mut self, root: Pid, accounting: &Accounting, processes: &ProcessTable, is_last: bool) {
        let with_python = |pid: &Pid| {
            with_memory(processes, *pid, self.viewer)
                .filter(|(tracked, _)| tracked.sampled.as_ref().is_some_and(|s| s.interpreter.is_some()))
        };
        for (pid, ledger) in &mut self.scans.ledgers {
            if let Some((_, memory)) = with_python(pid) {
                let lengths: Vec<_> = ledger.probed().iter().map(|container| container.length(memory)).collect();
                ledger.note_lengths(&lengths, clock::now());
            }
        }
        let mut gains: Vec<_> = self
            .ledgers
            .gains(|page| !page.copied)
            .into_iter()
            .filter(|(_, bytes)| *bytes >= 2.0 * MIB as f64)
            .collect();
        gains.sort_by(|a, b| b.1.total_cmp(&a.1));
        let floor = gains.first().map_or(0.0, |(_, most)| most / 4.0);
        let is_rising = |pid: &Pid| {
            accounting
                .members
                .get(pid)
                .is_some_and(|member| rises(&member.series.project(|counters| counters.anonymous as f64)))
        };
        let gainers = gains
            .into_iter()
            .filter(|(pid, bytes)| *bytes >= floor && is_rising(pid))
            .map(|(pid, _)| pid)
            .take(MAX_HEAPS_SCANNED - 1);
        let outermost =
            [root].into_iter().chain(accounting.members.keys().copied()).find(|pid| with_python(pid).is_some());
        let candidates =
            outermost.into_iter().chain(gainers).filter_map(|pid| with_python(&pid)).map(|(tracked, _)| tracked);
        let grows = rises(&accounting.series.project(|reading| reading.bytes.held() as f64))
            || self.ledgers.devices.has_blocks();
        if !is_last {
            self.scans.begin(candidates, grows, self.ledgers.started, self.deadline);
        }
    }
}

/// In its second half, unlike a worker that has only started up.
fn rises(points: &[(Seconds, f64)]) -> bool {
    points.get(points.len() / 2).zip(points.last()).is_some_and(|(middle, last)| last.1 - middle.1 >= MIB as f64 / 2.0)
}
