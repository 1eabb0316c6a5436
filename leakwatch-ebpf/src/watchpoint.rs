//! A write to a word that a hardware watchpoint is on.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use leakwatch_common::{Event, kind};

use crate::output::{self, event};
use crate::{kernel, maps};

/// Lets perf handle the hit too, which counts it towards the limit that switches the watchpoint off.
const COUNT_THE_HIT: u32 = 1;

#[perf_event]
pub fn on_store(context: PerfEventContext) -> u32 {
    let pid = kernel::current_pid();
    let Some(sampling) = maps::sampled(pid) else {
        return COUNT_THE_HIT;
    };
    // SAFETY: this is the context of a perf-event program.
    let address = unsafe { (*context.as_ptr().cast::<bpf_perf_event_data>()).addr };
    let size = kernel::read_user(address, 0);
    output::send_with_stack(
        &Event {
            address,
            size,
            ..event(kind::STORE, pid)
        },
        sampling,
    );
    COUNT_THE_HIT
}
