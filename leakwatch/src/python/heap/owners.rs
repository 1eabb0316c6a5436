//! Divides the nodes among owners, so that each byte has one.
//!
//! A node goes to the innermost large variable on its shortest path. If the dominator tree shows another way to it,
//! letting go of that variable alone would not free it, and it goes to a second owner that names the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::dominators::{NodeId, ROOT, dominators};
use super::graph::Tree;
use super::notes::Notes;
use super::paths::{PathId, TOP};
use super::source::Objects;
use super::walk::Walk;
use crate::observation::{Content, Contents, GARBAGE, MIB, Owner, TensorGroup};

/// Of all that was reached. A smaller variable is a part of the one around it.
const MIN_SHARE: f64 = 0.002;
const MAX_OWNERS: usize = 200;
const MAX_CONTENTS: usize = 8;
const MAX_TENSOR_GROUPS: usize = 24;
const MAX_SHARERS: usize = 3;

/// On the host, and on devices.
type Bytes = [u64; 2];
type Key = (PathId, Keeping);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Keeping {
    Alone,
    Joint,
    Garbage,
}

impl Keeping {
    const ALL: [Self; 3] = [Self::Alone, Self::Joint, Self::Garbage];

    /// All garbage has one owner.
    fn key(self, owner: PathId) -> Key {
        (if self == Self::Garbage { TOP } else { owner }, self)
    }
}

fn total([host, device]: Bytes) -> u64 {
    host.saturating_add(device)
}

fn add(sum: &mut Bytes, part: Bytes) {
    *sum = [
        sum[0].saturating_add(part[0]),
        sum[1].saturating_add(part[1]),
    ];
}

pub struct Division<'a> {
    pub tree: &'a Tree,
    pub notes: &'a Notes,
    /// For each path, how many objects each of its own stands for.
    pub factors: &'a [f64],
    /// For the last nodes, which no root leads to.
    pub is_garbage: &'a [bool],
}

#[derive(Default)]
struct Share {
    bytes: Bytes,
    paths: Vec<(Bytes, PathId)>,
    /// By kind: how many, and the bytes of their storages.
    tensors: BTreeMap<u32, (f64, f64)>,
    /// How many references come from each other variable.
    sharers: BTreeMap<PathId, u64>,
}

