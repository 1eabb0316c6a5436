//! The objects that no root leads to, and which of them wait for the collector.

use super::dominators::{NodeId, ROOT};
use super::graph::{Origin, Tree};
use super::paths::Root;
use super::pools::{BYTES_BEFORE, Pool};
use super::source::Objects;
use super::types::flag;
use super::walk::Walk;
use crate::observation::NO_VARIABLE;

impl<M: Objects> Walk<'_, M> {
    /// Each under the name of its type.
    pub fn visit_unreached(&mut self, pool: &Pool) {
        for block in pool.blocks() {
            let mut places = BYTES_BEFORE
                .into_iter()
                .take_while(|before| *before < pool.block_bytes);
            if !places.any(|before| self.graph.has_seen(block + before))
                && let Some((address, index)) = self.object_in(block, pool.block_bytes)
                && self.is_tracked(address, index)
            {
                let path = self.paths.root(NO_VARIABLE, Root::Library);
                let step = self.paths.text(&self.types.all[index].kind.name);
                self.add(Origin { node: ROOT, path }, step, address);
                self.follow_into_native_code();
            }
        }
    }

    /// Whether it is a link of the collector's list. Any two words can look like an object.
    fn is_tracked(&mut self, address: u64, index: usize) -> bool {
        /// The header has the next link, and the previous one with flags. Python 3.14 has flags in both.
        const FLAGS: u64 = 0b11;
        let header = address - 16;
        self.types.all[index].kind.flags & flag::COLLECTED != 0
            && self
                .memory
                .word(header, 0)
                .and_then(|next| self.memory.word(next & !FLAGS, 8))
                .is_some_and(|previous| previous & !FLAGS == header)
    }

    /// The reference count of each object that a value stack points to, from the node `first` on.
    pub fn temporaries(&mut self, first: NodeId) -> Vec<(NodeId, u32)> {
        let roots = (first..self.graph.next_node()).filter(|node| self.graph.parent(*node) == ROOT);
        roots
            .filter_map(|node| Some((node, self.memory.field(self.graph.address(node), 0)?)))
            .collect()
    }
}

/// For each node from `first` on, which no variable leads to. Without a cycle it would have been freed, so one that
/// nothing refers to is held from native code or a value stack, as is a temporary whose count shows more references
/// than were found. All that those lead to is held too, and the rest is garbage.
pub fn find(tree: &Tree, first: NodeId, temporaries: &[(NodeId, u32)]) -> Vec<bool> {
    let of_tree =
        (first..tree.parents.len() as NodeId).map(|node| (node, tree.parents[node as usize]));
    let references = of_tree
        .chain(tree.edges.iter().copied())
        .filter(|(target, source)| *target >= first && *source >= first);
    let mut by_source: Vec<_> = references
        .map(|(target, source)| (source - first, target - first))
        .collect();
    by_source.sort_unstable();
    let mut found = vec![0_u32; tree.parents.len() - first as usize];
    for (_, target) in &by_source {
        found[*target as usize] += 1;
    }
    let mut is_garbage: Vec<_> = found.iter().map(|references| *references > 0).collect();
    for (node, references) in temporaries {
        is_garbage[(node - first) as usize] &= *references <= found[(node - first) as usize];
    }
    let mut held: Vec<_> = (0..)
        .zip(&is_garbage)
        .filter(|(_, may_be)| !**may_be)
        .map(|(node, _)| node)
        .collect();
    while let Some(node) = held.pop() {
        let outgoing = by_source[by_source.partition_point(|(source, _)| *source < node)..].iter();
        for (_, target) in outgoing.take_while(|(source, _)| *source == node) {
            if std::mem::take(&mut is_garbage[*target as usize]) {
                held.push(*target);
            }
        }
    }
    is_garbage
}
