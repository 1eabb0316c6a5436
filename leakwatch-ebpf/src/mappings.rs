//! brk, mmap, munmap and mremap, seen as they return.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{fexit, raw_tracepoint};
use aya_ebpf::programs::{FExitContext, RawTracePointContext};
use leakwatch_common::arch::{Registers, syscall};
use leakwatch_common::{Event, Watched, kind};

use crate::kernel::{MAP_ANONYMOUS, MAP_SHARED, PROT_NONE};
use crate::output::{self, event};
use crate::{flight, kernel, maps};

const FIRST_ERROR: u64 = -4095_i64 as u64;

/// A probe on one call's own function costs the host's other system calls nothing.
macro_rules! probe_on_return {
    ($name:ident, $number:expr) => {
        #[fexit]
        pub fn $name(context: FExitContext) -> u32 {
            returned($number, context.arg(1));
            0
        }
    };
}
probe_on_return!(on_brk, syscall::BRK);
probe_on_return!(on_mmap, syscall::MMAP);
probe_on_return!(on_munmap, syscall::MUNMAP);
probe_on_return!(on_mremap, syscall::MREMAP);

/// For kernels without fexit. Every system call of the host passes through here.
#[raw_tracepoint(tracepoint = "sys_exit")]
pub fn on_any_syscall(context: RawTracePointContext) -> u32 {
    let number = kernel::read(context.arg(0), Registers::SYSCALL_NUMBER as u32);
    if matches!(
        number,
        syscall::BRK | syscall::MMAP | syscall::MUNMAP | syscall::MREMAP
    ) {
        returned(number, context.arg(1));
    }
    0
}

#[inline(always)]
fn whole_pages(bytes: u64) -> u64 {
    let mask = kernel::page_bytes() - 1;
    bytes.wrapping_add(mask) & !mask
}

#[inline(always)]
fn returned(number: i32, result: u64) {
    let pid = kernel::current_pid();
    let Some(process) = maps::watched(pid) else {
        return;
    };
    process.host_pid = bpf_get_current_pid_tgid() >> 32;
    let Some(arguments) = native_arguments() else {
        return;
    };
    let calls = match number {
        syscall::BRK => &mut process.calls[0],
        syscall::MMAP => &mut process.calls[1],
        syscall::MUNMAP => &mut process.calls[2],
        _ => &mut process.calls[3],
    };
    maps::add(calls, 1);
    if result >= FIRST_ERROR {
        return;
    }
    let mut change = event(kind::UNMAP, pid);
    let wants_stack = match number {
        syscall::BRK => {
            flight::note_mapping(&mut process.flight, 0, 0);
            if !lowered_break(process, result, &mut change) {
                return;
            }
            false
        }
        syscall::MMAP => mapped(&arguments, result, &mut change),
        syscall::MUNMAP => {
            (change.address, change.size) = (arguments[0], whole_pages(arguments[1]));
            false
        }
        _ => {
            change.kind = kind::REMAP;
            (change.old_address, change.old_size) = (arguments[0], whole_pages(arguments[1]));
            (change.address, change.size) = (result, whole_pages(arguments[2]));
            change.flags = arguments[3] as u32;
            true
        }
    };
    if wants_stack {
        flight::note_mapping(&mut process.flight, change.address, change.size);
    } else if number != syscall::MMAP {
        flight::note_unmapping(
            &mut process.flight,
            pid,
            change.address,
            if number == syscall::BRK {
                0
            } else {
                change.size
            },
        );
    }
    match maps::sampled(pid) {
        Some(sampling) if wants_stack => output::send_with_stack_by_chance(&change, sampling),
        Some(_) => output::send(&change),
        None => {}
    }
}

#[inline(always)]
fn native_arguments() -> Option<[u64; 5]> {
    use kernel::syscall_argument as argument;
    Registers::is_native(kernel::user_register(Registers::MODE)).then(|| {
        [
            argument(0),
            argument(1),
            argument(2),
            argument(3),
            argument(4),
        ]
    })
}

/// A failed brk returns the old break, so it changes nothing here.
#[inline(always)]
fn lowered_break(process: &mut Watched, result: u64, change: &mut Event) -> bool {
    let end = whole_pages(result);
    let old_end = core::mem::replace(&mut process.program_break, end);
    (change.address, change.size) = (end, old_end.wrapping_sub(end));
    end < old_end
}

/// Returns whether the mapping can hold the job's own memory as it stands.
#[inline(always)]
fn mapped(arguments: &[u64; 5], address: u64, change: &mut Event) -> bool {
    let [_, length, protection, flags, descriptor] = *arguments;
    let anonymous = flags & MAP_ANONYMOUS != 0;
    (change.address, change.size) = (address, whole_pages(length));
    (change.flags, change.protection) = (flags as u32, protection);
    if flags & MAP_SHARED != 0 {
        if !anonymous && let Some(file) = kernel::tmpfs_file(descriptor) {
            (change.inode, change.device) = file;
        }
        if anonymous || change.inode != 0 {
            change.kind = kind::SHARED_FILE;
            output::send_lifecycle(change);
        }
    }
    change.kind = kind::MAP;
    (anonymous || change.inode != 0) && protection != PROT_NONE
}
