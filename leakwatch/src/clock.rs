//! The clock that kernel events carry, and its relation to the calendar.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::observation::{Pid, Seconds};

fn read(clock: ClockId) -> Seconds {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn now() -> Seconds {
    read(ClockId::Monotonic)
}

/// The time that this thread has run.
pub fn thread_time() -> Seconds {
    read(ClockId::ThreadCPUTime)
}

/// The time that all threads of a process have run.
pub fn process_time(pid: Pid) -> Option<Seconds> {
    let (mut clock, mut time) = (
        0,
        libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        },
    );
    // SAFETY: each call writes only to the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

pub fn unix_now() -> Seconds {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs_f64()
}

/// Add this to a monotonic time to get a Unix time.
pub fn unix_offset() -> Seconds {
    unix_now() - now()
}

pub fn unix_boot_time() -> Seconds {
    unix_now() - read(ClockId::Boottime)
}
