//! Plain facts about a Python process's objects: names, types, counts and addresses, never their data.

use serde::{Deserialize, Serialize};

use super::Seconds;

/// Names one path from scan to scan.
pub type RowKey = u64;

/// One reading of a Python process's objects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HeapScan {
    pub started: Seconds,
    pub seconds: Seconds,
    pub cpu_seconds: Seconds,
    pub reading_seconds: Seconds,
    pub objects: u64,
    /// It ran into the cap on objects, on references or on time.
    pub is_capped: bool,
    /// It began at the user's own variables alone, so it has no types, and saw no library share what they keep.
    pub is_users_only: bool,
    pub collector_enabled: Option<bool>,
    /// A row comes after its parent. Paths that lead to little are left out.
    pub rows: Vec<PathRow>,
    pub types: Vec<TypeCount>,
    /// Sorted: an address that was asked about, and the index of the innermost row that leads to it.
    pub answers: Vec<(u64, u32)>,
}

/// All the objects that one path names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PathRow {
    pub path: String,
    /// A hash of the path's steps. A scan of the user's variables alone cannot tell the names in the libraries'
    /// code from data, and has `.*` for them, but its rows have the same identities as a whole scan's.
    pub identity: u64,
    /// The index of the nearest row that this path runs through.
    pub parent: Option<u32>,
    /// Of the largest of the objects.
    pub type_name: String,
    pub item_type: Option<String>,
    pub objects: u64,
    /// Those of the objects that are containers, and their items in all.
    pub containers: u64,
    pub items: u64,
    /// What this path is the shortest way to. Of a container that was sampled, it is an estimate.
    pub reached: Reach,
    /// The part of that to which there is no other way, so that letting go would free it.
    pub retained_bytes: u64,
    /// The path begins in the user's own code.
    pub is_users: bool,
    /// The path begins on a frame's value stack, which also has stale pointers.
    pub is_temporary: bool,
    /// The path ends in a field that Python code cannot name.
    pub is_internal: bool,
    pub largest: ContainerId,
    /// The word that points to one of the objects, if a variable or an attribute does.
    pub slot: Option<Slot>,
    /// The word in which a tensor points to its autograd graph.
    pub grad_fn_word: Option<u64>,
    pub read_at: Seconds,
}

/// What bytes are used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Objects,
    /// Long strings, and the blocks behind objects that are written in C.
    Buffers,
    Tensors,
    /// Storage that is kept for a view of half of it or less.
    TensorViews,
    Arrays,
    ArrayViews,
    /// Autograd nodes and the tensors that they saved.
    Graph,
    /// Frames that have ended, and their variables.
    Traceback,
}

impl Content {
    pub const ALL: [Self; 8] = [
        Self::Objects,
        Self::Buffers,
        Self::Tensors,
        Self::TensorViews,
        Self::Arrays,
        Self::ArrayViews,
        Self::Graph,
        Self::Traceback,
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    /// By [`Content`]. Storage on a device counts as well.
    pub bytes: [u64; Content::ALL.len()],
    /// The parts of large buffers that are not resident, and so are not in `bytes`.
    pub untouched_bytes: u64,
    /// Those of a page or more.
    pub buffers: u64,
    /// Objects that are written in C, and may keep more memory than could be read.
    pub opaque_objects: u64,
}

impl Reach {
    pub fn total_bytes(&self) -> u64 {
        self.bytes
            .iter()
            .fold(0, |sum, bytes| sum.saturating_add(*bytes))
    }
}

/// An object, which can be checked for being alive, and where it keeps its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerId {
    pub address: u64,
    pub type_address: u64,
    pub length_word: LengthWord,
}

impl ContainerId {
    pub fn is_in_variable(&self) -> bool {
        matches!(self.length_word, LengthWord::InVariable { .. })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LengthWord {
    #[default]
    Unknown,
    /// The address of a word that counts the items.
    Count(u64),
    /// The address of a `std::vector`'s end pointer, which follows the pointer to its start.
    VectorEnd(u64),
    /// No one word: the size of whichever object of the same type a variable has at the time.
    InVariable { slot: u64, measure: Measure },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Measure {
    /// Of a string.
    Length,
    /// Its bytes.
    Array,
    /// The bytes of its storage plus the depth of its autograd graph, which each node has at this offset.
    Tensor {
        vtables: TorchVtables,
        depth_offset: Option<u32>,
    },
}

/// The first words of PyTorch's `TensorImpl` and `StorageImpl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TorchVtables {
    pub tensor: u64,
    pub storage: u64,
}

impl LengthWord {
    pub fn address(self) -> Option<u64> {
        match self {
            Self::Unknown | Self::InVariable { .. } => None,
            Self::Count(address) | Self::VectorEnd(address) => Some(address),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub word: u64,
    /// `None` for a variable of a running frame.
    pub owner: Option<ContainerId>,
}

/// A word that is written when a holder gains something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchTarget {
    pub key: RowKey,
    /// A multiple of 8.
    pub word: u64,
    pub kind: WordKind,
    /// While this object lives, the word is still its own.
    pub owner: Option<ContainerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WordKind {
    /// It rises when an item is stored.
    Length,
    /// Any write to it is a store.
    Pointer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TypeCount {
    pub name: String,
    pub reached: u64,
    /// Found in the allocator's pools, which hold objects of up to 512 bytes.
    pub allocated: u64,
}
