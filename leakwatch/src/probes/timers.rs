//! The flight recorder's timer on each CPU.

use std::io;
use std::os::fd::BorrowedFd;

use aya_obj::generated::{perf_sw_ids, perf_type_id};

use super::perf::{self, PerfEvent};

/// 97 ticks a second: a prime, so that no loop keeps step with them.
pub(super) const PERIOD_NANOSECONDS: u64 = 1_000_000_000 / 97;

pub fn start(program: BorrowedFd) -> io::Result<Vec<PerfEvent>> {
    let mut attributes = perf::attributes(perf_type_id::PERF_TYPE_SOFTWARE, PERIOD_NANOSECONDS);
    attributes.config = perf_sw_ids::PERF_COUNT_SW_CPU_CLOCK as u64;
    attributes.set_exclude_idle(1);
    let start = |cpu: u32| {
        let timer = PerfEvent::open(&attributes, -1, cpu as i32, program)?;
        timer.control(perf::IOC_ENABLE, 0)?;
        Ok(timer)
    };
    aya::util::online_cpus()
        .map_err(|(_, error)| error)?
        .into_iter()
        .map(start)
        .collect()
}
