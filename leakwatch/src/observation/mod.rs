//! Plain facts about watched processes: what the observing stages hand to `analysis`.

mod frame;
mod gap;
mod gpu;
mod look;
mod plan;
mod python;
mod record;

use std::collections::BTreeMap;
use std::ops::Range;

pub use leakwatch_common::arch::PAGE_SIZE;
use serde::{Deserialize, Serialize};

pub use self::frame::*;
pub use self::gap::*;
pub use self::gpu::*;
pub use self::look::*;
pub use self::plan::*;
pub use self::python::*;
pub use self::record::*;

pub type Pid = u32;
/// A thread's id as the host numbers it.
pub type ThreadId = u32;
/// A duration, or a time on CLOCK_MONOTONIC.
pub type Seconds = f64;

pub type Uid = u32;
pub const ROOT: Uid = 0;

pub fn may_see(viewer: Uid, owner: Uid) -> bool {
    viewer == ROOT || viewer == owner
}

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StackId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event<What> {
    pub time: Seconds,
    pub pid: Pid,
    pub thread: ThreadId,
    pub what: What,
}

/// Reported for every process in scope.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Lifecycle {
    Fork {
        child: Pid,
    },
    Exec,
    Exit {
        wait_status: Option<i32>,
    },
    OomKill,
    /// Shared memory was mapped or written; `file` is unknown for an anonymous mapping.
    SharedMemory {
        file: Option<FileId>,
    },
    /// A record of the flight recorder's, as the kernel sent it.
    Flight(Box<[u8]>),
}

/// Reported for sampled processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Activity {
    Map {
        range: Range<u64>,
        purpose: MapPurpose,
    },
    Unmap {
        range: Range<u64>,
    },
    Remap {
        from: Range<u64>,
        to: Range<u64>,
    },
    Page {
        range: Range<u64>,
        rank: u32,
        copied: bool,
    },
    FileWrite {
        file: FileId,
    },
    ThreadStart {
        thread: ThreadId,
    },
    ThreadEnd,
    ProcessStart {
        child: Pid,
    },
    Allocate {
        address: u64,
        size: u64,
        weight: u64,
    },
    Free {
        address: u64,
    },
    Device(DeviceActivity),
    /// A watchpoint was hit. `length` is the word's value at the trap if it is a container's length, else 0.
    Store {
        word: u64,
        length: u64,
    },
    /// A page fault that was sampled by chance and not by its address, and how many it stands for.
    Fault {
        range: Range<u64>,
        faults: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MapPurpose {
    Memory,
    /// Inaccessible for now: an allocator will hand it out piece by piece.
    Reservation,
    ThreadStack,
    Shared(Option<FileId>),
    Code,
    File,
    /// Counted by the driver's calls, not by its pages.
    Pinned,
}

/// The kernel's own counters for one process, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub anonymous: u64,
    pub shared: u64,
    pub file: u64,
    pub swap: u64,
    pub address_space: u64,
    /// Copied on write while sampled, in all.
    pub copied: u64,
}

/// How high one process's memory stands at a moment between two readings of its counters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Level {
    pub pid: Pid,
    /// Anonymous and swapped.
    pub private: u64,
    pub shared: u64,
    /// The mapping that it seems to be filling. `None` for a heap, or if that is not known.
    pub filled: Option<Range<u64>>,
    pub unmapped: Option<Range<u64>>,
    /// Of a thread that was being given a page just then.
    pub stack: Option<StackId>,
    /// The stack has no Python frames, though the process runs Python: a pool's thread works for another.
    pub is_helpers: bool,
}

/// What a walk of one process's page tables finds of its anonymous and swapped memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rollup {
    /// With each shared page divided among those who map it.
    pub proportional: u64,
    pub private: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PageState {
    Absent,
    /// Anonymous and this process's alone, or swapped out.
    Own,
    /// Anonymous and shared with a fork, or the zero page.
    Inherited,
    FileOrShared,
}

/// What a page is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// One of glibc's heaps, where blocks of many owners lie side by side.
    Heap,
    /// A malloc block with a mapping to itself.
    LargeBlock {
        bytes: u64,
    },
    PythonObjects {
        bytes: u64,
    },
    Anonymous,
    Stack,
    Segment(FileId),
}

/// Block sizes, exact up to 1 KiB and in 16 steps for each doubling above.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SizeClass(pub u64);

impl SizeClass {
    pub fn of(bytes: u64) -> Self {
        let dropped_bits = if bytes > 1024 { bytes.ilog2() - 4 } else { 0 };
        Self(bytes >> dropped_bits << dropped_bits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Occupant {
    Free,
    Block(SizeClass),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub resident_bytes: u64,
    pub chunks: u64,
}

/// One walk over a process's glibc heaps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HeapWalk {
    pub occupants: BTreeMap<Occupant, Tally>,
    /// What lies at each of the addresses that were asked about.
    pub at: BTreeMap<u64, Occupant>,
}

/// What the chunk headers around a traced block say now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockState {
    InUse {
        chunk_bytes: u64,
        free_neighbour_bytes: u64,
    },
    /// Its own mapping accounts for it.
    Mapped,
    Gone,
}

/// A piece of shared memory that a job holds or has left behind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub file: FileId,
    pub bytes: u64,
    pub holders: Vec<Pid>,
    pub descriptors: u32,
    /// Where it can still be opened.
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitKind {
    Cgroup,
    Host,
    AddressSpace,
    Commit,
    SharedMemory,
}

impl LimitKind {
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Cgroup => "its cgroup's limit",
            Self::Host => "the host's memory",
            Self::AddressSpace => "its address-space limit",
            Self::Commit => "the host's commit limit",
            Self::SharedMemory => "/dev/shm",
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ceiling {
    pub kind: LimitKind,
    pub bytes: u64,
    pub headroom: u64,
}

/// What happened in one malloc window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WindowOutcome {
    pub pid: Pid,
    pub opened: Seconds,
    pub recorded_until: Seconds,
    pub closed: Seconds,
    /// Time that the traps took from the job: while recording, and in all.
    pub recording_stall: Seconds,
    pub stall: Seconds,
    pub allocations: [u64; leakwatch_common::SIZE_OCTAVES],
}

/// How long a process's main thread has run and waited for a CPU, and how long all its threads have run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Scheduling {
    pub time: Seconds,
    pub main_ran: Seconds,
    pub main_waited: Seconds,
    pub all_ran: Seconds,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub unix_seconds: Seconds,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub oom_killed: bool,
}

/// A process's part in a distributed job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub rank: Option<u32>,
    /// It was started by `multiprocessing` or forked, and so has its parent's rank.
    pub is_worker: bool,
    pub loads_data: bool,
}

impl Role {
    /// `None` if there is nothing to say.
    pub fn label(&self) -> Option<String> {
        match (self.loads_data, self.is_worker, self.rank) {
            (true, _, Some(rank)) => Some(format!("DataLoader worker of rank {rank}")),
            (true, _, None) => Some("DataLoader worker".into()),
            (_, true, Some(rank)) => Some(format!("worker of rank {rank}")),
            (_, false, Some(rank)) => Some(format!("rank {rank}")),
            (.., None) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Malloc {
    Glibc,
    /// Its calls can be traced, but its heap cannot be walked.
    Other,
    #[default]
    Untraceable,
}
