//! One walk over all of an interpreter's objects, for what they hold now.

use super::garbage;
use super::notes::{Notes, Role};
use super::owners::Division;
use super::pools::STRETCH_BYTES;
use super::source::Objects;
use super::walk::Walk;
use crate::observation::{Content, Inventory, Model, PAGE_SIZE};

/// At most about 60 bytes of ours for each, within a worker's cap.
const MAX_OBJECTS: u64 = 16_000_000;

/// Where an inventory has the bytes of each content.
fn part(inventory: &mut Inventory, content: Content) -> &mut u64 {
    match content {
        Content::Objects | Content::Buffers | Content::Traceback => &mut inventory.object_bytes,
        Content::Tensors | Content::TensorViews | Content::Graph => &mut inventory.tensor_bytes,
        Content::Arrays | Content::ArrayViews => &mut inventory.array_bytes,
    }
}

fn add(sum: &mut u64, bytes: u64) {
    *sum = sum.saturating_add(bytes);
}

pub fn take<M: Objects>(mut walk: Walk<M>, is_users: &dyn Fn(&str) -> bool) -> Inventory {
    walk.notes = Some(Notes::default());
    walk.graph.max_objects = MAX_OBJECTS;
    let first_unreached = walk.visit_all(is_users);
    let temporaries = walk.temporaries(first_unreached);
    let mut inventory = Inventory {
        collector_enabled: walk.is_collector_enabled(),
        ..Inventory::default()
    };
    let in_pools = visit_pools(&mut walk, &mut inventory);
    inventory.is_sampled = walk.is_incomplete();
    inventory.objects = walk.types.all.iter().map(|counted| counted.reached).sum();

    let notes = walk.notes.replace(Notes::default()).unwrap_or_default();
    let mut tree = std::mem::take(&mut walk.graph).into_tree();
    let is_garbage = garbage::find(&tree, first_unreached, &temporaries);
    // Much that no root leads to is the interpreter's own, such as a class's tuple of bases, and would keep everything.
    tree.edges.retain(|(_, source)| *source < first_unreached);

    let (mut factors, mut pooled) = (vec![1.0; walk.paths.all.len()], 0);
    for (id, path) in walk.paths.all.iter().enumerate().skip(1) {
        factors[id] = factors[path.parent as usize] * path.tally.sampling_factor();
        let scaled = |bytes: u64| (bytes as f64 * factors[id]) as u64;
        add(&mut pooled, scaled(path.tally.pooled_bytes));
        for (content, bytes) in Content::ALL.into_iter().zip(path.tally.reached.bytes) {
            add(part(&mut inventory, content), scaled(bytes));
        }
    }
    // The pools also have what the walk does not follow, such as the constants of code.
    add(&mut inventory.object_bytes, in_pools.saturating_sub(pooled));
    let mut take_from = |content, bytes| {
        let part = part(&mut inventory, content);
        *part = part.saturating_sub(bytes);
    };
    for (content, bytes) in Content::ALL.into_iter().zip(notes.shared_bytes) {
        take_from(content, bytes);
    }
    let (mut garbage_bytes, mut of_payloads) = (0, 0);
    for (bytes, _) in tree.bytes[first_unreached as usize..]
        .iter()
        .zip(&is_garbage)
        .filter(|(_, is_garbage)| **is_garbage)
    {
        add(&mut garbage_bytes, *bytes);
    }
    for &(node, content, bytes) in &notes.payloads {
        if node
            .checked_sub(first_unreached)
            .is_some_and(|index| is_garbage[index as usize])
        {
            take_from(content, bytes);
            add(&mut of_payloads, bytes);
        }
    }
    take_from(Content::Objects, garbage_bytes.saturating_sub(of_payloads));
    inventory.garbage_bytes = garbage_bytes;
    for (node, bytes) in &notes.on_devices {
        add(
            &mut inventory.gpu_bytes,
            (*bytes as f64 * factors[tree.paths[*node as usize] as usize]) as u64,
        );
    }
    inventory.tensors = notes.read_tensors;
    inventory.unread_tensors = notes.unread_tensors;
    inventory.model = model(&notes);
    inventory.owners = Division {
        tree: &tree,
        notes: &notes,
        factors: &factors,
        is_garbage: &is_garbage,
    }
    .owners(&mut walk);
    inventory
}

/// Returns the bytes of their blocks that are in use.
fn visit_pools<M: Objects>(walk: &mut Walk<M>, inventory: &mut Inventory) -> u64 {
    let mut buffers = walk
        .notes
        .as_mut()
        .map(|notes| std::mem::take(&mut notes.large_buffers))
        .unwrap_or_default();
    buffers.sort_unstable_by_key(|buffer| buffer.end);
    let stretches = walk.stretches_with_pools(&buffers);
    // Most of a sampled container's items would pass for garbage.
    let (is_whole, mut in_use) = (!walk.is_incomplete(), 0);
    walk.for_each_pool(&stretches, |walk, pool| {
        let pages = pool.range.clone().step_by(PAGE_SIZE as usize);
        let counted = pages.filter(|page| walk.memory.is_counted(*page)).count() as u64 * PAGE_SIZE;
        let used = pool.bytes_in_use().min(counted);
        in_use += used;
        inventory.free_pool_bytes += counted - used;
        if is_whole {
            walk.visit_unreached(pool);
        }
    });
    inventory.pools = stretches
        .into_iter()
        .map(|start| start..start + STRETCH_BYTES)
        .collect();
    in_use
}

fn model(notes: &Notes) -> Model {
    let mut model = Model::default();
    for storage in notes.storages.values() {
        let sum = match storage.role {
            Role::Parameter => &mut model.parameters,
            Role::Gradient => &mut model.gradients,
            Role::OptimizerState => &mut model.optimizer_state,
            Role::Activation => &mut model.activations,
        };
        add(
            if storage.is_on_host {
                &mut sum.host_bytes
            } else {
                &mut sum.gpu_bytes
            },
            storage.bytes,
        );
    }
    model
}
