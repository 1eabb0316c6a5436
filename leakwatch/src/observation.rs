//! Plain facts about watched processes: what the observing stages hand to `analysis`.

use std::collections::BTreeMap;
use std::ops::Range;

pub use leakwatch_common::arch::PAGE_SIZE;
use leakwatch_common::space;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug)]
pub struct Event<What> {
    pub time: Seconds,
    pub pid: Pid,
    pub thread: ThreadId,
    pub what: What,
}

/// Reported for every process in scope.
#[derive(Clone, Debug)]
pub enum Lifecycle {
    Fork {
        child: Pid,
    },
    Exec,
    Exit {
        wait_status: i32,
    },
    OomKill,
    /// Shared memory was mapped or written; `file` is unknown for an anonymous mapping.
    SharedMemory {
        file: Option<FileId>,
    },
}

/// Reported for sampled processes.
#[derive(Clone, Debug)]
pub enum Activity {
    Map { range: Range<u64>, purpose: MapPurpose },
    Unmap { range: Range<u64> },
    Remap { from: Range<u64>, to: Range<u64> },
    Page { range: Range<u64>, rank: u32, copied: bool },
    FileWrite { file: FileId },
    ThreadStart { thread: ThreadId },
    ThreadEnd,
    ProcessStart { child: Pid },
    Allocate { address: u64, size: u64, weight: u64 },
    Free { address: u64 },
    Device(DeviceActivity),
}

/// A call of PyTorch's GPU allocator or of the CUDA driver.
#[derive(Clone, Debug)]
pub enum DeviceActivity {
    Allocate { space: Space, address: u64, size: u64, weight: u64 },
    Free { space: Space, address: u64 },
    Map { address: u64, handle: u64 },
    Unmap { range: Range<u64> },
}

/// See [`leakwatch_common::space`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u32)]
pub enum Space {
    Tensor = space::TENSOR,
    Cache = space::CACHE,
    Driver = space::DRIVER,
    Handle = space::HANDLE,
    Pinned = space::PINNED,
}

/// What the device probes on one process have counted since they were attached.
#[derive(Clone, Debug, Default)]
pub struct TapReading {
    pub pid: Pid,
    pub session: u64,
    pub opened: Seconds,
    pub time: Seconds,
    pub stall: Seconds,
    /// PyTorch's own: a device, and its allocated and reserved bytes.
    pub totals: Vec<(u32, u64, u64)>,
}

/// A device, or a MIG instance of one, as NVML sees it.
#[derive(Clone, Debug, Default)]
pub struct Gpu {
    /// Its index, or `index:slot` for a MIG instance.
    pub name: String,
    pub uuid: String,
    /// Each is `None` if its query failed.
    pub memory: Option<GpuCapacity>,
    pub processes: Option<BTreeMap<Pid, Option<u64>>>,
}

#[derive(Clone, Copy, Debug)]
pub struct GpuCapacity {
    pub used: u64,
    pub free: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub anonymous: u64,
    pub shared: u64,
    pub file: u64,
    pub swap: u64,
    pub address_space: u64,
    /// Copied on write while sampled, in all.
    pub copied: u64,
}

/// What a walk of one process's page tables finds of its anonymous and swapped memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rollup {
    /// With each shared page divided among those who map it.
    pub proportional: u64,
    pub private: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageState {
    Absent,
    /// Anonymous and this process's alone, or swapped out.
    Own,
    /// Anonymous and shared with a fork, or the zero page.
    Inherited,
    FileOrShared,
}

/// What a page is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SizeClass(pub u64);

impl SizeClass {
    pub fn of(bytes: u64) -> Self {
        let dropped_bits = if bytes > 1024 { bytes.ilog2() - 4 } else { 0 };
        Self(bytes >> dropped_bits << dropped_bits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Occupant {
    Free,
    Block(SizeClass),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub resident_bytes: u64,
    pub chunks: u64,
}

/// One walk over a process's glibc heaps.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub occupants: BTreeMap<Occupant, Tally>,
    /// What lies at each of the addresses that were asked about.
    pub at: BTreeMap<u64, Occupant>,
}

/// What the chunk headers around a traced block say now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Debug)]
pub struct Segment {
    pub file: FileId,
    pub bytes: u64,
    pub holders: Vec<Pid>,
    pub descriptors: u32,
    /// Where it can still be opened.
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitKind {
    Cgroup,
    Host,
    AddressSpace,
    Commit,
    SharedMemory,
}

#[derive(Clone, Copy, Debug)]
pub struct Ceiling {
    pub kind: LimitKind,
    pub bytes: u64,
    pub headroom: u64,
}

/// What happened in one malloc window.
#[derive(Clone, Debug)]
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

/// One reading of a Python process's objects.
#[derive(Default)]
pub struct HeapScan {
    pub started: Seconds,
    pub seconds: Seconds,
    pub reading_seconds: Seconds,
    pub objects: u64,
    /// It ran into the cap on objects or on time.
    pub is_capped: bool,
    pub collector_enabled: Option<bool>,
    pub rows: Vec<ContainerRow>,
    pub types: Vec<TypeCount>,
}

/// All the containers that one path leads to.
#[derive(Default)]
pub struct ContainerRow {
    pub path: String,
    pub container: String,
    pub item_type: Option<String>,
    pub containers: u64,
    pub items: u64,
    /// Of all that they lead to, as far as sizes can be read.
    pub bytes: f64,
    /// The objects among that whose size cannot be read, each weighed by how much it may hide.
    pub opacity: f64,
    /// Only some of the items were followed.
    pub is_sampled: bool,
    /// The path begins in the user's own code.
    pub is_users: bool,
    pub largest: ContainerId,
    pub read_at: Seconds,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ContainerId {
    pub address: u64,
    pub type_address: u64,
    pub is_set: bool,
}

pub struct TypeCount {
    pub name: String,
    pub reached: u64,
    /// Found in the allocator's pools, which hold objects of up to 512 bytes.
    pub allocated: u64,
}
