//! Reads of kernel structures and of the current process's memory. A failed read gives zero.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_task_pt_regs,
};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_kernel, bpf_probe_read_user};
use leakwatch_common::KernelLayout;
use leakwatch_common::arch::{PAGE_SIZE, Registers};

/// From linux/mman.h.
pub const PROT_NONE: u64 = 0;
pub const MAP_SHARED: u64 = 0x01;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const MAP_LOCKED: u64 = 0x2000;
pub const MAP_POPULATE: u64 = 0x8000;

#[unsafe(no_mangle)]
// SAFETY: the layout is made of integers.
static LAYOUT: Global<KernelLayout> = Global::new(unsafe { core::mem::zeroed() });

/// One field of [`LAYOUT`], without copying the rest to the stack.
macro_rules! layout {
    ($field:ident) => {
        $crate::kernel::layout_word(core::mem::offset_of!(
            leakwatch_common::KernelLayout,
            $field
        ))
    };
}
pub(crate) use layout;

#[inline(always)]
pub fn layout_word(offset: usize) -> u32 {
    // SAFETY: `Global` is transparent, and `layout!` passes the offset of a `u32` field.
    unsafe {
        (&raw const LAYOUT)
            .byte_add(offset)
            .cast::<u32>()
            .read_volatile()
    }
}

#[inline(always)]
pub fn read<T: Default>(base: u64, offset: u32) -> T {
    // SAFETY: the helper checks the address, and only integers are read.
    unsafe { bpf_probe_read_kernel((base + u64::from(offset)) as *const T) }.unwrap_or_default()
}

#[inline(always)]
pub fn read_user<T: Default>(base: u64, offset: u32) -> T {
    // SAFETY: the helper checks the address, and only integers are read.
    unsafe { bpf_probe_read_user((base + u64::from(offset)) as *const T) }.unwrap_or_default()
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

/// One of the registers with which the current thread entered the kernel. All would not fit on the 512-byte stack.
#[inline(always)]
pub fn user_register<T: Default>(offset: usize) -> T {
    // SAFETY: the helpers check their arguments.
    let saved = unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) };
    read(saved as u64, offset as u32)
}

#[inline(always)]
pub fn syscall_in_progress() -> i32 {
    user_register(Registers::SYSCALL_NUMBER)
}

#[inline(always)]
pub fn syscall_argument(index: usize) -> u64 {
    user_register(Registers::SYSCALL_ARGUMENTS[index])
}

/// Of this kernel's smallest page.
#[inline(always)]
pub fn page_bytes() -> u64 {
    PAGE_SIZE << layout!(page_order)
}

/// The current process's anonymous and swapped bytes, and its shared ones. `None` once it has given up its memory.
#[inline(always)]
pub fn resident_bytes() -> Option<(u64, u64)> {
    /// From `linux/mm_types_task.h`.
    const ANONYMOUS: u32 = 1;
    const SWAPPED: u32 = 2;
    const SHARED: u32 = 3;
    let memory: u64 = read(current_task(), layout!(task_memory));
    // Each CPU keeps a few pages to itself, so a count can be below zero.
    let bytes = |index: u32| {
        read::<i64>(
            memory,
            layout!(memory_counts) + index * layout!(memory_count_stride),
        )
        .max(0) as u64
            * page_bytes()
    };
    (memory != 0).then(|| (bytes(ANONYMOUS) + bytes(SWAPPED), bytes(SHARED)))
}

/// The current process's id in the daemon's PID namespace, or 0 if it has none there.
#[inline(always)]
pub fn current_pid() -> u32 {
    if layout!(pid_namespace) == 0 {
        (bpf_get_current_pid_tgid() >> 32) as u32
    } else {
        namespaced_pid(current_task())
    }
}

#[inline(always)]
pub fn pid_of(task: u64) -> u32 {
    if layout!(pid_namespace) == 0 {
        read(task, layout!(task_tgid))
    } else {
        namespaced_pid(task)
    }
}

#[inline(never)]
fn namespaced_pid(task: u64) -> u32 {
    // `struct upid { int nr; struct pid_namespace *ns; }`, one for each level of nesting.
    const UPID_BYTES: u32 = 16;
    const MAX_NESTING: u32 = 8;
    let leader: u64 = read(task, layout!(task_group_leader));
    let pid: u64 = read(leader, layout!(task_thread_pid));
    let depth: u32 = read(pid, layout!(pid_level));
    for level in 1..MAX_NESTING {
        // LLVM would fold both bounds into one test for equality, in which Linux 6.18's verifier sees no end.
        if level > core::hint::black_box(depth) {
            break;
        }
        let entry = layout!(pid_numbers) + level * UPID_BYTES;
        let namespace: u64 = read(pid, entry + 8);
        if read::<u32>(namespace, layout!(namespace_inode)) == layout!(pid_namespace) {
            return read(pid, entry);
        }
    }
    0
}

/// The inode and device behind a descriptor of the current process, if it is a file in tmpfs.
#[inline(always)]
pub fn tmpfs_file(descriptor: u64) -> Option<(u64, u32)> {
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    const FILE_TYPE: u16 = 0o170_000;
    const REGULAR: u16 = 0o100_000;
    let files: u64 = read(current_task(), layout!(task_files));
    let table: u64 = read(files, layout!(files_table));
    let descriptors: u64 = read(table, layout!(table_descriptors));
    let file: u64 = read(descriptors + u64::from(descriptor as u32) * 8, 0);
    let inode: u64 = read(file, layout!(file_inode));
    let superblock: u64 = read(inode, layout!(inode_superblock));
    let is_tmpfs_file = read::<u64>(superblock, layout!(superblock_magic)) == TMPFS_MAGIC
        && read::<u16>(inode, layout!(inode_mode)) & FILE_TYPE == REGULAR;
    is_tmpfs_file.then(|| {
        (
            read(inode, layout!(inode_number)),
            read(superblock, layout!(superblock_device)),
        )
    })
}
