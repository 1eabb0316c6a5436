//! Sums up a finished walk by path, and keeps the rows that could matter.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::paths::{ANY_ATTRIBUTE, INTERNAL, Path, PathId, Paths, Root, Step, TOP, Tally};
use super::source::Objects;
use super::types::Shape;
use super::walk::Walk;
use crate::observation::{
    ContainerId, Content, HeapScan, LengthWord, Measure, PathRow, Reach, Slot, TypeCount,
};

/// Of each of three kinds: the heaviest, the longest, and the containers nearest to the user's variables.
const MAX_ROWS: usize = 600;
/// What a path must lead to. `import torch` alone leaves 30,000 smaller containers.
const MIN_USERS_BYTES: u64 = 4 << 10;
const MIN_LIBRARY_BYTES: u64 = 256 << 10;
const MIN_ITEMS: u64 = 64;
/// Rarer types are left out.
const MIN_OBJECTS: u64 = 16;

pub fn finish<M: Objects>(mut walk: Walk<M>) -> HeapScan {
    let collector_enabled = walk.is_collector_enabled();
    let is_capped = walk.is_incomplete();
    std::mem::take(&mut walk.graph).retain(|path, bytes| {
        let retained = &mut walk.paths.tally(path).retained_bytes;
        *retained = retained.saturating_add(bytes);
    });
    let merged = if walk.heap.is_users_only {
        (0..walk.paths.all.len() as PathId).collect()
    } else {
        merge_alike(&mut walk.paths)
    };
    sum_up(&mut walk.paths.all);
    let is_kept = choose(&walk.paths.all);

    // For each path, its own row or else the nearest that it runs through.
    let mut nearest: Vec<Option<u32>> = vec![None; is_kept.len()];
    let mut rows = Vec::new();
    for id in 1..is_kept.len() {
        nearest[id] = nearest[walk.paths.all[id].parent as usize];
        if let Some(row) = is_kept[id].then(|| row(&mut walk, id as PathId)).flatten() {
            rows.push(PathRow {
                parent: nearest[id],
                ..row
            });
            nearest[id] = Some(rows.len() as u32 - 1);
        }
    }
    let answer = |(address, path): &(u64, PathId)| {
        Some((*address, nearest[merged[*path as usize] as usize]?))
    };
    let mut answers: Vec<_> = walk.answers.iter().filter_map(answer).collect();
    answers.sort_unstable();
    answers.dedup();

    let types = &walk.types.all;
    let objects = types
        .iter()
        .map(|counted| counted.reached.max(counted.allocated))
        .sum();
    let is_users_only = walk.heap.is_users_only;
    let common = types
        .iter()
        .filter(|counted| !is_users_only && counted.reached.max(counted.allocated) >= MIN_OBJECTS);
    let types = common.map(|counted| TypeCount {
        name: counted.kind.name.clone(),
        reached: counted.reached,
        allocated: counted.allocated,
    });
    HeapScan {
        rows,
        answers,
        types: types.collect(),
        objects,
        is_capped,
        is_users_only,
        collector_enabled,
        ..HeapScan::default()
    }
}

/// An attribute whose name no code has may be data. All such paths read alike, and become one.
/// Returns the path that each has become.
fn merge_alike(paths: &mut Paths) -> Vec<PathId> {
    let mut merged = vec![TOP; paths.all.len()];
    let mut may_be_alike = vec![false; paths.all.len()];
    let mut first = FxHashMap::default();
    for id in 1..paths.all.len() {
        let Path { parent, step, .. } = paths.all[id];
        let is_data = matches!(&paths.steps[step as usize], Step::Attribute(name) if !paths.names_in_code.contains(name));
        let place = (
            merged[parent as usize],
            if is_data { ANY_ATTRIBUTE } else { step },
        );
        may_be_alike[id] = place.1 == ANY_ATTRIBUTE || may_be_alike[parent as usize];
        merged[id] = if may_be_alike[id] {
            *first.entry(place).or_insert(id as PathId)
        } else {
            id as PathId
        };
        if merged[id] != id as PathId {
            let tally = std::mem::take(&mut paths.all[id].tally);
            absorb(paths.tally(merged[id]), tally);
        } else if let Some(binding) = paths
            .bindings
            .get(&(parent, step))
            .copied()
            .filter(|_| place != (parent, step))
        {
            paths.bindings.insert(place, binding);
        }
        paths.all[id].parent = place.0;
        paths.all[id].step = place.1;
    }
    merged
}

fn absorb(tally: &mut Tally, other: Tally) {
    tally.objects += other.objects;
    tally.containers += other.containers;
    tally.items += other.items;
    tally.items_followed += other.items_followed;
    tally.retained_bytes = tally.retained_bytes.saturating_add(other.retained_bytes);
    add(&mut tally.reached, &other.reached);
    if other.largest.map(|largest| largest.length) > tally.largest.map(|largest| largest.length) {
        tally.largest = other.largest;
        tally.grad_fn_word = other.grad_fn_word;
    }
}

