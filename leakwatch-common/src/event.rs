//! What the kernel programs send through the ring buffers.

use crate::arch::PAGE_SIZE;

/// The values of [`Event::kind`], with the fields that each one fills.
pub mod kind {
    /// `child`.
    pub const FORK: u32 = 1;
    pub const EXEC: u32 = 2;
    /// `flags`: the wait status.
    pub const EXIT: u32 = 3;
    pub const OOM_KILL: u32 = 4;
    /// `inode`, `device`: shared memory that was mapped or written; inode 0 if it is anonymous.
    pub const SHARED_FILE: u32 = 5;

    /// `size`: the process's anonymous and swapped bytes; `old_size`: its shared ones. `address`, `weight`: where the
    /// mapping that it seems to fill begins, and how long that is, or zeros.
    pub const LEVEL: u32 = 6;
    /// As [`LEVEL`], with the range that it has just unmapped.
    pub const LEVEL_AFTER_UNMAP: u32 = 7;
    /// `size`: the bytes asked for; `old_size`, `weight`: those allocated and reserved; `device`.
    pub const DEVICE_FULL: u32 = 8;

    /// `address`, `size`, `flags`, `protection`; `inode` and `device` for a shared tmpfs file.
    pub const MAP: u32 = 16;
    /// `address`, `size`.
    pub const UNMAP: u32 = 17;
    /// `address`, `size`, `old_address`, `old_size`, `flags`.
    pub const REMAP: u32 = 18;
    /// `address`, `size`, `flags` ([`super::PAGE_COPIED`]), `weight` (the page's rank).
    pub const PAGE: u32 = 19;
    /// `inode`, `device`: a tmpfs file gained a page through a system call.
    pub const FILE_PAGE: u32 = 20;
    /// `child`: a thread id.
    pub const THREAD_START: u32 = 21;
    pub const THREAD_END: u32 = 22;
    /// `child`: a process id.
    pub const PROCESS_START: u32 = 23;
    /// `address`, `size`, `weight` (the bytes that the sample stands for).
    pub const ALLOCATE: u32 = 24;
    /// `address`.
    pub const FREE: u32 = 25;
    /// `flags` (a [`crate::space`]), `address`, `size`, `weight`; `old_address`: the function that
    /// has just returned, or 0.
    pub const DEVICE_ALLOCATE: u32 = 26;
    /// `flags`, `address`.
    pub const DEVICE_FREE: u32 = 27;
    /// `address`; `old_address`: the handle.
    pub const DEVICE_MAP: u32 = 28;
    /// `address`, `size`.
    pub const DEVICE_UNMAP: u32 = 29;
    /// `address`: a watched word; `size`: its value at the trap.
    pub const STORE: u32 = 30;
    /// A timer found the thread in a string instruction, which a watchpoint can slow.
    pub const STRING_TICK: u32 = 31;
}

/// The page is a private copy of one that was shared.
pub const PAGE_COPIED: u32 = 1;

record! {
    pub struct Event {
        pub kind: u32,
        /// As the daemon's PID namespace numbers it.
        pub pid: u32,
        /// As the host numbers it: only ever compared with other events.
        pub thread: u32,
        pub child: u32,
        /// CLOCK_MONOTONIC.
        pub nanoseconds: u64,
        pub address: u64,
        pub size: u64,
        pub old_address: u64,
        pub old_size: u64,
        pub weight: u64,
        pub inode: u64,
        pub device: u32,
        pub flags: u32,
        pub protection: u64,
    }
}

pub const STACK_PAGES: usize = 8;
pub const STACK_BYTES: usize = STACK_PAGES * PAGE_SIZE as usize;
pub const MAX_PYTHON_FRAMES: usize = 128;

record! {
    pub struct PythonFrame {
        pub code: u64,
        pub instruction: u64,
        /// A method's `self`.
        pub first_variable: u64,
        /// Tells this code object from a later one at the same address; 0 if it was unreadable.
        pub identity: u32,
        /// The byte at [`crate::PythonLayout::frame_marker`].
        pub marker: u32,
    }
}

record! {
    /// Follows an [`Event`] in the same record when the event carries a stack.
    pub struct StackCapture {
        pub instruction_pointer: u64,
        pub stack_pointer: u64,
        pub frame_pointer: u64,
        /// 0 where calls leave their return address on the stack.
        pub link_register: u64,
        /// An address in the function that has just returned to `instruction_pointer`, or 0.
        pub returned_from: u64,
        /// If a return probe has replaced a return address: the stack pointer after that return, and the true address.
        pub replaced_frame: u64,
        pub replaced_return: u64,
        /// Pages of `memory` that hold the stack, from the page of `stack_pointer` up.
        pub pages: u32,
        pub python_depth: u16,
        /// 1 if more Python frames lay beyond the last one recorded.
        pub python_cut: u8,
        /// 1 if this thread has no Python frames, and these are of a thread that seems to wait in a backward pass.
        pub python_borrowed: u8,
        pub python: [PythonFrame; MAX_PYTHON_FRAMES],
        pub memory: [u8; STACK_BYTES],
    }
}

/// A page is sampled when its rank is below the threshold, so every fault at a sampled address is
/// seen and the newest replaces the last. Golden-ratio steps spread samples evenly over a range.
pub const fn page_rank(seed: u32, pid: u32, address: u64) -> u32 {
    const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
    let step = (address >> crate::arch::PAGE_SHIFT).wrapping_add((pid as u64) << 40);
    ((step.wrapping_mul(GOLDEN) >> 32) as u32).wrapping_add(seed)
}
