//! The malloc family. These probes are attached only while a window is open.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use leakwatch_common::arch::Registers;
use leakwatch_common::{BlockKey, Event, SIZE_OCTAVES, Window, cookie, kind};

use crate::kernel;
use crate::maps::{self, BLOCKS, WINDOW};
use crate::output::{self, event};

#[inline(always)]
pub fn registers(context: &impl EbpfContext) -> &Registers {
    // SAFETY: a uprobe's context is the thread's registers.
    unsafe { &*context.as_ptr().cast() }
}

/// A child forked in mid-window inherits the traps, so the pid is checked here as well.
#[inline(always)]
fn open_window() -> Option<&'static Window> {
    WINDOW
        .get(0)
        .filter(|window| window.pid != 0 && window.pid == kernel::current_pid())
}

#[uprobe]
pub fn on_call(context: ProbeContext) -> u32 {
    let Some(window) = open_window() else {
        return 0;
    };
    // SAFETY: the helper takes the program's own context.
    let tag = unsafe { bpf_get_attach_cookie(context.as_ptr()) };
    maps::count(|counters| {
        let stepped = u64::from(tag & cookie::STEPPED != 0);
        counters.stepped_hits += stepped;
        counters.emulated_hits += 1 - stepped;
    });
    let registers = registers(&context);
    let [first, second, third] = registers.call_arguments();
    let (size, result_slot) = match tag & !cookie::STEPPED {
        cookie::MALLOC => (first, 0),
        cookie::CALLOC => (first.wrapping_mul(second), 0),
        cookie::MEMALIGN => (second, 0),
        cookie::POSIX_MEMALIGN => (third, first),
        cookie::REALLOC => {
            release(window.pid, first);
            (second, 0)
        }
        _ => {
            release(window.pid, first);
            return 0;
        }
    };
    if window.recording != 0 {
        begin_call(window, registers, size, result_slot);
    }
    0
}

#[inline(always)]
fn begin_call(window: &Window, registers: &Registers, size: u64, result_slot: u64) {
    let Some(thread) = maps::thread() else { return };
    let (return_address, frame) = registers.continuation(|slot| kernel::read_user(slot, 0));
    // realloc and memalign may call malloc: only the outermost call counts.
    if thread.call_window == window.id && frame <= thread.call_frame {
        return;
    }
    thread.call_function = registers.instruction_pointer();
    thread.call_frame = frame;
    thread.call_return_address = return_address;
    let octave = octave_of(size);
    maps::count(|counters| counters.allocations[octave] += 1);
    let interval = u64::from(window.interval_bytes[octave]);
    let sampled = (u64::from(output::random()) * interval) >> 32 < size;
    thread.call_window = window.id;
    thread.call_size = size;
    thread.call_weight = if sampled { size.max(interval) } else { 0 };
    thread.call_result_slot = result_slot;
}

/// log2 without branches or a count-leading-zeros instruction, which BPF lacks.
#[inline(always)]
pub fn octave_of(size: u64) -> usize {
    let (mut rest, mut octave) = (size, 0);
    for shift in [16, 8, 4, 2, 1] {
        let step = (core::hint::black_box((rest >> shift).wrapping_neg()) >> 63) * shift;
        rest >>= step;
        octave += step;
    }
    core::hint::black_box(octave as usize) % SIZE_OCTAVES
}

#[uretprobe]
pub fn on_return(context: RetProbeContext) -> u32 {
    let Some(window) = open_window() else {
        return 0;
    };
    maps::count(|counters| counters.return_hits += 1);
    let Some(thread) = maps::thread() else {
        return 0;
    };
    if thread.call_window != window.id || registers(&context).stack_pointer() < thread.call_frame {
        return 0;
    }
    // Consumed, because a tail call returns through here twice.
    thread.call_window = 0;
    let result = registers(&context).return_value();
    let address = match thread.call_result_slot {
        0 => result,
        slot if result as u32 == 0 => kernel::read_user(slot, 0),
        _ => 0,
    };
    // If a tracked block had this address, it was freed while no window was open.
    release(window.pid, address);
    if address == 0 || thread.call_weight == 0 {
        return 0;
    }
    let Some(sampling) = maps::sampled(window.pid) else {
        return 0;
    };
    if BLOCKS
        .insert(
            BlockKey {
                pid: window.pid.into(),
                address,
            },
            0,
            0,
        )
        .is_err()
    {
        maps::count(|counters| counters.samples_lost += 1);
        return 0;
    }
    maps::count(|counters| counters.block_stacks += 1);
    let (size, weight) = (thread.call_size, thread.call_weight);
    output::send_with_stack(
        &Event {
            address,
            size,
            weight,
            ..event(kind::ALLOCATE, window.pid)
        },
        sampling,
    );
    0
}

#[inline(always)]
fn release(pid: u32, address: u64) {
    let key = BlockKey {
        pid: pid.into(),
        address,
    };
    // A lookup takes no lock; a removal does, even when it finds nothing.
    if BLOCKS.get_ptr(key).is_some() && BLOCKS.remove(key).is_ok() {
        output::send(&Event {
            address,
            ..event(kind::FREE, pid)
        });
    }
}
