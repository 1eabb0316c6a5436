//! What the two sides keep in maps and globals.

/// The kernel's default `pid_max`. Each place takes 192 bytes of kernel memory, used or not: 6 MiB in all.
pub const MAX_PROCESSES: u32 = 32_768;
pub const MAX_SAMPLED_PROCESSES: u32 = 8_192;
pub const MAX_TRACKED_BLOCKS: u32 = 65_536;
/// Half of it may hold the flight recorder's samples, about 55 of them.
pub const LIFECYCLE_RING_BYTES: u32 = 4 << 20;
/// The flight recorder takes stacks in processes of this size or more. An idle interpreter is smaller.
pub const MIN_RECORDED_BYTES: u64 = 32 << 20;
pub const SAMPLE_RING_BYTES: u32 = 32 << 20;

record! {
    /// Where this kernel keeps what the programs read, in bytes. rustc emits no CO-RE relocations.
    pub struct KernelLayout {
        /// Inode of the daemon's PID namespace, or 0 if that is the host's.
        pub pid_namespace: u32,
        pub page_seed: u32,
        /// A page of the kernel's is 2^this of [`crate::arch::PAGE_SIZE`].
        pub page_order: u32,
        pub task_pid: u32,
        pub task_tgid: u32,
        pub task_group_leader: u32,
        pub task_thread_pid: u32,
        pub task_signal: u32,
        pub task_exit_code: u32,
        pub task_files: u32,
        pub task_thread_pointer: u32,
        pub task_memory: u32,
        /// Of the first of the address space's page counts, and from each to the next.
        pub memory_counts: u32,
        pub memory_count_stride: u32,
        pub signal_live: u32,
        pub pid_level: u32,
        pub pid_numbers: u32,
        pub namespace_inode: u32,
        pub files_table: u32,
        pub table_descriptors: u32,
        pub file_inode: u32,
        pub inode_number: u32,
        pub inode_mode: u32,
        pub inode_superblock: u32,
        pub superblock_magic: u32,
        pub superblock_device: u32,
    }
}

/// The order of [`Watched::calls`].
pub const SYSCALL_NAMES: [&str; 4] = ["brk", "mmap", "munmap", "mremap"];

record! {
    /// Kept by the kernel for each process in scope.
    pub struct Watched {
        pub calls: [u64; 4],
        /// Bytes copied on write while the process was sampled. No counter of the kernel's has them.
        pub copied_bytes: u64,
        pub program_break: u64,
        /// As the host numbers it; 0 until the process forks or maps something.
        pub host_pid: u64,
        pub flight: Flight,
    }
}

record! {
    /// The flight recorder's notes on one process. Levels are bytes, and times nanoseconds.
    pub struct Flight {
        pub reported_level: u64,
        pub highest_level: u64,
        /// The latest mapping that can hold its own memory, and its level then.
        pub mapping: u64,
        pub mapping_bytes: u64,
        pub level_before_mapping: u64,
        pub sampled_at: u64,
        /// The time until which its stacks have used up their ration.
        pub rationed_until: u64,
        /// How many large unmappings are still reported since the last stack.
        pub unmaps_owed: u64,
    }
}

/// Marks a field of [`PythonLayout`] that this version lacks.
pub const ABSENT: u32 = u32::MAX;

record! {
    /// How to walk one interpreter's frames. All zero for a process without one.
    pub struct PythonLayout {
        /// Address of the pointer to the first thread state.
        pub thread_list: u64,
        /// Signed offset from the thread pointer to the thread's own state, or [`ABSENT`] to search the list.
        pub state_slot: u32,
        pub state_next: u32,
        pub state_thread_id: u32,
        pub state_frame: u32,
        /// Where `state_frame` points to a `_PyCFrame`: the offset of the frame in that.
        pub cframe_frame: u32,
        pub frame_previous: u32,
        pub frame_code: u32,
        pub frame_instruction: u32,
        pub frame_marker: u32,
        pub code_filename: u32,
        pub code_line_table: u32,
        pub code_name: u32,
        /// Where the characters of an ASCII string begin.
        pub string_data: u32,
        pub frame_locals: u32,
    }
}

/// CPython 3.14 keeps flags in the low bits of a frame's code pointer.
pub const POINTER_TAG: u64 = 0b111;

/// See [`crate::PythonFrame::identity`].
pub const fn code_identity(filename: u64, line_table: u64) -> u32 {
    ((filename >> 4) as u32).rotate_left(16) ^ (line_table >> 4) as u32
}

record! {
    /// Set by the daemon for each process that it samples; a fork inherits it.
    pub struct Sampling {
        /// See [`crate::page_rank`].
        pub page_threshold: u32,
        /// The chance, out of 2^32, that a new mapping, thread or process carries its stack.
        pub stack_chance: u32,
        pub python: PythonLayout,
    }
}

/// Allocation sizes are grouped by their power of two.
pub const SIZE_OCTAVES: usize = 32;

record! {
    /// The one malloc window that may be open.
    pub struct Window {
        pub pid: u32,
        pub id: u32,
        /// 0 once only frees are followed.
        pub recording: u64,
        /// A block is sampled with the chance size / interval.
        pub interval_bytes: [u32; SIZE_OCTAVES],
    }
}

record! {
    pub struct BlockKey {
        /// With a device block's [`crate::space`] in the upper half.
        pub pid: u64,
        pub address: u64,
    }
}

record! {
    /// Kept for each CPU.
    pub struct Counters {
        pub emulated_hits: u64,
        pub stepped_hits: u64,
        pub return_hits: u64,
        pub block_stacks: u64,
        pub lifecycle_lost: u64,
        pub samples_lost: u64,
        pub stacks_lost: u64,
        pub processes_lost: u64,
        pub allocations: [u64; SIZE_OCTAVES],
    }
}

/// An allocator probe's cookie is one of these, plus [`cookie::STEPPED`].
pub mod cookie {
    pub const MALLOC: u64 = 1;
    pub const CALLOC: u64 = 2;
    pub const REALLOC: u64 = 3;
    /// Also `aligned_alloc`.
    pub const MEMALIGN: u64 = 4;
    pub const POSIX_MEMALIGN: u64 = 5;
    pub const FREE: u64 = 6;
    /// The probe sits on an instruction that the kernel must single-step.
    pub const STEPPED: u64 = 0x100;
}
