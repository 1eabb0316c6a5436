//! The edges of autograd's nodes.

use super::layout::Layout;
use super::layouts::LAYOUTS;
use crate::python::heap::classes::Classes;
use crate::python::heap::source::Objects;
use crate::target::Readable;

const MAX_EDGES: u64 = 1 << 20;

pub struct Edges {
    pub start: u64,
    pub end: u64,
    pub edge_bytes: u64,
    /// The address of the node's first field after them.
    pub rest: u64,
}

/// The first node with an edge to another settles it.
#[derive(Default)]
pub struct NodeLayout(Option<&'static Layout>);

impl NodeLayout {
    /// Where a node has the depth of the graph below it.
    pub fn depth_offset(&self) -> Option<u32> {
        Some(self.0?.node_depth)
    }

    pub fn edges(
        &mut self,
        memory: &mut impl Objects,
        classes: &mut Classes,
        node: u64,
    ) -> Option<Edges> {
        if let Some(layout) = self.0 {
            return read_edges(memory, node, layout);
        }
        let fitting: Vec<_> = LAYOUTS
            .iter()
            .filter(|layout| fits(memory, classes, node, layout))
            .collect();
        let first = *fitting.first()?;
        // Three short edges are as long as two long ones.
        let place = |layout: &Layout| (layout.node_edges, layout.edge_bytes);
        self.0 = fitting
            .iter()
            .all(|other| place(other) == place(first))
            .then_some(first);
        read_edges(memory, node, first)
    }
}

fn fits(memory: &mut impl Objects, classes: &mut Classes, node: u64, layout: &Layout) -> bool {
    let Some(edges) = read_edges(memory, node, layout) else {
        return false;
    };
    let mut has_node = false;
    for edge in (edges.start..edges.end).step_by(edges.edge_bytes as usize) {
        match memory.word(edge, 0) {
            Some(0) => {}
            Some(next) if classes.node_name(memory, next).is_some() => has_node = true,
            _ => return false,
        }
    }
    has_node
}

fn read_edges(memory: &mut impl Readable, node: u64, layout: &Layout) -> Option<Edges> {
    let [start, end, limit]: [u64; 3] = memory.field(node, layout.edges_offset())?;
    let (bytes, edge_bytes) = (end.checked_sub(start)?, layout.edge_bytes);
    (end <= limit && bytes.is_multiple_of(edge_bytes) && bytes / edge_bytes <= MAX_EDGES).then(
        || Edges {
            start,
            end,
            edge_bytes,
            rest: node + u64::from(layout.edges_offset()) + 24,
        },
    )
}
