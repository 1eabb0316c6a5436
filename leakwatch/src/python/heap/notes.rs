//! What an inventory notes beside the graph: each tensor, and what its storage is for.

use std::ops::Range;
use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::dominators::NodeId;
use crate::observation::{Content, MIB};

/// Inputs of ever new lengths could make any number.
const MAX_KINDS: usize = 200_000;

/// A storage that has several counts as the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Parameter,
    Gradient,
    OptimizerState,
    Activation,
}

#[derive(PartialEq, Eq, Hash)]
pub struct TensorKind {
    pub shape: Vec<u64>,
    pub dtype: Option<&'static str>,
    pub device: String,
    pub grad_fn: Option<Rc<str>>,
    pub is_view: bool,
    pub is_saved: bool,
}

pub struct NotedTensor {
    /// Its storage's if it was the first to lead there, and else its own.
    pub node: NodeId,
    pub kind: u32,
    /// 0 unless it was the first.
    pub storage_bytes: u64,
}

pub struct NotedStorage {
    pub role: Role,
    pub bytes: u64,
    pub is_on_host: bool,
}

#[derive(Default)]
pub struct Notes {
    pub kinds: IndexSet<TensorKind, FxBuildHasher>,
    pub tensors: Vec<NotedTensor>,
    pub storages: FxHashMap<u64, NotedStorage>,
    pub on_devices: Vec<(NodeId, u64)>,
    /// The bytes of tensors and arrays on the host.
    pub payloads: Vec<(NodeId, Content, u64)>,
    /// By [`Content`], what lies in shared memory.
    pub shared_bytes: [u64; Content::ALL.len()],
    pub large_buffers: Vec<Range<u64>>,
    pub read_tensors: u64,
    pub unread_tensors: u64,
}

impl Notes {
    pub fn count_tensor(&mut self, was_read: bool) {
        *if was_read {
            &mut self.read_tensors
        } else {
            &mut self.unread_tensors
        } += 1;
    }

    pub fn note_buffer(
        &mut self,
        content: Content,
        range: Range<u64>,
        resident: u64,
        is_shared: bool,
    ) {
        if is_shared {
            self.shared_bytes[content as usize] =
                self.shared_bytes[content as usize].saturating_add(resident);
        } else if range.end - range.start >= MIB {
            self.large_buffers.push(range);
        }
    }

    pub fn kind(&mut self, kind: TensorKind) -> Option<u32> {
        let index = if self.kinds.len() < MAX_KINDS {
            self.kinds.insert_full(kind).0
        } else {
            self.kinds.get_index_of(&kind)?
        };
        Some(index as u32)
    }
}
