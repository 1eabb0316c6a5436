//! PyTorch's GPU allocator and the CUDA driver. These probes stay for as long as the budget lets them.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::{bpf_get_attach_cookie, bpf_ktime_get_ns};
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use leakwatch_common::*;

use crate::allocator::{octave_of, registers};
use crate::maps::{self, BLOCKS};
use crate::output::{self, event};
use crate::{kernel, python};

/// Each second, this many like blocks from one caller are all sampled, and later ones ever more
/// rarely. So a line that keeps one tensor a step is not lost among thousands of activations.
const ALWAYS_SAMPLED: u64 = 16;
const TORCH_CUDA: u8 = 1;
/// From `cuda.h`: the offset of `location.type` in `CUmemAllocationProp`, and its values from
/// `CU_MEM_LOCATION_TYPE_HOST` to `CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT`.
const LOCATION_TYPE: u32 = 8;
const HOST_LOCATIONS: core::ops::RangeInclusive<u32> = 2..=4;
const HOST_CREATE: u64 =
    device_call::ALLOCATE | (space::HOST_HANDLE as u64) << device_call::SPACE_SHIFT;

#[inline(always)]
fn key(pid: u32, space: u32, address: u64) -> BlockKey {
    // A release does not say which kind of handle it is given.
    let space = if space == space::HOST_HANDLE {
        space::HANDLE
    } else {
        space
    };
    BlockKey {
        pid: u64::from(space) << 32 | u64::from(pid),
        address,
    }
}

#[uprobe]
pub fn on_device_call(context: ProbeContext) -> u32 {
    let pid = kernel::current_pid();
    let Some(gpu_probes) = maps::gpu_probes(pid) else {
        return 0;
    };
    // SAFETY: the helper takes the program's own context.
    let tag = unsafe { bpf_get_attach_cookie(context.as_ptr()) };
    maps::add(
        if tag & cookie::STEPPED != 0 {
            &mut gpu_probes.stepped_hits
        } else {
            &mut gpu_probes.emulated_hits
        },
        1,
    );
    let registers = registers(&context);
    let ([first, second, third], [fourth, fifth]) =
        (registers.call_arguments(), registers.further_arguments());
    let mut block = Event {
        address: first,
        size: second,
        flags: (tag >> device_call::SPACE_SHIFT) as u32,
        ..event(0, pid)
    };
    match tag & device_call::MASK {
        device_call::REPORT if fifth as u8 == TORCH_CUDA => {
            let grown = note_totals(gpu_probes, (fifth >> 8) as usize, third, fourth);
            if gpu_probes.allocated > gpu_probes.highest {
                gpu_probes.highest = gpu_probes.allocated;
                gpu_probes.highest_nanoseconds = block.nanoseconds;
            }
            release(&mut block);
            if second as i64 > 0 {
                sample(gpu_probes, &mut block);
            }
            if grown > 0 {
                block.flags = space::CACHE;
                block.size = grown;
                sample(gpu_probes, &mut block);
            }
        }
        device_call::ALLOCATE | device_call::REGISTER => {
            let Some(thread) = maps::thread() else {
                return 0;
            };
            let is_on_host = block.flags == space::HANDLE
                && HOST_LOCATIONS.contains(&kernel::read_user(third, LOCATION_TYPE));
            thread.driver_call = maps::DriverCall {
                session: gpu_probes.session,
                tag: if is_on_host { HOST_CREATE } else { tag },
                function: registers.instruction_pointer(),
                first,
                size: if tag & device_call::PITCHED != 0 {
                    fourth
                } else {
                    second
                },
                pitch_slot: second,
            };
        }
        device_call::FREE => release(&mut block),
        device_call::MAP => {
            block.kind = kind::DEVICE_MAP;
            block.old_address = fourth;
            output::send(&block);
        }
        device_call::UNMAP => {
            block.kind = kind::DEVICE_UNMAP;
            output::send(&block);
        }
        _ => {}
    }
    0
}

