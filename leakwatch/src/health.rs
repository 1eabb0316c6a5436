//! leakwatch's own counters: each way that a read of a job can fail, and the time of each stage.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::observation::Seconds;

/// Declares an enum whose variants index an array, with their labels on /metrics.
macro_rules! labelled {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name { $($(#[$about])* $variant,)* }

        impl $name {
            pub const LABELS: &[&str] = &[$($label,)*];
        }
    };
}

labelled! {
    /// Many of these are routine: a process can end, or free what is being read, at any moment.
    ReadFailure {
        ProcessGone = "process-gone",
        ProcDenied = "proc-denied",
        ProcUnreadable = "proc-unreadable",
        Memory = "memory",
        PageSwapped = "page-swapped",
        PageTable = "page-table",
        BinaryDenied = "binary-denied",
        BinaryHung = "binary-hung",
        BinaryDamaged = "binary-damaged",
        Unwind = "unwind",
        PythonCode = "python-code",
        HeapWalk = "heap-walk",
        PythonScan = "python-scan",
        FileUnreadable = "file-unreadable",
        FileHung = "file-hung",
        Watchpoint = "watchpoint",
    }
}

labelled! {
    Stage {
        Route = "route",
        Counters = "counters",
        Rollup = "rollup",
        SharedMemory = "shared-memory",
        Binaries = "binaries",
        Unwind = "unwind",
        Check = "check",
        HeapWalk = "heap-walk",
        PythonScan = "python-scan",
        Symbols = "symbols",
        Analysis = "analysis",
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub read_failures: [u64; ReadFailure::LABELS.len()],
    pub stage_seconds: [Seconds; Stage::LABELS.len()],
}

static HEALTH: Mutex<Health> = Mutex::new(Health {
    read_failures: [0; ReadFailure::LABELS.len()],
    stage_seconds: [0.0; Stage::LABELS.len()],
});

fn health() -> MutexGuard<'static, Health> {
    HEALTH.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ReadFailure {
    pub fn count(self) {
        health().read_failures[self as usize] += 1;
    }

    /// Counts this failure if there is no value.
    pub fn unless<T>(self, value: Option<T>) -> Option<T> {
        if value.is_none() {
            self.count();
        }
        value
    }
}

impl Stage {
    pub fn time<T>(self, work: impl FnOnce() -> T) -> T {
        let started = clock::now();
        let result = work();
        health().stage_seconds[self as usize] += clock::now() - started;
        result
    }
}

impl Health {
    pub fn now() -> Self {
        *health()
    }

    /// A worker hands over what it has counted since the last call.
    pub fn take() -> Self {
        std::mem::take(&mut health())
    }

    pub fn add_to_ours(&self) {
        let mut ours = health();
        for (total, more) in ours.read_failures.iter_mut().zip(self.read_failures) {
            *total += more;
        }
        for (total, more) in ours.stage_seconds.iter_mut().zip(self.stage_seconds) {
            *total += more;
        }
    }
}

/// Parsing BTF, naming stacks and scanning a heap leave tens of MiB of free heap behind.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}
