//! Stacks without BPF: perf events that any user may open on their own threads.
//!
//! A sample has the registers and the native stack, but Python's frames lie elsewhere and are soon gone. So each
//! event has a reader on its thread's CPU. Woken by the sample, the reader usually takes that CPU at once, and the frames
//! stand still while it reads them. The event's own records say whether that was so. If not, they are not used.

mod faults;
mod frames;
mod reader;
mod stores;

use std::io;
use std::sync::{Arc, Mutex, mpsc};

use leakwatch_common::{PythonLayout, StackCapture};

pub use self::reader::Tap;
pub use self::stores::Length;
use crate::observation::{Activity, Counters, Event, FileId, Pid, Seconds};
use crate::target::{Memory, Process};

/// What a tap has seen.
pub struct Sample {
    pub event: Event<Activity>,
    pub stack: Option<Box<StackCapture>>,
    /// Of the whole process, just after a fault.
    pub counters: Option<Counters>,
}

pub enum News {
    Sample(Sample),
    /// It has mapped a file that may lie in memory, and may outlast the mapping.
    SharedFile(Pid, FileId),
    /// For how long a thread was held up.
    Stall(Seconds),
    /// Records did not fit in the ring.
    Lost,
}

/// One process, as all its taps read it.
pub struct Tapped {
    pub process: Arc<Process>,
    memory: Memory,
    python: Mutex<PythonLayout>,
    news: mpsc::SyncSender<News>,
}

impl Tapped {
    pub fn new(process: Arc<Process>, memory: Memory, news: mpsc::SyncSender<News>) -> Self {
        Self {
            process,
            memory,
            python: Mutex::new(bytemuck::Zeroable::zeroed()),
            news,
        }
    }

    pub fn set_python(&self, python: PythonLayout) {
        *self
            .python
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner) = python;
    }

    fn python(&self) -> PythonLayout {
        *self
            .python
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// Why the kernel refuses perf events, and what would allow them.
pub fn refusal(error: &io::Error) -> String {
    let paranoia = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
        .ok()
        .and_then(|text| text.trim().parse::<i32>().ok());
    match (error.raw_os_error(), paranoia) {
        (Some(libc::EACCES), Some(level @ 3..)) => format!(
            "kernel.perf_event_paranoid is {level}: `sudo sysctl kernel.perf_event_paranoid=2` allows them"
        ),
        (Some(libc::EACCES | libc::EPERM | libc::ENOSYS), _) => {
            "a seccomp filter or a security module forbids them: in Docker, add --cap-add=PERFMON"
                .into()
        }
        (Some(libc::ENOMEM), _) => {
            "their buffers exceed the limit on locked memory: raise `ulimit -l`".into()
        }
        (Some(libc::EINVAL | libc::E2BIG), _) => {
            "this kernel is too old for them: use Linux 5.13 or later".into()
        }
        _ => error.to_string(),
    }
}
