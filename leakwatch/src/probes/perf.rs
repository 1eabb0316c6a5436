//! Perf events that run one of our kernel programs.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{perf_event_attr, perf_type_id};

/// From linux/perf_event.h.
pub const FLAG_CLOSE_ON_EXEC: usize = 8;
pub const IOC_ENABLE: libc::Ioctl = 0x2400;
pub const IOC_REFRESH: libc::Ioctl = 0x2402;
const IOC_SET_BPF: libc::Ioctl = 0x4004_2408;

/// # Safety
/// `result` must be that of a system call that returns a new descriptor.
pub unsafe fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: up to the caller.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

/// Of an event that is switched off at first, and then samples once in `period`.
pub fn attributes(kind: perf_type_id, period: u64) -> perf_event_attr {
    // SAFETY: it holds only integers.
    let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
    attributes.type_ = kind as u32;
    attributes.size = size_of_val(&attributes) as u32;
    attributes.__bindgen_anon_1.sample_period = period;
    attributes.set_disabled(1);
    attributes.set_exclude_hv(1);
    attributes
}

/// Closed when dropped.
pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Either of `thread` and `cpu` may be -1 for any.
    pub fn open(
        attributes: &perf_event_attr,
        thread: i32,
        cpu: i32,
        program: BorrowedFd,
    ) -> io::Result<Self> {
        let (attributes, no_group) = (std::ptr::from_ref(attributes), -1);
        // SAFETY: the attributes outlive the call, which returns a descriptor.
        let event = Self(unsafe {
            descriptor(libc::syscall(
                libc::SYS_perf_event_open,
                attributes,
                thread,
                cpu,
                no_group,
                FLAG_CLOSE_ON_EXEC,
            ))
        }?);
        event.control(IOC_SET_BPF, program.as_raw_fd())?;
        Ok(event)
    }

    pub fn control(&self, request: libc::Ioctl, argument: i32) -> io::Result<()> {
        // SAFETY: the requests that are named here take an integer.
        unsafe { control(&self.0, request, argument as usize) }
    }
}

/// # Safety
/// `argument` must be what `request` takes.
pub unsafe fn control(
    event: &impl AsRawFd,
    request: libc::Ioctl,
    argument: usize,
) -> io::Result<()> {
    // SAFETY: up to the caller.
    match unsafe { libc::ioctl(event.as_raw_fd(), request, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
