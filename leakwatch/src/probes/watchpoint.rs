//! Hardware watchpoints on another process's threads. The job gets no signal and is not changed: a
//! write traps into the kernel, which runs our program and returns.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use aya_obj::generated::perf_type_id;
use perf_event::Builder;
use perf_event::events::Breakpoint;

use super::perf::{self, PerfEvent};
use super::timers;
use crate::health::ReadFailure;
use crate::observation::{Pid, Seconds, WATCHPOINT_HITS};
use crate::{arch, clock};

/// From linux/hw_breakpoint.h and linux/bpf.h.
const BREAK_ON_WRITE: u32 = 2;
const BPF_PROG_GET_FD_BY_ID: i32 = 13;

/// The kernel program that the engine has loaded, as a worker reaches it.
pub struct WatchpointProgram(OwnedFd);

/// Removed when dropped.
pub type Watchpoint = PerfEvent;

impl WatchpointProgram {
    pub fn by_id(id: u32) -> io::Result<Self> {
        let attributes = [id, 0, 0];
        // SAFETY: the attributes outlive the call, which returns a descriptor.
        unsafe {
            perf::descriptor(libc::syscall(
                libc::SYS_bpf,
                BPF_PROG_GET_FD_BY_ID,
                &raw const attributes,
                12,
            ))
        }
        .map(Self)
    }

    /// The kernel switches it off after [`WATCHPOINT_HITS`], however hot the word has become.
    pub fn watch(&self, thread: Pid, word: u64) -> io::Result<Watchpoint> {
        let mut attributes = perf::attributes(perf_type_id::PERF_TYPE_BREAKPOINT, 1);
        attributes.bp_type = BREAK_ON_WRITE;
        attributes.__bindgen_anon_3.bp_addr = word;
        attributes.__bindgen_anon_4.bp_len = 8;
        attributes.set_exclude_kernel(1);
        attributes.set_remove_on_exec(1);
        let event = PerfEvent::open(&attributes, thread as i32, -1, self.0.as_fd())?;
        event.control(perf::IOC_REFRESH, WATCHPOINT_HITS as i32)?;
        Ok(event)
    }
}

/// How much of a timer's period a watched thread has lost, if the tick finds it in a string instruction.
///
/// Some processors run those byte by byte while any word is watched. If that cannot be timed, the
/// whole period is charged, so that the budget still holds.
pub fn string_tick_cost() -> Seconds {
    let lost_share = share_lost_by_watching().unwrap_or_else(|_| {
        ReadFailure::Watchpoint.count();
        1.0
    });
    lost_share * timers::PERIOD_NANOSECONDS as f64 / 1e9
}

/// Timed on ourselves.
fn share_lost_by_watching() -> io::Result<f64> {
    static UNWRITTEN: u64 = 0;
    let mut buffer = vec![0; 64 << 10];
    let mut fastest_fill = || {
        let fill = |_| {
            let start = clock::now();
            arch::fill(&mut buffer);
            clock::now() - start
        };
        (0..8).map(fill).fold(f64::INFINITY, f64::min)
    };
    let unwatched = fastest_fill();
    let mut watchpoint = Builder::new(Breakpoint::write(&raw const UNWRITTEN as u64, 8)).build()?;
    watchpoint.enable()?;
    Ok((1.0 - unwatched / fastest_fill()).max(0.0))
}
