//! First-touch sampling.
//!
//! A fault only notes its address. The sample is taken when the kernel then allocates a page, so
//! faults that add no memory (zero pages, reuse by a sole owner, NUMA hints) never count, and a
//! huge page counts at its true size.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use leakwatch_common::arch::{self, NO_SYSCALL, PAGE_SIZE, USER_ADDRESS_END};
use leakwatch_common::{Event, PAGE_COPIED, Sampling, kind, page_rank};

use crate::kernel::{self, layout};
use crate::maps;
use crate::output::{self, event};

const GFP_MOVABLE: u32 = 0x08;
const GFP_ZERO: u32 = 0x100;

#[cfg(bpf_target_arch = "x86_64")]
#[raw_tracepoint(tracepoint = "page_fault_user")]
pub fn on_user_fault(context: RawTracePointContext) -> u32 {
    note_fault(context.arg(0), context.arg(2), true);
    0
}

/// read() and its like touch the caller's buffer in kernel mode.
#[cfg(bpf_target_arch = "x86_64")]
#[raw_tracepoint(tracepoint = "page_fault_kernel")]
pub fn on_kernel_fault(context: RawTracePointContext) -> u32 {
    note_fault(context.arg(0), context.arg(2), false);
    0
}

/// arm64 has no tracepoint for a fault.
#[cfg(bpf_target_arch = "aarch64")]
#[aya_ebpf::macros::fentry]
pub fn on_abort(context: aya_ebpf::programs::FEntryContext) -> u32 {
    let syndrome = context.arg(1);
    note_fault(
        arch::untagged(context.arg(0)),
        syndrome,
        arch::is_from_user_mode(syndrome),
    );
    0
}

#[inline(always)]
fn note_fault(address: u64, code: u32, in_user_mode: bool) {
    if address < USER_ADDRESS_END
        && maps::sampled(kernel::current_pid()).is_some()
        && let Some(thread) = maps::thread()
    {
        thread.fault_address = address;
        thread.fault_code = code;
        thread.fault_in_user_mode = in_user_mode.into();
    }
}

#[raw_tracepoint(tracepoint = "mm_page_alloc")]
pub fn on_page(context: RawTracePointContext) -> u32 {
    let (page, order, flags): (u64, u32, u32) = (context.arg(0), context.arg(1), context.arg(2));
    // The kernel's own memory is not movable.
    if page == 0 || flags & GFP_MOVABLE == 0 {
        return 0;
    }
    let pid = kernel::current_pid();
    let Some(sampling) = maps::sampled(pid) else {
        return 0;
    };
    let (number, order) = (kernel::syscall_in_progress(), order + layout!(page_order));
    let descriptor = arch::written_descriptor(number).map(kernel::user_register);
    let mut sample = Event {
        size: PAGE_SIZE << (order & 31),
        ..event(kind::PAGE, pid)
    };
    let chosen = match descriptor.and_then(kernel::tmpfs_file) {
        Some(file) => written_page(file, order, sampling, &mut sample),
        None => faulted_page(number, order, flags, sampling, &mut sample),
    };
    if chosen {
        output::send_with_stack(&sample, sampling);
    }
    0
}

#[inline(always)]
fn written_page(file: (u64, u32), order: u32, sampling: &Sampling, sample: &mut Event) -> bool {
    (sample.inode, sample.device) = file;
    if output::random() >> (order & 31) >= sampling.page_threshold {
        return false;
    }
    sample.kind = kind::SHARED_FILE;
    output::send_lifecycle(sample);
    sample.kind = kind::FILE_PAGE;
    true
}

#[inline(always)]
fn faulted_page(
    syscall: i32,
    order: u32,
    flags: u32,
    sampling: &Sampling,
    sample: &mut Event,
) -> bool {
    let Some(thread) = maps::thread() else {
        return false;
    };
    let address = core::mem::take(&mut thread.fault_address);
    // A user-mode fault that needed no page is over once the thread is in a system call.
    if address == 0 || (thread.fault_in_user_mode != 0) != (syscall == NO_SYSCALL) {
        return false;
    }
    // Replacing the zero page is also a write to a present page, but copies nothing.
    if arch::is_write_to_present(thread.fault_code) && flags & GFP_ZERO == 0 {
        sample.flags = PAGE_COPIED;
        if let Some(process) = maps::watched(sample.pid) {
            maps::add(&mut process.copied_bytes, sample.size);
        }
    }
    sample.address = address & !(sample.size - 1);
    // A page of 2^order small ones is that many times as likely to be sampled.
    let rank = page_rank(layout!(page_seed), sample.pid, sample.address) >> (order & 31);
    sample.weight = rank.into();
    rank < sampling.page_threshold
}