fn add(sum: &mut Reach, part: &Reach) {
    for (sum, part) in sum.bytes.iter_mut().zip(part.bytes) {
        *sum = sum.saturating_add(part);
    }
    sum.untouched_bytes = sum.untouched_bytes.saturating_add(part.untouched_bytes);
    sum.buffers = sum.buffers.saturating_add(part.buffers);
    sum.opaque_objects = sum.opaque_objects.saturating_add(part.opaque_objects);
}

/// Adds to each path all that lies below it.
fn sum_up(paths: &mut [Path]) {
    for id in (1..paths.len()).rev() {
        let tally = &mut paths[id].tally;
        if tally.items_followed < tally.items {
            let factor = tally.sampling_factor();
            let Reach {
                bytes,
                untouched_bytes,
                buffers,
                opaque_objects,
            } = &mut tally.reached;
            for sum in bytes.iter_mut().chain([
                untouched_bytes,
                buffers,
                opaque_objects,
                &mut tally.retained_bytes,
            ]) {
                *sum = (*sum as f64 * factor) as u64;
            }
        }
        let total = tally.reached.total_bytes();
        if let Some(whole) = tally.content {
            tally.reached.bytes =
                Content::ALL.map(|content| if content == whole { total } else { 0 });
        }
        // The nodes of a tree share a path, and those within one another were each counted.
        tally.retained_bytes = tally.retained_bytes.min(total);
        let reached = tally.reached;
        add(
            &mut paths[paths[id].parent as usize].tally.reached,
            &reached,
        );
    }
}

/// A depth, and then a size.
type Rank = (u8, Reverse<u64>);

fn choose(paths: &[Path]) -> Vec<bool> {
    let mut is_kept = vec![false; paths.len()];
    let mut keep_first = |rank: &dyn Fn(&Path) -> Option<Rank>| {
        let named = paths
            .iter()
            .enumerate()
            .filter(|(_, path)| path.tally.largest.is_some());
        let mut ranked: Vec<_> = named
            .filter_map(|(id, path)| Some((rank(path)?, id)))
            .collect();
        ranked.sort_unstable();
        for (_, id) in ranked.into_iter().take(MAX_ROWS) {
            is_kept[id] = true;
        }
    };
    keep_first(&|path| {
        let bytes = path
            .tally
            .reached
            .total_bytes()
            .saturating_add(path.tally.reached.untouched_bytes);
        let least = if path.root == Root::Users {
            MIN_USERS_BYTES
        } else {
            MIN_LIBRARY_BYTES
        };
        (bytes >= least).then_some((0, Reverse(bytes)))
    });
    keep_first(&|path| (path.tally.items >= MIN_ITEMS).then_some((0, Reverse(path.tally.items))));
    keep_first(&|path| {
        // An empty list may gain its first item at the end of the epoch, but most stay empty.
        let depth = if path.tally.items == 0 {
            2 * path.depth
        } else {
            path.depth
        };
        let is_container = path
            .tally
            .largest
            .is_some_and(|largest| largest.length.is_some());
        (is_container && path.root != Root::Library).then_some((depth, Reverse(path.tally.items)))
    });
    is_kept
}

fn row<M: Objects>(walk: &mut Walk<M>, id: PathId) -> Option<PathRow> {
    let Path {
        parent, step, root, ..
    } = walk.paths.all[id as usize];
    let slot = walk
        .paths
        .bindings
        .get(&(parent, step))
        .copied()
        .map(|binding| {
            let owner = walk.type_of(binding.owner).map(|index| ContainerId {
                address: binding.owner,
                type_address: walk.types.all[index].kind.address,
                length_word: LengthWord::Unknown,
            });
            Slot {
                word: binding.word,
                owner,
            }
        });
    let (path, identity) = (walk.name(id), identity(&walk.paths, id));
    let tally = &walk.paths.all[id as usize].tally;
    let largest = tally.largest?;
    let measure = match walk.types.all[largest.kind].kind.shape {
        Shape::Leaf | Shape::Text => Some(Measure::Length),
        Shape::Array => Some(Measure::Array),
        Shape::Tensor => walk.heap.torch.map(|vtables| Measure::Tensor {
            vtables,
            depth_offset: walk.node_layout.depth_offset(),
        }),
        _ => None,
    };
    let mut object = largest.id;
    if let Some((slot, measure)) = slot.zip(measure).filter(|_| tally.objects == 1) {
        object.length_word = LengthWord::InVariable {
            slot: slot.word,
            measure,
        };
    }
    let type_name = |index: usize| walk.types.all[index].kind.name.clone();
    Some(PathRow {
        path,
        identity,
        parent: None,
        type_name: type_name(largest.kind),
        item_type: largest.item_kind.map(type_name),
        objects: tally.objects,
        containers: tally.containers,
        items: tally.items,
        reached: tally.reached,
        retained_bytes: tally.retained_bytes,
        is_users: root == Root::Users,
        is_temporary: root == Root::Temporary,
        is_internal: step == INTERNAL,
        largest: object,
        slot: slot.filter(|slot| slot.word.is_multiple_of(8)),
        grad_fn_word: tally.grad_fn_word.filter(|word| word.is_multiple_of(8)),
        read_at: largest.read_at,
    })
}

fn identity(paths: &Paths, id: PathId) -> u64 {
    FxBuildHasher.hash_one(Vec::from_iter(paths.steps_up_from(id)))
}
