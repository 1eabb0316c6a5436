//! Which node alone keeps which alive. This is Cooper, Harvey and Kennedy's iteration ("A Simple,
//! Fast Dominance Algorithm"), begun from the walk's own tree, which is right for most nodes already.

pub type NodeId = u32;

pub const ROOT: NodeId = 0;
/// About a second's work. A real heap needs a few steps for each edge.
const MAX_STEPS: u64 = 200_000_000;

/// The immediate dominator of each node. `parents` is a spanning tree in which a node comes after
/// its parent, and `edges` are all others, as target and source, sorted.
pub fn dominators(parents: &[NodeId], edges: &[(NodeId, NodeId)]) -> Vec<NodeId> {
    within(MAX_STEPS, parents, edges)
}

/// When the steps run out, a node with several ways to it is put down to no one.
fn within(mut steps: u64, parents: &[NodeId], edges: &[(NodeId, NodeId)]) -> Vec<NodeId> {
    let mut dominators = parents.to_vec();
    // Marks spare climbing a long chain once for each of its links that points to the same node.
    let mut marks = vec![0_u32; parents.len()];
    let mut mark = 0_u32;
    loop {
        let mut has_changed = false;
        for incoming in edges.chunk_by(|one, other| one.0 == other.0) {
            let target = incoming[0].0 as usize;
            let mut common = dominators[target];
            if common == ROOT {
                continue;
            }
            mark += 1;
            for mut source in incoming.iter().map(|edge| edge.1).chain([parents[target]]) {
                steps = steps.saturating_sub(1);
                while source != common && common != ROOT {
                    steps = steps.saturating_sub(1);
                    if steps == 0 {
                        common = ROOT;
                    } else if source < common {
                        common = dominators[common as usize];
                    } else if std::mem::replace(&mut marks[source as usize], mark) == mark {
                        break;
                    } else {
                        source = dominators[source as usize];
                    }
                }
            }
            has_changed |= common != dominators[target];
            dominators[target] = common;
        }
        if !has_changed {
            return dominators;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reachable_without(
        removed: NodeId,
        parents: &[NodeId],
        edges: &[(NodeId, NodeId)],
    ) -> Vec<bool> {
        let all: Vec<_> = (0..)
            .zip(parents.iter().copied())
            .chain(edges.iter().copied())
            .collect();
        let mut reachable = vec![false; parents.len()];
        reachable[ROOT as usize] = true;
        for _ in parents {
            for (target, source) in all.iter().filter(|(target, _)| *target != removed) {
                reachable[*target as usize] |= reachable[*source as usize];
            }
        }
        reachable
    }

    #[test]
    fn random_graphs_agree_with_the_definition() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let count = random.u32(2..14);
            let parents: Vec<_> = (0..count)
                .map(|node| random.u32(node.saturating_sub(3)..node.max(1)))
                .collect();
            let mut edges: Vec<_> = (0..random.u32(0..8))
                .map(|_| (random.u32(1..count), random.u32(..count)))
                .collect();
            edges.sort_unstable();
            let expected = |node: NodeId| {
                let cuts_off =
                    |other: &NodeId| !reachable_without(*other, &parents, &edges)[node as usize];
                (1..node).rev().find(cuts_off).unwrap_or(ROOT)
            };
            let expected: Vec<_> = (0..count).map(expected).collect();
            assert_eq!(
                dominators(&parents, &edges),
                expected,
                "{parents:?} {edges:?}"
            );
        }
    }

    #[test]
    fn a_long_chain_whose_links_share_one_node_takes_few_steps() {
        const LINKS: NodeId = 100_000;
        // Node 2 is shared, and hangs from the chain's head.
        let parents: Vec<_> = [ROOT, ROOT, 1, 1].into_iter().chain(3..LINKS).collect();
        let edges: Vec<_> = (3..LINKS).map(|link| (2, link)).collect();
        assert_eq!(within(10 * u64::from(LINKS), &parents, &edges), parents);
        assert_eq!(within(100, &parents, &edges)[2], ROOT);
    }
}
