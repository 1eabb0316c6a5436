//! Hardware watchpoints on another process's threads. The job gets no signal and is not changed: a
//! write traps into the kernel, which runs our program and returns.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use aya_obj::generated::perf_type_id;

use super::perf::{self, PerfEvent};
use crate::observation::{Pid, WATCHPOINT_HITS};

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
