//! Sends events to the daemon, with or without a stack, and counts what does not fit.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::{bpf_get_prandom_u32, bpf_ktime_get_ns, bpf_probe_read_user};
use aya_ebpf::maps::RingBuf;
use leakwatch_common::arch::{PAGE_SIZE, Registers};
use leakwatch_common::*;

use crate::maps::{self, LIFECYCLE, SAMPLES};
use crate::{kernel, python};

#[repr(C)]
struct WithStack {
    event: Event,
    stack: StackCapture,
}

#[inline(always)]
pub fn event(kind: u32, pid: u32) -> Event {
    // SAFETY: an event is made of integers, and the helper has no preconditions.
    let (blank, nanoseconds) = unsafe { (core::mem::zeroed(), bpf_ktime_get_ns()) };
    Event {
        kind,
        pid,
        thread: bpf_get_current_pid_tgid() as u32,
        nanoseconds,
        ..blank
    }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_prandom_u32() }
}

#[inline(always)]
fn backlog(ring: &RingBuf) -> u64 {
    ring.query(BPF_RB_AVAIL_DATA.into())
}

/// Waking the daemon costs the job an interrupt, so it is left to its timer until a backlog forms.
#[inline(always)]
fn wakeup(ring: &RingBuf, capacity: u32) -> u64 {
    let filling = backlog(ring) > u64::from(capacity / 16);
    if filling {
        BPF_RB_FORCE_WAKEUP
    } else {
        BPF_RB_NO_WAKEUP
    }
    .into()
}

#[inline(always)]
pub fn send_lifecycle(event: &Event) {
    if LIFECYCLE
        .output::<Event>(event, wakeup(&LIFECYCLE, LIFECYCLE_RING_BYTES))
        .is_err()
    {
        maps::count(|counters| counters.lifecycle_lost += 1);
    }
}

/// Half of the ring is kept for forks and exits, which cannot be done without.
#[inline(always)]
fn has_room_for_flight() -> bool {
    backlog(&LIFECYCLE) < u64::from(LIFECYCLE_RING_BYTES / 2)
}

#[inline(always)]
pub fn send_level(event: &Event) {
    if has_room_for_flight() {
        send_lifecycle(event);
    } else {
        maps::count(|counters| counters.samples_lost += 1);
    }
}

/// Each program has a place of its own in a map, since one can interrupt another.
#[derive(Clone, Copy)]
pub enum Sender {
    Tick,
    Signal,
    DeviceFull,
}

/// The event goes by way of a map, of which the verifier knows nothing. Linux 6.1 would otherwise verify the walk of
/// the frames anew for each way in which the event can be filled, and take minutes.
#[inline(always)]
pub fn send_flight_stack(sender: Sender, event: &Event, is_urgent: bool) {
    if let Some(place) = maps::flight_event(sender as u32) {
        *place = *event;
        place.flags = is_urgent.into();
        send_placed(sender as u32);
    }
}

#[inline(never)]
fn send_placed(sender: u32) {
    let Some(event) = maps::flight_event(sender) else {
        return;
    };
    if has_room_for_flight()
        && let Some(mut entry) = LIFECYCLE.reserve::<WithStack>(0)
    {
        // SAFETY: the reservation is ours, and any bit pattern is a valid record.
        let record = unsafe { entry.assume_init_mut() };
        record.event = *event;
        copy_native_stack(&mut record.stack, None);
        (
            record.stack.python_depth,
            record.stack.python_cut,
            record.stack.python_borrowed,
        ) = (0, 0, 0);
        if let Some(python) = maps::interpreter(event.pid) {
            python::walk(python, &mut record.stack);
        }
        entry.submit(if event.flags != 0 {
            BPF_RB_FORCE_WAKEUP.into()
        } else {
            wakeup(&LIFECYCLE, LIFECYCLE_RING_BYTES)
        });
    } else {
        maps::count(|counters| counters.stacks_lost += 1);
        send_lifecycle(event);
    }
}

#[inline(always)]
pub fn send(event: &Event) {
    if SAMPLES
        .output::<Event>(event, wakeup(&SAMPLES, SAMPLE_RING_BYTES))
        .is_err()
    {
        maps::count(|counters| counters.samples_lost += 1);
    }
}

/// For events that are all needed but whose stacks the budget may ration.
#[inline(always)]
pub fn send_with_stack_by_chance(event: &Event, sampling: &Sampling) {
    if random() <= sampling.stack_chance {
        send_with_stack(event, sampling)
    } else {
        send(event)
    }
}

#[inline(never)]
pub fn send_with_stack(event: &Event, sampling: &Sampling) {
    // The last eighth is kept for bare events: a lost stack costs a name, a lost event a count.
    let has_room = backlog(&SAMPLES) < u64::from(SAMPLE_RING_BYTES / 8 * 7);
    if has_room && let Some(mut entry) = SAMPLES.reserve::<WithStack>(0) {
        // SAFETY: the reservation is ours, and any bit pattern is a valid record.
        let record = unsafe { entry.assume_init_mut() };
        record.event = *event;
        copy_native_stack(&mut record.stack, Some(event));
        python::walk(&sampling.python, &mut record.stack);
        entry.submit(wakeup(&SAMPLES, SAMPLE_RING_BYTES));
    } else {
        maps::count(|counters| counters.stacks_lost += 1);
        send(event);
    }
}

#[inline(always)]
fn copy_native_stack(stack: &mut StackCapture, event: Option<&Event>) {
    stack.pages = 0;
    stack.replaced_frame = 0;
    stack.returned_from = 0;
    stack.instruction_pointer = kernel::user_register(Registers::INSTRUCTION_POINTER);
    stack.stack_pointer = kernel::user_register(Registers::STACK_POINTER);
    stack.frame_pointer = kernel::user_register(Registers::FRAME_POINTER);
    stack.link_register = Registers::LINK.map_or(0, kernel::user_register);
    match (maps::thread(), event) {
        (_, Some(event)) if event.kind == kind::DEVICE_ALLOCATE => {
            stack.returned_from = event.old_address
        }
        (Some(thread), Some(event)) if event.kind == kind::ALLOCATE => {
            stack.returned_from = thread.call_function
        }
        (Some(thread), _) if thread.call_window != 0 => {
            stack.replaced_frame = thread.call_frame;
            stack.replaced_return = thread.call_return_address;
        }
        _ => {}
    }
    // Whole pages: one large read fails on a short stack, and the verifiers of Linux 6.1 and 6.12
    // refuse a variable length.
    let mut address = stack.stack_pointer & !(PAGE_SIZE - 1);
    for page in stack.memory.chunks_exact_mut(PAGE_SIZE as usize) {
        // SAFETY: the destination is one page long, and the helper checks the source.
        let failed = unsafe {
            bpf_probe_read_user(page.as_mut_ptr().cast(), PAGE_SIZE as u32, address as _)
        } != 0;
        if failed {
            break;
        }
        stack.pages += 1;
        address += PAGE_SIZE;
    }
}
