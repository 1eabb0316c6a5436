//! First-touch sampling.
//!
//! A fault only notes its address. The sample is taken when the kernel then allocates a page, so
//! faults that add no memory (zero pages, reuse by a sole owner, NUMA hints) never count, and a
//! huge page counts at its true size.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use leakwatch_common::arch::{FAULT_WRITE_TO_PRESENT, PAGE_SIZE, USER_ADDRESS_END, syscall};
use leakwatch_common::{Event, PAGE_COPIED, Sampling, kind, page_rank};

use crate::kernel::{self, layout};
use crate::maps;
use crate::output::{self, event};

const GFP_MOVABLE: u32 = 0x08;
const GFP_ZERO: u32 = 0x100;

#[raw_tracepoint(tracepoint = "page_fault_user")]
pub fn on_user_fault(context: RawTracePointContext) -> u32 {
    note_fault(&context, true);
    0
}

/// read() and its like touch the caller's buffer in kernel mode.
#[raw_tracepoint(tracepoint = "page_fault_kernel")]
pub fn on_kernel_fault(context: RawTracePointContext) -> u32 {
    if context.arg::<u64>(0) < USER_ADDRESS_END {
        note_fault(&context, false);
    }
    0
}

#[inline(always)]
fn note_fault(context: &RawTracePointContext, in_user_mode: bool) {
    if maps::sampled(kernel::current_pid()).is_some()
        && let Some(thread) = maps::thread()
    {
        thread.fault_address = context.arg(0);
        thread.fault_code = context.arg(2);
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
    let Some((number, descriptor)) = current_syscall() else {
        return 0;
    };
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

/// The number of the call in progress, and the descriptor that it writes to.
#[inline(always)]
fn current_syscall() -> Option<(u64, Option<u64>)> {
    let registers = kernel::user_registers()?;
    let (number, arguments) = (registers.syscall_number(), registers.syscall_arguments());
    Some((
        number,
        syscall::written_descriptor(number).map(|index| arguments[index]),
    ))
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
    syscall: u64,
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
    if address == 0 || (thread.fault_in_user_mode != 0) != (syscall == syscall::NONE) {
        return false;
    }
    // Replacing the zero page is also a write to a present page, but copies nothing.
    if u64::from(thread.fault_code) & FAULT_WRITE_TO_PRESENT == FAULT_WRITE_TO_PRESENT
        && flags & GFP_ZERO == 0
    {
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
