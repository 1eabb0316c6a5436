//! The flight recorder: how high each process's memory stands, and now and then the stack that raises it.
//!
//! A timer on each CPU does the sampling. Counting faults instead costs a loop that does nothing else 2%, and takes a
//! huge page for a small one.

use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use leakwatch_common::arch::{self, Registers, syscall};
use leakwatch_common::{Event, Flight, MIN_RECORDED_BYTES, kind};

use crate::kernel::{MAP_LOCKED, MAP_POPULATE};
use crate::output::{self, Sender, event};
use crate::{kernel, maps, watchpoint};

/// Smaller moves are left to the next reading of the counters.
const STEP_BYTES: u64 = 1 << 20;
/// Larger than Python's arenas: most likely one block of malloc's.
const LARGE_BYTES: u64 = 2 << 20;
/// More large blocks than a step of a model frees between two stacks.
const UNMAPS_AFTER_A_STACK: u64 = 256;
/// However many threads fill memory at once.
const MIN_NANOSECONDS_APART: u64 = 4_000_000;
/// Below its highest level, a process gets eight stacks a second, and can save up 256.
const RATION_NANOSECONDS: u64 = 125_000_000;
const SAVED_NANOSECONDS: u64 = 256 * RATION_NANOSECONDS;
const SIGBUS: u32 = 7;
const SIGKILL: u32 = 9;

#[inline(always)]
fn level_event(pid: u32) -> Option<Event> {
    let (size, old_size) = kernel::resident_bytes()?;
    Some(Event {
        size,
        old_size,
        ..event(kind::LEVEL, pid)
    })
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn on_tick(context: &bpf_perf_event_data) -> u32 {
    // SAFETY: the context begins with the registers that the timer interrupted.
    let interrupted = unsafe { &*core::ptr::from_ref(context).cast::<Registers>() };
    sample(Sender::Tick, interrupted.is_in_kernel(), STEP_BYTES);
    watchpoint::note_string_instruction(interrupted.instruction_pointer());
    0
}

/// The last word of a process that is killed at the top.
#[raw_tracepoint(tracepoint = "signal_deliver")]
pub fn on_signal(context: RawTracePointContext) -> u32 {
    let signal: u32 = context.arg(0);
    if signal == SIGBUS || signal == SIGKILL {
        sample(Sender::Signal, signal == SIGBUS, 1);
    }
    0
}

#[inline(always)]
fn sample(sender: Sender, is_in_kernel: bool, step_bytes: u64) -> Option<()> {
    let pid = kernel::current_pid();
    let flight = &mut maps::watched(pid)?.flight;
    let mut event = level_event(pid)?;
    let level = event.size + event.old_size;
    if level.max(flight.reported_level) < MIN_RECORDED_BYTES {
        return None;
    }
    let call = kernel::syscall_in_progress();
    let is_adding = is_in_kernel && adds_pages(call) && level > flight.reported_level;
    let is_highest = level > flight.highest_level;
    let has_stack = is_adding && takes_stack(flight, event.nanoseconds, is_highest);
    if !has_stack && level.abs_diff(flight.reported_level) < step_bytes {
        return None;
    }
    // A large block takes many ticks to unmap. A mapping that is being populated has not been noted yet, and one that
    // is overfull is not where the pages went.
    if is_in_kernel && call == syscall::MUNMAP {
        event.kind = kind::LEVEL_AFTER_UNMAP;
        (event.address, event.weight) = (kernel::syscall_argument(0), kernel::syscall_argument(1));
    } else if call != syscall::MMAP
        && level <= flight.level_before_mapping + flight.mapping_bytes + STEP_BYTES
    {
        (event.address, event.weight) = (flight.mapping, flight.mapping_bytes);
    }
    flight.reported_level = level;
    flight.highest_level = flight.highest_level.max(level);
    if has_stack {
        // At a new high it may soon be dead, and its frames past naming.
        output::send_flight_stack(sender, &event, is_highest);
    } else {
        output::send_level(&event);
    }
    Some(())
}

/// A plain mmap adds none, and its stack would outlast the block, whose address is not yet known.
#[inline(always)]
fn adds_pages(call: i32) -> bool {
    arch::adds_pages(call)
        && (call != syscall::MMAP || kernel::syscall_argument(3) & (MAP_POPULATE | MAP_LOCKED) != 0)
}

#[inline(always)]
fn takes_stack(flight: &mut Flight, now: u64, is_highest: bool) -> bool {
    if now.wrapping_sub(flight.sampled_at) < MIN_NANOSECONDS_APART
        || (!is_highest && flight.rationed_until > now + SAVED_NANOSECONDS)
    {
        return false;
    }
    if !is_highest {
        flight.rationed_until = flight.rationed_until.max(now) + RATION_NANOSECONDS;
    }
    flight.sampled_at = now;
    flight.unmaps_owed = UNMAPS_AFTER_A_STACK;
    true
}

/// With no bytes, the next pages will lie in a heap.
#[inline(always)]
pub fn note_mapping(flight: &mut Flight, address: u64, bytes: u64) {
    (flight.mapping, flight.mapping_bytes) = (address, bytes);
    if bytes != 0
        && let Some((private, shared)) = kernel::resident_bytes()
    {
        flight.level_before_mapping = private + shared;
    }
}

/// With no bytes, a heap has shrunk.
#[inline(never)]
pub fn note_unmapping(flight: &mut Flight, pid: u32, address: u64, bytes: u64) {
    if flight.mapping.wrapping_sub(address) < bytes {
        (flight.mapping, flight.mapping_bytes) = (0, 0);
    }
    if flight.reported_level < MIN_RECORDED_BYTES {
        return;
    }
    let Some(mut event) = level_event(pid) else {
        return;
    };
    let level = event.size + event.old_size;
    // Even if as much was touched elsewhere meanwhile, a stack in this block must cease to count.
    let is_owed = bytes >= LARGE_BYTES && flight.unmaps_owed > 0;
    if is_owed || level + STEP_BYTES <= flight.reported_level {
        flight.unmaps_owed = flight.unmaps_owed.saturating_sub(1);
        flight.reported_level = level;
        (event.kind, event.address, event.weight) = (kind::LEVEL_AFTER_UNMAP, address, bytes);
        output::send_level(&event);
    }
}
