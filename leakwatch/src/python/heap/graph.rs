//! The objects and blocks that were reached, as a tree and the further references between them.

use rustc_hash::FxHashMap;

use super::dominators::{NodeId, ROOT, dominators};
use super::paths::{PathId, TOP};
use super::shape::ADDRESSES;
use crate::observation::PAGE_SIZE;

/// Of a scan that is one of many.
const MAX_OBJECTS: u64 = 8_000_000;
const RECENT_EDGES: usize = 1021;

/// What a reference comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub node: NodeId,
    pub path: PathId,
}

/// A bit for each word of a page.
#[derive(Default)]
struct PageMarks {
    seen: [u64; 8],
    /// What lies there is no node, so references to it need not be kept.
    closed: [u64; 8],
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, packed(4))]
struct Edge {
    target: u64,
    source: NodeId,
}

pub struct Graph {
    marks: FxHashMap<u64, PageMarks>,
    /// These four have an entry for each node.
    addresses: Vec<u64>,
    parents: Vec<NodeId>,
    paths: Vec<PathId>,
    bytes: Vec<u64>,
    edges: Vec<Edge>,
    /// A list of one object a million times over is one edge.
    recent: Vec<Edge>,
    pub seen: u64,
    /// Past this many objects, only a sample of each large container is followed. As many edges are kept.
    pub max_objects: u64,
    pub keeps_edges: bool,
    pub has_lost_edges: bool,
}

impl Default for Graph {
    fn default() -> Self {
        Self {
            marks: FxHashMap::default(),
            addresses: vec![0],
            parents: vec![ROOT],
            paths: vec![TOP],
            bytes: vec![0],
            edges: Vec::new(),
            recent: vec![Edge::default(); RECENT_EDGES],
            seen: 0,
            max_objects: MAX_OBJECTS,
            keeps_edges: true,
            has_lost_edges: false,
        }
    }
}

impl Graph {
    #[inline]
    fn marks(&mut self, address: u64) -> (&mut PageMarks, usize, u64) {
        let word = address % PAGE_SIZE / 8;
        (
            self.marks.entry(address / PAGE_SIZE).or_default(),
            word as usize / 64,
            1 << (word % 64),
        )
    }

    /// Notes a reference, and returns whether it is the first to that address.
    #[inline]
    pub fn link(&mut self, source: NodeId, target: u64) -> bool {
        if !target.is_multiple_of(8)
            || !ADDRESSES.contains(&target)
            || self.seen >= self.max_objects / 4 * 5
        {
            return false;
        }
        let (marks, index, bit) = self.marks(target);
        if marks.seen[index] & bit == 0 {
            marks.seen[index] |= bit;
            self.seen += 1;
            return true;
        }
        if marks.closed[index] & bit == 0 && self.keeps_edges {
            let edge = Edge { target, source };
            let is_repeated =
                std::mem::replace(&mut self.recent[target as usize % RECENT_EDGES], edge) == edge;
            if self.edges.len() as u64 == self.max_objects {
                self.has_lost_edges = true;
            } else if !is_repeated {
                self.edges.push(edge);
            }
        }
        false
    }

    #[inline]
    pub fn has_seen(&mut self, address: u64) -> bool {
        let (marks, index, bit) = self.marks(address);
        marks.seen[index] & bit != 0
    }

    /// How many more objects may be followed in full.
    pub fn room(&self) -> u64 {
        self.max_objects.saturating_sub(self.seen)
    }

    pub fn next_node(&self) -> NodeId {
        self.parents.len() as NodeId
    }

    /// For an address that was linked, and that does not become a node.
    #[inline]
    pub fn close(&mut self, address: u64) {
        let (marks, index, bit) = self.marks(address);
        marks.closed[index] |= bit;
    }

    /// For an address that was linked, but has no object. It may still prove to be a block.
    pub fn unlink(&mut self, address: u64) {
        let (marks, index, bit) = self.marks(address);
        marks.seen[index] &= !bit;
        self.seen -= 1;
    }

    pub fn add_node(&mut self, address: u64, parent: NodeId, path: PathId) -> Origin {
        self.addresses.push(address);
        self.parents.push(parent);
        self.paths.push(path);
        self.bytes.push(0);
        Origin {
            node: self.addresses.len() as NodeId - 1,
            path,
        }
    }

    #[inline]
    pub fn add_bytes(&mut self, node: NodeId, bytes: u64) {
        self.bytes[node as usize] = self.bytes[node as usize].saturating_add(bytes);
    }

    pub fn parent(&self, node: NodeId) -> NodeId {
        self.parents[node as usize]
    }

    pub fn address(&self, node: NodeId) -> u64 {
        self.addresses[node as usize]
    }

    /// Gives each path the bytes that are retained by the nodes with which it begins.
    pub fn retain(self, mut credit: impl FnMut(PathId, u64)) {
        let Tree {
            parents,
            paths,
            mut bytes,
            edges,
        } = self.into_tree();
        let dominators = dominators(&parents, &edges);
        for node in (1..parents.len()).rev() {
            let dominator = dominators[node] as usize;
            bytes[dominator] = bytes[dominator].saturating_add(bytes[node]);
            // A path comes after those that it runs through.
            if paths[node] > paths[parents[node] as usize] {
                credit(paths[node], bytes[node]);
            }
        }
    }

    pub fn into_tree(self) -> Tree {
        let Self {
            marks,
            addresses,
            parents,
            paths,
            bytes,
            edges,
            ..
        } = self;
        drop(marks);
        Tree {
            parents,
            paths,
            bytes,
            edges: resolve(addresses, edges),
        }
    }
}

/// A graph that is complete. A node comes after its parent.
pub struct Tree {
    pub parents: Vec<NodeId>,
    pub paths: Vec<PathId>,
    pub bytes: Vec<u64>,
    /// The references beside the tree's, as target and source, sorted by target.
    pub edges: Vec<(NodeId, NodeId)>,
}

/// Turns the addresses that edges lead to into nodes.
fn resolve(addresses: Vec<u64>, mut edges: Vec<Edge>) -> Vec<(NodeId, NodeId)> {
    edges.sort_unstable_by_key(|edge| edge.target);
    let mut resolved = Vec::with_capacity(edges.len());
    for (node, address) in (0..).zip(addresses) {
        let incoming = edges[edges.partition_point(|edge| edge.target < address)..].iter();
        resolved.extend(
            incoming
                .take_while(|edge| edge.target == address)
                .map(|edge| (node, edge.source)),
        );
    }
    resolved
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_two_paths_lead_to_is_retained_by_neither() {
        let mut graph = Graph::default();
        let mut add = |parent, address, path, bytes| {
            assert!(graph.link(parent, address));
            let node = graph.add_node(address, parent, path).node;
            graph.add_bytes(node, bytes);
            node
        };
        let (first, second) = (add(ROOT, 0x1_0000, 1, 1), add(ROOT, 0x2_0000, 2, 2));
        let own = add(first, 0x3_0000, 3, 40);
        add(first, 0x4_0000, 3, 500);
        assert!(!graph.link(second, 0x4_0000));
        assert!(!graph.link(own, 0x1_0000));
        let mut retained = [0; 4];
        graph.retain(|path, bytes| retained[path as usize] += bytes);
        assert_eq!(retained, [0, 41, 2, 540]);
    }
}
