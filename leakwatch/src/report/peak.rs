//! A job's highest memory, and what it died of.

use serde::{Deserialize, Serialize};

use super::{Finding, Line};
use crate::observation::{LimitKind, Pid, Seconds};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peak {
    pub bytes: u64,
    pub unix_seconds: Seconds,
    /// What it added on the way up and still held at the top, since it was last level, and how long that took.
    pub rise_bytes: u64,
    pub rise_seconds: Seconds,
    /// It was level, rose markedly, and came down or ended soon after.
    pub is_spike: bool,
    pub limit: Option<PeakLimit>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PeakLimit {
    pub kind: LimitKind,
    pub bytes: u64,
    /// The peak's share of it.
    pub ratio: f64,
    /// What was left at the top, by the job and by whatever else the limit is on.
    pub headroom_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuPeak {
    /// Of the process whose tensors took the most. With no `pid`, NVML's figure for the job.
    pub bytes: u64,
    pub pid: Option<Pid>,
    pub unix_seconds: Seconds,
    pub findings: Vec<Finding>,
}

/// The latest of PyTorch's out-of-memory errors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutOfMemory {
    pub pid: Pid,
    /// As the process numbers its devices.
    pub device: u32,
    pub unix_seconds: Seconds,
    pub count: u64,
    pub requested_bytes: u64,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    pub cause: Shortage,
    pub requested_at: Option<Line>,
    pub explanation: String,
}

impl OutOfMemory {
    pub fn line(&self) -> Option<(&super::Site, Pid)> {
        Some((&self.requested_at.as_ref()?.site, self.pid))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shortage {
    /// The cache had as much free, but in pieces.
    Fragmentation,
    LiveTensors,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Death {
    pub cause: DeathCause,
    /// Another job, which filled the memory that this one was killed for.
    pub culprit: Option<Culprit>,
    pub explanation: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeathCause {
    OomKill,
    KilledAtLimit,
    KilledInSpike,
    SharedMemoryFull,
    GpuOutOfMemory,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Culprit {
    pub job_id: String,
    pub name: String,
    pub memory_bytes: u64,
    /// Just before the kill.
    pub gained_bytes: u64,
    /// What the two jobs shared.
    pub limit: LimitKind,
}

/// What a job's flight recorder knows beyond the engine: names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    pub peak: Option<Peak>,
    pub out_of_memory: Option<OutOfMemory>,
}
