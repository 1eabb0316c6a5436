//! Everything that both sides must know about x86-64.

use core::mem::offset_of;

pub const PAGE_SHIFT: u32 = 12;
pub const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;
/// Addresses from here up belong to the kernel, with five-level paging too.
pub const USER_ADDRESS_END: u64 = 1 << 56;

/// Page-fault error code bits for a write to a page that is present.
pub const FAULT_WRITE_TO_PRESENT: u64 = 0b11;

pub mod syscall {
    pub const MMAP: u64 = 9;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const MREMAP: u64 = 25;
    /// Made by the kernel's own return-probe trampoline since Linux 6.11.
    pub const URETPROBE: u64 = 335;
    /// What a thread's registers show when it entered the kernel by an exception.
    pub const NONE: u64 = u64::MAX;

    /// Whether the kernel can give the caller pages without going back to it in between.
    pub const fn adds_pages(number: u64) -> bool {
        // read, pread64, readv, madvise, recvfrom, recvmsg, mlock, preadv, preadv2
        matches!(
            number,
            NONE | MMAP | MREMAP | 0 | 17 | 19 | 28 | 45 | 47 | 149 | 295 | 327
        )
    }

    /// Which argument of a call is a descriptor that it fills with data.
    pub const fn written_descriptor(number: u64) -> Option<usize> {
        match number {
            // write, pwrite64, writev, sendfile, fallocate, pwritev, pwritev2
            1 | 18 | 20 | 40 | 285 | 296 | 328 => Some(0),
            // splice, copy_file_range
            275 | 326 => Some(2),
            _ => None,
        }
    }
}

/// The kernel's `pt_regs`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Registers {
    r15_to_r12: [u64; 4],
    bp: u64,
    bx: u64,
    r11: u64,
    r10: u64,
    r9: u64,
    r8: u64,
    ax: u64,
    cx: u64,
    dx: u64,
    si: u64,
    di: u64,
    orig_ax: u64,
    ip: u64,
    cs: u64,
    flags: u64,
    sp: u64,
}

impl Registers {
    pub const SYSCALL_NUMBER_OFFSET: u64 = offset_of!(Self, orig_ax) as u64;
    /// Of a system call's first two.
    pub const ARGUMENT_OFFSETS: [usize; 2] = [offset_of!(Self, di), offset_of!(Self, si)];
    /// Of the instruction, stack and frame pointers.
    pub const POINTER_OFFSETS: [usize; 3] = [
        offset_of!(Self, ip),
        offset_of!(Self, sp),
        offset_of!(Self, bp),
    ];

    pub const fn instruction_pointer(&self) -> u64 {
        self.ip
    }

    pub const fn stack_pointer(&self) -> u64 {
        self.sp
    }

    pub const fn return_value(&self) -> u64 {
        self.ax
    }

    pub const fn syscall_number(&self) -> u64 {
        self.orig_ax
    }

    pub const fn is_in_kernel(&self) -> bool {
        self.cs & 3 == 0
    }

    /// False for 32-bit code, whose system calls are numbered differently.
    pub const fn is_native(&self) -> bool {
        self.cs as u16 == 0x33
    }

    /// These registers survive the call, so one probe at its exit sees arguments and result.
    pub const fn syscall_arguments(&self) -> [u64; 5] {
        [self.di, self.si, self.dx, self.r10, self.r8]
    }

    pub const fn call_arguments(&self) -> [u64; 3] {
        [self.di, self.si, self.dx]
    }

    /// The fourth and the fifth.
    pub const fn further_arguments(&self) -> [u64; 2] {
        [self.cx, self.r8]
    }
}
