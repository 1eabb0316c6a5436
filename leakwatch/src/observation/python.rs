//! Plain facts about a Python process's objects.

use super::Seconds;

/// One reading of a Python process's objects.
#[derive(Default)]
pub struct HeapScan {
    pub started: Seconds,
    pub seconds: Seconds,
    pub cpu_seconds: Seconds,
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
