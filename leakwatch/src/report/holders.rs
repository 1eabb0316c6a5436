//! What holds a Python job's memory. Only names, types and counts: never the user's data.

use serde::{Deserialize, Serialize};

use crate::observation::{Pid, Seconds};

/// A container that keeps growing, or many that grow alike.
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
    /// Of what it leads to, as far as sizes can be read: an autograd graph's cannot.
    pub readable_bytes_per_second: u64,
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
