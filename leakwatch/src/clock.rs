//! The clock that kernel events carry, and its relation to the calendar.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::observation::Seconds;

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

pub fn unix_now() -> Seconds {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// Add this to a monotonic time to get a Unix time.
pub fn unix_offset() -> Seconds {
    unix_now() - now()
}

pub fn unix_boot_time() -> Seconds {
    unix_now() - read(ClockId::Boottime)
}