#[uretprobe]
pub fn on_device_back(context: RetProbeContext) -> u32 {
    let pid = kernel::current_pid();
    let (Some(gpu_probes), Some(thread)) = (maps::gpu_probes(pid), maps::thread()) else {
        return 0;
    };
    maps::add(&mut gpu_probes.return_hits, 1);
    let call = &mut thread.driver_call;
    // Consumed, so that of two functions that call each other only one counts.
    if core::mem::take(&mut call.session) != gpu_probes.session
        || registers(&context).return_value() as u32 != 0
    {
        return 0;
    }
    let address = if call.tag & device_call::MASK == device_call::REGISTER {
        call.first
    } else {
        kernel::read_user(call.first, 0)
    };
    let flags = (call.tag >> device_call::SPACE_SHIFT) as u32;
    let pitch: u64 = if call.tag & device_call::PITCHED != 0 {
        kernel::read_user(call.pitch_slot, 0)
    } else {
        1
    };
    let mut block = Event {
        address,
        size: call.size * pitch,
        old_address: call.function,
        flags,
        ..event(0, pid)
    };
    // If a tracked block had this address, it was freed while the probes were away.
    release(&mut block);
    sample(gpu_probes, &mut block);
    0
}

/// `(size, allocated, reserved, device)`, just before PyTorch raises its out-of-memory error.
#[uprobe]
pub fn on_device_full(context: ProbeContext) -> u32 {
    let pid = kernel::current_pid();
    let registers = registers(&context);
    let ([size, old_size, weight], [device, _]) =
        (registers.call_arguments(), registers.further_arguments());
    if device as u8 == TORCH_CUDA && maps::watched(pid).is_some() {
        let device = u32::from((device >> 8) as u8);
        output::send_flight_stack(
            output::Sender::DeviceFull,
            &Event {
                size,
                old_size,
                weight,
                device,
                ..event(kind::DEVICE_FULL, pid)
            },
            true,
        );
    }
    0
}

/// Returns by how much the cache has grown.
#[inline(always)]
fn note_totals(
    gpu_probes: &mut GpuProbeState,
    device: usize,
    allocated: u64,
    reserved: u64,
) -> u64 {
    let totals = &mut gpu_probes.devices[core::hint::black_box(device) % MAX_DEVICES];
    // SAFETY: the helper has no preconditions.
    let epoch = unsafe { bpf_ktime_get_ns() } >> EPOCH_SHIFT;
    let grown = if totals.epoch == 0 {
        0
    } else {
        reserved.saturating_sub(totals.reserved)
    };
    let lowest = if totals.epoch == epoch {
        totals.lowest.min(allocated)
    } else {
        allocated
    };
    gpu_probes.allocated = gpu_probes
        .allocated
        .wrapping_add(allocated.wrapping_sub(totals.allocated));
    *totals = DeviceUse {
        allocated,
        reserved,
        lowest,
        epoch,
    };
    grown
}

#[inline(never)]
fn sample(gpu_probes: &mut GpuProbeState, block: &mut Event) {
    let Some(sampling) = maps::sampled(block.pid) else {
        return;
    };
    let second = block.nanoseconds >> 30;
    let caller = python::fingerprint(
        &sampling.python,
        second << 16 | u64::from(block.flags) << 8 | octave_of(block.size) as u64,
    );
    let one_in = count_call(gpu_probes, second as u16, caller).max(ALWAYS_SAMPLED);
    if (u64::from(output::random()) * one_in) >> 32 >= ALWAYS_SAMPLED {
        return;
    }
    if block.flags != space::CACHE
        && BLOCKS
            .insert(key(block.pid, block.flags, block.address), 0, 0)
            .is_err()
    {
        maps::count(|counters| counters.samples_lost += 1);
        return;
    }
    maps::add(&mut gpu_probes.stacks, 1);
    block.kind = kind::DEVICE_ALLOCATE;
    block.weight = block.size * one_in / ALWAYS_SAMPLED;
    output::send_with_stack(block, sampling);
}

/// Returns how many allocations the caller has made in this second. A caller whose bucket is taken has a second
/// choice, since a rare caller that shares a busy one's count is sampled as thinly, with weights as large.
#[inline(always)]
fn count_call(gpu_probes: &mut GpuProbeState, second: u16, hash: u64) -> u64 {
    let caller = (hash >> 16) as u16;
    let first = &gpu_probes.recent[core::hint::black_box(hash as usize) % CALLER_BUCKETS];
    let choice = if first.second == second && first.caller != caller {
        hash >> CALLER_BUCKETS.ilog2()
    } else {
        hash
    };
    let recent = &mut gpu_probes.recent[core::hint::black_box(choice as usize) % CALLER_BUCKETS];
    if recent.second != second {
        *recent = RecentCalls {
            second,
            caller,
            count: 0,
        };
    }
    recent.count += 1;
    recent.count.into()
}

#[inline(always)]
fn release(block: &mut Event) {
    let key = key(block.pid, block.flags, block.address);
    if BLOCKS.get_ptr(key).is_some() && BLOCKS.remove(key).is_ok() {
        block.kind = kind::DEVICE_FREE;
        output::send(block);
    }
}
