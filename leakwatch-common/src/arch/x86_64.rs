//! What both sides must know about x86-64.

use core::mem::offset_of;

/// Addresses from here up belong to the kernel, with five-level paging too.
pub const USER_ADDRESS_END: u64 = 1 << 56;

/// By a page fault's error code.
pub const fn is_write_to_present(code: u32) -> bool {
    code & 0b11 == 0b11
}

/// `rep movs` or `rep stos`, by an instruction's first bytes.
pub const fn is_string_instruction(code: u32) -> bool {
    let opcode = if code >> 8 & 0xf0 == 0x40 {
        code >> 16
    } else {
        code >> 8
    };
    code as u8 == 0xf3 && matches!(opcode as u8, 0xa4 | 0xa5 | 0xaa | 0xab)
}

pub mod syscall {
    pub const READ: i32 = 0;
    pub const WRITE: i32 = 1;
    pub const MMAP: i32 = 9;
    pub const MUNMAP: i32 = 11;
    pub const BRK: i32 = 12;
    pub const PREAD64: i32 = 17;
    pub const PWRITE64: i32 = 18;
    pub const READV: i32 = 19;
    pub const WRITEV: i32 = 20;
    pub const MREMAP: i32 = 25;
    pub const MADVISE: i32 = 28;
    pub const SENDFILE: i32 = 40;
    pub const RECVFROM: i32 = 45;
    pub const RECVMSG: i32 = 47;
    pub const MLOCK: i32 = 149;
    pub const SPLICE: i32 = 275;
    pub const FALLOCATE: i32 = 285;
    pub const PREADV: i32 = 295;
    pub const PWRITEV: i32 = 296;
    pub const COPY_FILE_RANGE: i32 = 326;
    pub const PREADV2: i32 = 327;
    pub const PWRITEV2: i32 = 328;
}

/// The kernel's `pt_regs`. The constants are offsets into it.
#[repr(C)]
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
    pub const SYSCALL_NUMBER: usize = offset_of!(Self, orig_ax);
    /// These survive the call, so one probe at its exit sees arguments and result.
    pub const SYSCALL_ARGUMENTS: [usize; 5] = [
        offset_of!(Self, di),
        offset_of!(Self, si),
        offset_of!(Self, dx),
        offset_of!(Self, r10),
        offset_of!(Self, r8),
    ];
    pub const INSTRUCTION_POINTER: usize = offset_of!(Self, ip);
    pub const STACK_POINTER: usize = offset_of!(Self, sp);
    pub const FRAME_POINTER: usize = offset_of!(Self, bp);
    pub const LINK: Option<usize> = None;
    pub const MODE: usize = offset_of!(Self, cs);

    /// False for 32-bit code, whose system calls are numbered differently.
    pub const fn is_native(mode: u64) -> bool {
        mode as u16 == 0x33
    }

    pub const fn is_in_kernel(&self) -> bool {
        self.cs & 3 == 0
    }

    pub const fn instruction_pointer(&self) -> u64 {
        self.ip
    }

    pub const fn stack_pointer(&self) -> u64 {
        self.sp
    }

    pub const fn return_value(&self) -> u64 {
        self.ax
    }

    /// At a function's entry: where it will return to, and the stack pointer then.
    pub fn continuation(&self, read: impl FnOnce(u64) -> u64) -> (u64, u64) {
        (read(self.sp), self.sp + 8)
    }

    pub const fn call_arguments(&self) -> [u64; 3] {
        [self.di, self.si, self.dx]
    }

    /// The fourth and the fifth.
    pub const fn further_arguments(&self) -> [u64; 2] {
        [self.cx, self.r8]
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_repeated_moves_and_stores_are_string_instructions() {
        let is_one = |code| super::is_string_instruction(u32::from_le_bytes(code));
        let (movsb, stosq) = ([0xf3, 0xa4, 0xc3, 0], [0xf3, 0x48, 0xab, 0xc3]);
        let (endbr64, pause, unrepeated) =
            ([0xf3, 0x0f, 0x1e, 0xfa], [0xf3, 0x90, 0xa4, 0], [0xa4; 4]);
        assert_eq!(
            [movsb, stosq, endbr64, pause, unrepeated].map(is_one),
            [true, true, false, false, false]
        );
    }
}
