//! What both sides must know about the processor.

// Not in `cfg_select!`, whose modules rustfmt does not follow.
#[cfg(any(target_arch = "aarch64", bpf_target_arch = "aarch64"))]
mod aarch64;
#[cfg(not(any(target_arch = "aarch64", bpf_target_arch = "aarch64")))]
mod x86_64;

#[cfg(any(target_arch = "aarch64", bpf_target_arch = "aarch64"))]
pub use self::aarch64::*;
#[cfg(not(any(target_arch = "aarch64", bpf_target_arch = "aarch64")))]
pub use self::x86_64::*;

/// Of the smallest page of any kernel, in which leakwatch counts. A larger page is a run of these.
pub const PAGE_SHIFT: u32 = 12;
pub const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;

/// The number of the system call of a thread that entered the kernel by an exception.
pub const NO_SYSCALL: i32 = -1;

/// Whether the kernel can give the caller pages without going back to it in between.
pub fn adds_pages(number: i32) -> bool {
    use self::syscall::*;
    matches!(
        number,
        NO_SYSCALL | MMAP | MREMAP | MADVISE | MLOCK | RECVFROM | RECVMSG
    ) || matches!(number, READ | READV | PREAD64 | PREADV | PREADV2)
}

/// Where the register lies that holds a descriptor which the call fills with data.
pub const fn written_descriptor(number: i32) -> Option<usize> {
    use self::syscall::*;
    match number {
        WRITE | WRITEV | PWRITE64 | PWRITEV | PWRITEV2 | SENDFILE | FALLOCATE => {
            Some(Registers::SYSCALL_ARGUMENTS[0])
        }
        SPLICE | COPY_FILE_RANGE => Some(Registers::SYSCALL_ARGUMENTS[2]),
        _ => None,
    }
}
