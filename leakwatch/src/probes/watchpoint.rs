//! Hardware watchpoints on another process's threads. The job gets no signal and is not changed: a
//! write traps into the kernel, which runs our program and returns.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::{perf_event_attr, perf_type_id};

use crate::observation::{Pid, WATCHPOINT_HITS};

/// From linux/hw_breakpoint.h, linux/perf_event.h and linux/bpf.h.
const BREAK_ON_WRITE: u32 = 2;
const FLAG_CLOSE_ON_EXEC: u64 = 8;
const IOC_REFRESH: libc::Ioctl = 0x2402;
const IOC_SET_BPF: libc::Ioctl = 0x4004_2408;
const BPF_PROG_GET_FD_BY_ID: i32 = 13;

/// # Safety
/// `result` must be that of a system call that returns a new descriptor.
unsafe fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        // SAFETY: up to the caller.
        Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
    }
}

/// The kernel program that the engine has loaded, as a worker reaches it.
pub struct WatchpointProgram(OwnedFd);

/// Removed when dropped.
pub struct Watchpoint {
    _event: OwnedFd,
}

impl WatchpointProgram {
    pub fn by_id(id: u32) -> io::Result<Self> {
        let attributes = [id, 0, 0];
        // SAFETY: the attributes outlive the call, which returns a descriptor.
        unsafe {
            descriptor(libc::syscall(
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
        // SAFETY: it holds only integers.
        let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
        attributes.type_ = perf_type_id::PERF_TYPE_BREAKPOINT as u32;
        attributes.size = size_of_val(&attributes) as u32;
        attributes.bp_type = BREAK_ON_WRITE;
        attributes.__bindgen_anon_1.sample_period = 1;
        attributes.__bindgen_anon_3.bp_addr = word;
        attributes.__bindgen_anon_4.bp_len = 8;
        attributes.set_disabled(1);
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        attributes.set_remove_on_exec(1);
        let (any_cpu, no_group) = (-1, -1);
        // SAFETY: the attributes outlive the call, which returns a descriptor.
        let event = unsafe {
            let attributes = &raw const attributes;
            descriptor(libc::syscall(
                libc::SYS_perf_event_open,
                attributes,
                thread,
                any_cpu,
                no_group,
                FLAG_CLOSE_ON_EXEC,
            ))
        }?;
        for (request, argument) in [
            (IOC_SET_BPF, self.0.as_raw_fd()),
            (IOC_REFRESH, WATCHPOINT_HITS as i32),
        ] {
            // SAFETY: both requests take an integer.
            if unsafe { libc::ioctl(event.as_raw_fd(), request, argument) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Watchpoint { _event: event })
    }
}
