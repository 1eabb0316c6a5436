//! What a job holds at one moment: the answer of `explain`. Its JSON form is a public interface.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::observation::{Gap, Pid, Seconds};
pub use crate::observation::{Model, Owner, TensorGroup};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holdings {
    pub schema_version: u32,
    pub pid: Pid,
    pub name: String,
    pub unix_seconds: Seconds,
    pub memory_bytes: u64,
    /// Each part is there, and they add up to `memory_bytes`.
    pub parts: BTreeMap<Part, u64>,
    /// Largest first, and disjoint.
    pub owners: Vec<Owner>,
    /// `None` without a PyTorch parameter.
    pub model: Option<Model>,
    pub gpu: Option<GpuHoldings>,
    /// glibc's blocks that are in use, Python's included: the sizes that weigh most.
    pub malloc_blocks: Vec<MallocBlocks>,
    pub processes: Vec<ProcessHoldings>,
    /// For the parts that could be given back.
    pub advice: BTreeMap<Part, String>,
    pub python_objects: u64,
    pub look_seconds: Seconds,
    pub gaps: Vec<Gap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    PythonObjects,
    PythonGarbage,
    Tensors,
    Arrays,
    Native,
    AllocatorFree,
    SharedMemory,
    Stacks,
    Unknown,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuHoldings {
    pub tensor_bytes: u64,
    /// NVML's figure, and what it has beyond the tensors: PyTorch's cache, the context and other libraries.
    pub used_bytes: Option<u64>,
    pub other_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MallocBlocks {
    /// With its header, and rounded down by at most a sixteenth.
    pub block_bytes: u64,
    pub count: u64,
    pub resident_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessHoldings {
    pub pid: Pid,
    pub name: String,
    pub role: Option<String>,
    /// A fork's is what it does not share.
    pub memory_bytes: u64,
}
