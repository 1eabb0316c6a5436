//! A write to a word that a hardware watchpoint is on, and what a watchpoint costs between writes.

use aya_ebpf::bindings::bpf_perf_event_data;
use leakwatch_common::{Event, arch, kind};

use crate::output::{self, event};
use crate::{kernel, maps};

/// Lets perf handle the hit too, which counts it towards the limit that switches the watchpoint off.
const COUNT_THE_HIT: u32 = 1;

/// Declared by hand, since aya's `#[perf_event]` returns 0 whatever the function does.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn on_store(context: &bpf_perf_event_data) -> u32 {
    let pid = kernel::current_pid();
    let Some(sampling) = maps::sampled(pid) else {
        return COUNT_THE_HIT;
    };
    let address = context.addr;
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

/// For each tick of a timer. A thread's share of them is the share of its time that it spends copying and filling.
#[inline(always)]
pub fn note_string_instruction(address: u64) -> Option<()> {
    let pid = kernel::current_pid();
    maps::sampled(pid)?;
    let code = if address < arch::USER_ADDRESS_END {
        kernel::read_user(address, 0)
    } else {
        kernel::read(address, 0)
    };
    arch::is_string_instruction(code).then(|| output::send(&event(kind::STRING_TICK, pid)))
}
