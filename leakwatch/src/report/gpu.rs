//! A job's GPU memory.

use serde::{Deserialize, Serialize};

use super::{Cycle, Finding, Reason, Suspicion, Verdict};
use crate::observation::Seconds;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub verdict: Verdict,
    pub reason: Reason,
    pub growth_bytes_per_second: Option<i64>,
    #[serde(default)]
    pub growth_bytes: Option<u64>,
    pub cycle: Option<Cycle>,
    pub bytes: GpuMemory,
    pub limit: Option<GpuLimit>,
    pub suspicion: Option<Suspicion>,
    pub timeline: Vec<GpuPoint>,
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub peak: Option<super::GpuPeak>,
    #[serde(default)]
    pub out_of_memory: Option<super::OutOfMemory>,
}

/// Summed over the job's processes and devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuMemory {
    /// NVML's figure.
    pub used: Option<u64>,
    /// What PyTorch has taken from the driver, and the live tensors within that.
    pub reserved: Option<u64>,
    pub allocated: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuPoint {
    pub unix_seconds: Seconds,
    pub bytes: GpuMemory,
}

/// The device that will be full first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuLimit {
    pub gpu: String,
    pub bytes: u64,
    pub seconds_left: Option<u64>,
}