impl Division<'_> {
    fn first_unreached(&self) -> usize {
        self.tree.parents.len() - self.is_garbage.len()
    }

    /// The bytes of each node that has any, with an estimate for those of a sampled container that were left out.
    fn weights(&self) -> impl Iterator<Item = (usize, Bytes)> {
        let on_host = self
            .tree
            .bytes
            .iter()
            .enumerate()
            .skip(1)
            .map(|(node, bytes)| (node, [*bytes, 0]));
        let on_devices = self
            .notes
            .on_devices
            .iter()
            .map(|(node, bytes)| (*node as usize, [0, *bytes]));
        on_host.chain(on_devices).map(|(node, bytes)| {
            let factor = self.factors[self.tree.paths[node] as usize];
            (node, bytes.map(|bytes| (bytes as f64 * factor) as u64))
        })
    }

    /// For each path its owner, and the least that an owner has.
    fn owners_of_paths<M: Objects>(
        &self,
        walk: &Walk<M>,
        variables: &[PathId],
    ) -> (Vec<PathId>, u64) {
        let paths = &walk.paths.all;
        let mut weights = vec![0_u64; paths.len()];
        for (node, bytes) in self.weights() {
            let weight = &mut weights[self.tree.paths[node] as usize];
            *weight = weight.saturating_add(total(bytes));
        }
        for id in (1..paths.len()).rev() {
            let parent = paths[id].parent as usize;
            weights[parent] = weights[parent].saturating_add(weights[id]);
        }
        let on_host = self
            .weights()
            .fold(0_u64, |sum, (_, bytes)| sum.saturating_add(bytes[0]));
        let least = ((on_host as f64 * MIN_SHARE) as u64).max(MIB);
        let mut owners = vec![TOP; paths.len()];
        for id in 1..paths.len() {
            let parent = paths[id].parent;
            let is_owner = parent == TOP || (variables[id] == id as PathId && weights[id] >= least);
            owners[id] = if is_owner {
                id as PathId
            } else {
                owners[parent as usize]
            };
        }
        (owners, least)
    }

    /// For each node.
    fn keepings(&self, owners: &[PathId]) -> Vec<Keeping> {
        let Tree {
            parents,
            paths,
            edges,
            ..
        } = self.tree;
        let owner = |node: NodeId| owners[paths[node as usize] as usize];
        let dominators = dominators(parents, edges);
        let mut keepings = vec![Keeping::Alone; self.first_unreached()];
        for node in 1..keepings.len() {
            let (own, parent, dominator) = (owner(node as NodeId), parents[node], dominators[node]);
            let is_within = dominator != ROOT && owner(dominator) == own;
            let is_first = parent == ROOT || owner(parent) != own;
            if !is_first {
                keepings[node] = if is_within {
                    keepings[dominator as usize]
                } else {
                    Keeping::Joint
                };
            }
        }
        keepings.extend(self.is_garbage.iter().map(|is_garbage| {
            if *is_garbage {
                Keeping::Garbage
            } else {
                Keeping::Alone
            }
        }));
        keepings
    }

    /// Largest first.
    pub fn owners<M: Objects>(&self, walk: &mut Walk<M>) -> Vec<Owner> {
        let variables = walk.variables_of_paths();
        let (owners, least) = self.owners_of_paths(walk, &variables);
        let keepings = self.keepings(&owners);
        let path = |node: usize| self.tree.paths[node] as usize;
        let key = |node: usize| keepings[node].key(owners[path(node)]);

        let mut by_path = vec![[[0; 2]; Keeping::ALL.len()]; owners.len()];
        for (node, bytes) in self.weights() {
            add(&mut by_path[path(node)][keepings[node] as usize], bytes);
        }
        let mut shares: BTreeMap<Key, Share> = BTreeMap::new();
        for (id, parts) in (0..).zip(by_path) {
            for (keeping, bytes) in Keeping::ALL
                .into_iter()
                .zip(parts)
                .filter(|(_, bytes)| total(*bytes) > 0)
            {
                let share = shares.entry(keeping.key(owners[id as usize])).or_default();
                add(&mut share.bytes, bytes);
                share.paths.push((bytes, id));
            }
        }
        shares.retain(|_, share| total(share.bytes) >= least);
        for tensor in &self.notes.tensors {
            let node = tensor.node as usize;
            if let Some(share) = shares.get_mut(&key(node)) {
                let (count, bytes) = share.tensors.entry(tensor.kind).or_default();
                *count += self.factors[path(node)];
                *bytes += self.factors[path(node)] * tensor.storage_bytes as f64;
            }
        }
        for &(target, source) in &self.tree.edges {
            let (target, sharer) = (key(target as usize), variables[path(source as usize)]);
            if target.1 == Keeping::Joint
                && source != ROOT
                && sharer != target.0
                && let Some(share) = shares.get_mut(&target)
            {
                *share.sharers.entry(sharer).or_default() += 1;
            }
        }
        let mut shares: Vec<_> = shares.into_iter().collect();
        shares.sort_by_key(|(_, share)| Reverse(total(share.bytes)));
        shares.truncate(MAX_OWNERS);
        shares
            .into_iter()
            .map(|(key, share)| self.describe(walk, key, share))
            .collect()
    }

    fn describe<M: Objects>(
        &self,
        walk: &mut Walk<M>,
        (id, keeping): Key,
        mut share: Share,
    ) -> Owner {
        let type_name = |walk: &Walk<M>, id: PathId| {
            Some(
                walk.types.all[walk.paths.all[id as usize].tally.largest?.kind]
                    .kind
                    .name
                    .clone(),
            )
        };
        share.paths.sort_by_key(|(bytes, _)| Reverse(total(*bytes)));
        let contents = |&([bytes, gpu_bytes], id): &(Bytes, PathId)| Contents {
            path: walk.name(id),
            kind: type_name(walk, id),
            objects: walk.paths.all[id as usize].tally.objects,
            bytes,
            gpu_bytes,
        };
        let contents = share
            .paths
            .iter()
            .take(MAX_CONTENTS)
            .map(contents)
            .collect();
        let mut sharers: Vec<_> = share.sharers.iter().collect();
        sharers.sort_by_key(|(_, references)| Reverse(**references));
        let shared_with = sharers
            .into_iter()
            .take(MAX_SHARERS)
            .map(|(id, _)| variable_name(walk, *id))
            .collect();
        let ancestry =
            std::iter::successors(Some(id), |id| Some(walk.paths.all[*id as usize].parent));
        let is_in_traceback = ancestry
            .take_while(|id| *id != TOP)
            .any(|id| walk.paths.all[id as usize].tally.content == Some(Content::Traceback));
        let tally = &walk.paths.all[id as usize].tally;
        Owner {
            items: tally
                .largest
                .and_then(|largest| largest.length)
                .map(|_| tally.items),
            kind: type_name(walk, id),
            path: match keeping {
                Keeping::Garbage => GARBAGE.into(),
                _ => variable_name(walk, id),
            },
            retained_bytes: share.bytes[0],
            gpu_bytes: share.bytes[1],
            shared_with,
            is_in_traceback,
            tensors: self.tensor_groups(&share),
            contents,
            ..Owner::default()
        }
    }

    fn tensor_groups(&self, share: &Share) -> Vec<TensorGroup> {
        let group = |(kind, &(count, bytes)): (&u32, &(f64, f64))| {
            let kind = &self.notes.kinds[*kind as usize];
            TensorGroup {
                shape: kind.shape.clone(),
                dtype: kind.dtype.map(str::to_owned),
                device: kind.device.clone(),
                count: count.round() as u64,
                storage_bytes: bytes as u64,
                grad_fn: kind.grad_fn.as_deref().map(str::to_owned),
                is_view: kind.is_view,
                is_saved_for_backward: kind.is_saved,
            }
        };
        let mut groups: Vec<_> = share.tensors.iter().map(group).collect();
        // A scalar that keeps a graph is the smallest of its tensors, and the one to know of.
        let keeps_graph =
            |group: &TensorGroup| group.grad_fn.is_some() && !group.is_saved_for_backward;
        groups.sort_by_key(|group| Reverse(group.storage_bytes));
        if let Some(first) = groups
            .iter()
            .position(keeps_graph)
            .filter(|first| *first >= MAX_TENSOR_GROUPS)
        {
            groups.swap(MAX_TENSOR_GROUPS - 1, first);
        }
        groups.truncate(MAX_TENSOR_GROUPS);
        groups
    }
}

/// A frame or a module stands for its variables that are too small to name.
fn variable_name<M: Objects>(walk: &mut Walk<M>, id: PathId) -> String {
    let (name, path) = (walk.name(id), &walk.paths.all[id as usize]);
    match name {
        _ if path.parent != TOP || path.tally.largest.is_some() || name.ends_with('>') => name,
        _ if name.ends_with(' ') => name + "*",
        _ => name + ".*",
    }
}
