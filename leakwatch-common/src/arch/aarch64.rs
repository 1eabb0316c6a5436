//! What both sides must know about arm64.

use core::mem::offset_of;

/// The byte above is a tag, and this bit is set in the kernel's own addresses.
pub const USER_ADDRESS_END: u64 = 1 << 55;

/// By an abort's syndrome: a write that a page's permissions forbid, at any level of the page table.
pub const fn is_write_to_present(syndrome: u32) -> bool {
    const WRITE: u32 = 1 << 6;
    syndrome & (WRITE | 0b11_1100) == WRITE | 0b1100
}

/// By an abort's syndrome, whose class is even for those from a lower exception level.
pub const fn is_from_user_mode(syndrome: u32) -> bool {
    syndrome >> 26 & 1 == 0
}

pub const fn untagged(address: u64) -> u64 {
    address << 8 >> 8
}

/// None is known to be slowed by a watchpoint.
pub const fn is_string_instruction(_code: u32) -> bool {
    false
}

pub mod syscall {
    pub const FALLOCATE: i32 = 47;
    pub const READ: i32 = 63;
    pub const WRITE: i32 = 64;
    pub const READV: i32 = 65;
    pub const WRITEV: i32 = 66;
    pub const PREAD64: i32 = 67;
    pub const PWRITE64: i32 = 68;
    pub const PREADV: i32 = 69;
    pub const PWRITEV: i32 = 70;
    pub const SENDFILE: i32 = 71;
    pub const SPLICE: i32 = 76;
    pub const RECVFROM: i32 = 207;
    pub const RECVMSG: i32 = 212;
    pub const BRK: i32 = 214;
    pub const MUNMAP: i32 = 215;
    pub const MREMAP: i32 = 216;
    pub const MMAP: i32 = 222;
    pub const MLOCK: i32 = 228;
    pub const MADVISE: i32 = 233;
    pub const COPY_FILE_RANGE: i32 = 285;
    pub const PREADV2: i32 = 286;
    pub const PWRITEV2: i32 = 287;
}

/// The kernel's `pt_regs`. The constants are offsets into it.
#[repr(C)]
pub struct Registers {
    x: [u64; 31],
    sp: u64,
    pc: u64,
    pstate: u64,
    orig_x0: u64,
    syscallno: i32,
}

impl Registers {
    pub const SYSCALL_NUMBER: usize = offset_of!(Self, syscallno);
    /// These survive the call, so one probe at its exit sees arguments and result.
    pub const SYSCALL_ARGUMENTS: [usize; 5] = [offset_of!(Self, orig_x0), 8, 2 * 8, 3 * 8, 4 * 8];
    pub const INSTRUCTION_POINTER: usize = offset_of!(Self, pc);
    pub const STACK_POINTER: usize = offset_of!(Self, sp);
    pub const FRAME_POINTER: usize = 29 * 8;
    pub const LINK: Option<usize> = Some(30 * 8);
    pub const MODE: usize = offset_of!(Self, pstate);

    /// False for 32-bit code, whose system calls are numbered differently.
    pub const fn is_native(mode: u64) -> bool {
        mode & 0x10 == 0
    }

    pub const fn is_in_kernel(&self) -> bool {
        self.pstate & 0xf != 0
    }

    pub const fn instruction_pointer(&self) -> u64 {
        self.pc
    }

    pub const fn stack_pointer(&self) -> u64 {
        self.sp
    }

    pub const fn return_value(&self) -> u64 {
        self.x[0]
    }

    /// At a function's entry: where it will return to, and the stack pointer then.
    pub fn continuation(&self, _read: impl FnOnce(u64) -> u64) -> (u64, u64) {
        (self.x[30], self.sp)
    }

    pub const fn call_arguments(&self) -> [u64; 3] {
        [self.x[0], self.x[1], self.x[2]]
    }

    /// The fourth and the fifth.
    pub const fn further_arguments(&self) -> [u64; 2] {
        [self.x[3], self.x[4]]
    }
}
