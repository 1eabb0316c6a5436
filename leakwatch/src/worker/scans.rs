//! Runs the scans of a job's Python heaps on a thread, so that its stacks are unwound meanwhile.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use super::journal::Journal;
use super::own_code::OwnCode;
use super::sampled::SampledSet;
use crate::analysis::investigation::Investigation;
use crate::analysis::investigation::planner::Extent;
use crate::clock;
use crate::health::{ReadFailure, Stage};
use crate::observation::{Fact, GapCode, HeapScan, Pid, Seconds};
use crate::python::heap::ScanRequest;

/// After a scan that failed.
const PAUSE: Seconds = 2.0;

pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}

struct Running {
    pid: Pid,
    cancelled: Arc<AtomicBool>,
    thread: JoinHandle<Option<HeapScan>>,
}

#[derive(Default)]
pub struct Scans {
    running: Option<Running>,
    not_before: Seconds,
}

impl Scans {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_ready(&self, now: Seconds) -> bool {
        self.running.is_none() && now >= self.not_before
    }

    pub fn begin(
        &mut self,
        (pid, extent): (Pid, Extent),
        state: &Investigation,
        sampled: &SampledSet,
        own_code: &OwnCode,
    ) -> Option<()> {
        self.not_before = clock::now() + PAUSE;
        let of_process = sampled.by_pid.get(&pid)?;
        let (process, heap) = (
            of_process.process.clone()?,
            of_process.objects()?.heap(&of_process.space),
        );
        let heap = if extent == Extent::UsersOnly {
            heap.users_only()
        } else {
            heap
        };
        let pages = state
            .ledgers
            .pages
            .resident(pid)
            .map(|(address, _)| address);
        let blocks = state
            .ledgers
            .blocks
            .confirmed_in(pid, clock::now())
            .map(|(address, ..)| address);
        let mut asked: Vec<_> = pages.chain(blocks).collect();
        asked.sort_unstable();
        let (own_code, cancelled) = (own_code.clone(), Arc::new(AtomicBool::new(false)));
        let flag = cancelled.clone();
        let scan = move || {
            let request = ScanRequest {
                is_users: &|file| own_code.has_python(file),
                asked: &asked,
                cancelled: &flag,
            };
            Stage::PythonScan.time(|| heap.scan(&process, &request))
        };
        let thread = std::thread::Builder::new()
            .name("scan".into())
            .spawn(scan)
            .ok()?;
        self.running = Some(Running {
            pid,
            cancelled,
            thread,
        });
        Some(())
    }

    pub fn collect(&mut self, journal: &mut Journal) {
        let Some(Running {
            pid,
            cancelled,
            thread,
        }) = self.running.take_if(|running| running.thread.is_finished())
        else {
            return;
        };
        match thread.join() {
            Ok(_) if cancelled.load(Ordering::Relaxed) => {}
            Ok(Some(scan)) => {
                self.not_before = 0.0;
                journal.note(Fact::Scan {
                    pid,
                    scan: Box::new(scan),
                });
            }
            Ok(None) => ReadFailure::PythonScan.count(),
            Err(panic) => {
                ReadFailure::PythonScan.count();
                let message = format!(
                    "A scan of the Python objects of pid {pid} panicked: {}.",
                    panic_message(&*panic)
                );
                journal.note_gap(GapCode::InvestigationFailed, message);
            }
        }
        crate::health::release_freed_memory();
    }

    pub fn cancel(&self, pid: Pid) {
        if let Some(running) = self.running.as_ref().filter(|running| running.pid == pid) {
            running.cancelled.store(true, Ordering::Relaxed);
        }
    }
}

/// Between scans, the lengths of the containers that may be growing.
pub fn read_lengths(journal: &mut Journal, sampled: &SampledSet) {
    let of_process = |(pid, ledger): (&Pid, &crate::analysis::blame::holders::HolderLedger)| {
        let (_, memory) = sampled
            .by_pid
            .get(pid)
            .filter(|found| found.interpreter.is_some())?
            .readable()?;
        let lengths = ledger
            .probed()
            .iter()
            .map(|container| (container.address, container.length(memory)))
            .collect();
        Some(Fact::Lengths { pid: *pid, lengths })
    };
    for fact in journal
        .state()
        .holders
        .iter()
        .filter_map(of_process)
        .collect::<Vec<_>>()
    {
        journal.note(fact);
    }
}
