//! What the probes on PyTorch's GPU allocator and on the CUDA driver share with the daemon.

pub const MAX_GPU_PROBES: u32 = 128;
pub const MAX_DEVICES: usize = 16;
pub const CALLER_BUCKETS: usize = 512;
/// [`DeviceUse::lowest`] begins anew every 2^27 ns, about an eighth of a second.
pub const EPOCH_SHIFT: u32 = 27;

/// What a block's address names. The same number can mean a block in several of these.
pub mod space {
    pub const TENSOR: u32 = 1;
    /// No block: PyTorch's cache has grown.
    pub const CACHE: u32 = 2;
    pub const DRIVER: u32 = 3;
    /// From cuMemCreate.
    pub const HANDLE: u32 = 4;
    pub const PINNED: u32 = 5;
    /// A [`HANDLE`] of pinned host memory. Only its creation tells it from the others.
    pub const HOST_HANDLE: u32 = 6;
}

/// A device probe's cookie is one of these, plus a [`space`] and [`crate::cookie::STEPPED`].
pub mod device_call {
    pub const MASK: u64 = 0xff;
    pub const SPACE_SHIFT: u32 = 16;

    /// `(address, signed size, allocated, reserved, device)`
    pub const REPORT: u64 = 1;
    /// `(where to store the address, size)`
    pub const ALLOCATE: u64 = 2;
    /// `(address, size)`
    pub const REGISTER: u64 = 3;
    /// `(address)`
    pub const FREE: u64 = 4;
    /// `(address, size, offset, handle)`
    pub const MAP: u64 = 5;
    /// `(address, size)`
    pub const UNMAP: u64 = 6;

    /// Added to [`ALLOCATE`]: `(where to store the address, where to store the pitch, width, height)`
    pub const PITCHED: u64 = 0x200;
}

record! {
    /// PyTorch's own totals for one device, as of its last call.
    pub struct DeviceUse {
        pub allocated: u64,
        pub reserved: u64,
        /// Of `allocated`, during `epoch`.
        pub lowest: u64,
        /// 0 before the first call.
        pub epoch: u64,
    }
}

record! {
    /// The allocations that one caller has made in one second.
    pub struct RecentCalls {
        /// The low bits of each.
        pub second: u16,
        pub caller: u16,
        pub count: u32,
    }
}

record! {
    /// Kept for a process while the device probes are attached to it.
    pub struct GpuProbeState {
        pub session: u64,
        pub emulated_hits: u64,
        pub stepped_hits: u64,
        pub return_hits: u64,
        pub stacks: u64,
        /// Over all devices: now, and at the highest, with when that was.
        pub allocated: u64,
        pub highest: u64,
        pub highest_nanoseconds: u64,
        /// By a hash of caller and size.
        pub recent: [RecentCalls; CALLER_BUCKETS],
        pub devices: [DeviceUse; MAX_DEVICES],
    }
}
