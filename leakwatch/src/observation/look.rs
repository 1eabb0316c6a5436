//! What one look at a job sees it hold: names, types, shapes and sizes, never data.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Gap, Pid, Seconds, SizeClass, Tally};

/// The path of one owner that no variable leads to, and how those of the others begin.
pub const GARBAGE: &str = "<garbage>";
pub const NO_VARIABLE: &str = "<no variable>: ";

#[derive(Default)]
pub struct Look {
    pub unix_seconds: Seconds,
    pub seconds: Seconds,
    /// The root first.
    pub processes: Vec<ProcessLook>,
    pub shared_bytes: u64,
    pub gaps: Vec<Gap>,
}

#[derive(Default)]
pub struct ProcessLook {
    pub pid: Pid,
    pub name: String,
    pub role: Option<String>,
    /// It shares pages with its parent, which has them in its own figures.
    pub is_fork: bool,
    /// Anonymous and swapped memory: what the figures below divide, and its share of the job's.
    pub bytes: u64,
    pub proportional_bytes: u64,
    /// NVML's figure.
    pub gpu_bytes: Option<u64>,
    /// `None` if it was not read.
    pub native: Option<NativeUse>,
    pub python: Option<Inventory>,
}

#[derive(Default)]
pub struct NativeUse {
    pub stack_bytes: u64,
    /// In glibc's heaps: free chunks, and what could not be walked.
    pub free_bytes: u64,
    pub unread_bytes: u64,
    pub blocks: BTreeMap<SizeClass, Tally>,
}

impl NativeUse {
    pub fn add_block(&mut self, class: SizeClass, resident_bytes: u64) {
        let tally = self.blocks.entry(class).or_default();
        tally.chunks += u64::from(resident_bytes > 0);
        tally.resident_bytes += resident_bytes;
    }
}

/// Of one Python process. Bytes are resident or swapped, and leave out shared memory.
#[derive(Default)]
pub struct Inventory {
    pub objects: u64,
    /// Large containers are estimated from their first items, and garbage was not looked for.
    pub is_sampled: bool,
    pub collector_enabled: Option<bool>,
    pub object_bytes: u64,
    pub tensor_bytes: u64,
    pub array_bytes: u64,
    /// With its payloads, which the three above leave out.
    pub garbage_bytes: u64,
    pub free_pool_bytes: u64,
    pub gpu_bytes: u64,
    pub tensors: u64,
    /// Those that fit no known layout.
    pub unread_tensors: u64,
    pub model: Model,
    /// Largest first.
    pub owners: Vec<Owner>,
    /// Where pymalloc's pools lie.
    pub pools: Vec<Range<u64>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Owner {
    pub pid: Pid,
    pub path: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub items: Option<u64>,
    pub retained_bytes: u64,
    pub gpu_bytes: u64,
    /// Other variables that keep the same, and must let go too.
    pub shared_with: Vec<String>,
    /// It is, or lies in, an exception's traceback.
    pub is_in_traceback: bool,
    /// Largest first.
    pub tensors: Vec<TensorGroup>,
    pub contents: Vec<Contents>,
    pub advice: Option<String>,
}

/// Tensors that are alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorGroup {
    pub shape: Vec<u64>,
    pub dtype: Option<String>,
    pub device: String,
    pub count: u64,
    /// Resident or not. A storage that several tensors share goes to the first.
    pub storage_bytes: u64,
    pub grad_fn: Option<String>,
    /// Each uses half of its storage or less, and is charged all of it.
    pub is_view: bool,
    pub is_saved_for_backward: bool,
}

/// The objects on one path within an owner.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub path: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub objects: u64,
    pub bytes: u64,
    pub gpu_bytes: u64,
}

/// The storages of tensors by what they are for, as PyTorch would count them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub parameters: Placed,
    pub gradients: Placed,
    pub optimizer_state: Placed,
    pub activations: Placed,
}

impl Model {
    pub fn parts(&mut self) -> [(&'static str, &mut Placed); 4] {
        [
            ("parameters", &mut self.parameters),
            ("gradients", &mut self.gradients),
            ("optimizer state", &mut self.optimizer_state),
            ("activations", &mut self.activations),
        ]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    pub host_bytes: u64,
    pub gpu_bytes: u64,
}
