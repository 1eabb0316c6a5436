//! What holds a Python job's memory. Only names, types and counts: never the user's data.

use serde::{Deserialize, Serialize};

use super::answer::Line;
use crate::observation::{Pid, Seconds};

/// An object that keeps ever more, or many that do so alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub pid: Pid,
    pub path: String,
    #[serde(rename = "type")]
    pub container: String,
    pub containers: u64,
    pub items: u64,
    pub items_per_second: f64,
    pub item_type: Option<String>,
    /// Of what it is the shortest way to, as far as sizes can be read.
    pub readable_bytes_per_second: u64,
    /// What nothing else keeps, on the host and on devices.
    #[serde(default)]
    pub retained_bytes: Option<u64>,
    /// The growth of that, and of what it keeps jointly with others as far as the job's growth bears it out.
    #[serde(default)]
    pub bytes_per_second: Option<u64>,
    #[serde(default)]
    pub payload: Option<Payload>,
    /// The lines that were seen to store into it, most often first.
    #[serde(default)]
    pub kept_at: Vec<Line>,
}

/// What most of a holder's new bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Payload {
    AutogradGraph,
    /// Storage that is kept for a view of half of it or less.
    TensorViews,
    ArrayViews,
    Tensors,
    Arrays,
    /// One tensor, array or string that gets longer.
    GrowingBuffer,
    /// A buffer that was allocated once, and becomes resident as it is written.
    FillingBuffer,
    Traceback,
    Objects,
}

/// What the scans of one process found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PythonHeap {
    pub pid: Pid,
    pub scans: u32,
    /// Of the last scan.
    pub objects: u64,
    pub scan_seconds: Seconds,
    pub collector_enabled: Option<bool>,
    pub growing_types: Vec<TypeGrowth>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TypeGrowth {
    #[serde(rename = "type")]
    pub name: String,
    pub objects: u64,
    pub objects_per_second: f64,
    /// Those to which no variable leads: uncollected cycles, or objects that native code holds.
    pub unreached_per_second: f64,
}
