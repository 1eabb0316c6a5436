//! Plain facts about GPUs and their allocators.

use std::collections::BTreeMap;
use std::ops::Range;

use leakwatch_common::space;
use serde::{Deserialize, Serialize};

use super::{Pid, Seconds};

/// A call of PyTorch's GPU allocator or of the CUDA driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DeviceActivity {
    Allocate {
        space: Space,
        address: u64,
        size: u64,
        weight: u64,
    },
    Free {
        space: Space,
        address: u64,
    },
    Map {
        address: u64,
        handle: u64,
    },
    Unmap {
        range: Range<u64>,
    },
}

/// See [`leakwatch_common::space`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u32)]
pub enum Space {
    Tensor = space::TENSOR,
    Cache = space::CACHE,
    Driver = space::DRIVER,
    Handle = space::HANDLE,
    Pinned = space::PINNED,
    HostHandle = space::HOST_HANDLE,
}

/// What the device probes on one process have counted since they were attached.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuProbeReading {
    pub pid: Pid,
    pub session: u64,
    pub opened: Seconds,
    pub time: Seconds,
    pub stall: Seconds,
    /// PyTorch's own: a device, and its allocated and reserved bytes.
    pub totals: Vec<(u32, u64, u64)>,
}

/// PyTorch's allocator has found no room on a device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuFull {
    pub pid: Pid,
    pub device: u32,
    pub asked: u64,
    pub allocated: u64,
    pub reserved: u64,
    pub stack: Option<super::StackId>,
}

/// A device, or a MIG instance of one, as NVML sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    /// Its index, or `index:slot` for a MIG instance.
    pub name: String,
    pub uuid: String,
    /// Each is `None` if its query failed.
    pub memory: Option<GpuCapacity>,
    pub processes: Option<BTreeMap<Pid, Option<u64>>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuCapacity {
    pub used: u64,
    pub free: u64,
    pub total: u64,
}

/// What one process has on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuShare {
    pub pid: Pid,
    pub gpu: String,
    pub bytes: Option<u64>,
    pub capacity: Option<GpuCapacity>,
}
