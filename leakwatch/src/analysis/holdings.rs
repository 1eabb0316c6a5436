//! Sums up one look at a job: parts that add up, the owners, and what could be given back.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::observation::{
    GARBAGE, Gap, GapCode, Inventory, Look, MIB, NO_VARIABLE, NativeUse, ProcessLook, Tally, listed,
};
use crate::report::*;
use crate::units;

const MAX_OWNERS: usize = 200;
const MAX_BLOCK_SIZES: usize = 12;
/// Of the job's memory: less is not worth advice, or a gap.
const NOTABLE_SHARE: f64 = 0.05;
const NOTABLE_BYTES: u64 = 16 * MIB;

pub fn of(look: Look) -> Holdings {
    let Look {
        unix_seconds,
        seconds,
        mut processes,
        shared_bytes,
        mut gaps,
    } = look;
    let anonymous: u64 = processes
        .iter()
        .map(|process| process.proportional_bytes)
        .sum();
    let mut parts = parts_of(&processes, anonymous, &mut gaps);
    parts.insert(Part::SharedMemory, shared_bytes);
    let memory_bytes = anonymous + shared_bytes;
    gaps.extend(gaps_of(&processes));
    let owners = owners(&mut processes);
    let inventories = || processes.iter().flat_map(|process| &process.python);
    Holdings {
        schema_version: SCHEMA_VERSION,
        pid: processes.first().map_or(0, |root| root.pid),
        name: processes
            .first()
            .map(|root| root.name.clone())
            .unwrap_or_default(),
        unix_seconds,
        memory_bytes,
        advice: advice(&parts, memory_bytes, &processes),
        parts,
        owners,
        model: model(&processes),
        gpu: gpu(&processes),
        malloc_blocks: malloc_blocks(&processes),
        python_objects: inventories().map(|python| python.objects).sum(),
        processes: processes
            .iter()
            .map(|process| ProcessHoldings {
                pid: process.pid,
                name: process.name.clone(),
                role: process.role.clone(),
                memory_bytes: process.bytes,
            })
            .collect(),
        look_seconds: (seconds * 100.0).round() / 100.0,
        gaps,
    }
}

/// They add up to `total`.
fn parts_of(processes: &[ProcessLook], total: u64, gaps: &mut Vec<Gap>) -> BTreeMap<Part, u64> {
    let (no_python, no_native) = (Inventory::default(), NativeUse::default());
    let mut parts: BTreeMap<Part, u64> = BTreeMap::new();
    for process in processes {
        let python = process.python.as_ref().unwrap_or(&no_python);
        let native = process.native.as_ref().unwrap_or(&no_native);
        let read = [
            (Part::PythonObjects, python.object_bytes),
            (Part::PythonGarbage, python.garbage_bytes),
            (Part::Tensors, python.tensor_bytes),
            (Part::Arrays, python.array_bytes),
            (
                Part::AllocatorFree,
                python.free_pool_bytes + native.free_bytes,
            ),
            (Part::Stacks, native.stack_bytes),
        ];
        // The kernel counts the rest as anonymous, so it lies in a block or in some other mapping.
        let left = read.iter().fold(process.bytes, |left, (_, bytes)| {
            left.saturating_sub(*bytes)
        });
        let rest = process
            .native
            .as_ref()
            .map_or(0, |native| left.saturating_sub(native.unread_bytes));
        for (part, bytes) in read.into_iter().chain([(Part::Native, rest)]) {
            let sum = parts.entry(part).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }
    let sum: f64 = parts.values().map(|bytes| *bytes as f64).sum();
    if sum > total as f64 {
        for bytes in parts.values_mut() {
            *bytes = (*bytes as f64 * total as f64 / sum) as u64;
        }
    }
    if sum > total as f64 * (1.0 + NOTABLE_SHARE) {
        let excess = units::bytes(sum - total as f64);
        let message = format!(
            "What was read comes to {excess} more than the job has, as when it frees memory meanwhile. The parts are scaled down, and the owners are as read."
        );
        gaps.push(Gap::new(GapCode::ChangedWhileRead, message));
    }
    parts.insert(Part::Unknown, total.saturating_sub(parts.values().sum()));
    parts
}

fn gaps_of(processes: &[ProcessLook]) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let with = |wanted: fn(&Inventory) -> bool| {
        processes
            .iter()
            .filter(move |process| process.python.as_ref().is_some_and(wanted))
    };
    if let pids = listed(with(|python| python.is_sampled).map(|process| process.pid))
        && !pids.is_empty()
    {
        let message = format!(
            "Pid {pids} has more objects than one look follows: large containers are estimated from their first items, some owners may be missing, and garbage was not looked for."
        );
        gaps.push(Gap::new(GapCode::ObjectsSampled, message));
    }
    // A tensor that is freed as it is read does not fit either.
    for process in with(|python| python.unread_tensors > python.tensors / 50) {
        let count = process
            .python
            .as_ref()
            .map_or(0, |python| python.unread_tensors);
        let message = format!(
            "{count} tensors of pid {} fit no known layout, so their memory counts as native. Dense tensors of PyTorch 2.1 to 2.16 are understood.",
            process.pid
        );
        gaps.push(Gap::new(GapCode::UnknownTensorLayout, message));
    }
    gaps
}

fn owners(processes: &mut [ProcessLook]) -> Vec<Owner> {
    let mut owners = Vec::new();
    for process in processes {
        for owner in process
            .python
            .iter_mut()
            .flat_map(|python| python.owners.drain(..))
        {
            owners.push(Owner {
                pid: process.pid,
                advice: advice_for(&owner).map(str::to_owned),
                ..owner
            });
        }
    }
    owners.sort_by_key(|owner| Reverse(owner.retained_bytes.saturating_add(owner.gpu_bytes)));
    owners.truncate(MAX_OWNERS);
    owners
}

fn advice_for(owner: &Owner) -> Option<&'static str> {
    let is_mostly = |wanted: fn(&TensorGroup) -> bool| {
        let bytes: f64 = owner
            .tensors
            .iter()
            .filter(|group| wanted(group))
            .map(|group| group.storage_bytes as f64)
            .sum();
        bytes > (owner.retained_bytes as f64 + owner.gpu_bytes as f64) / 2.0
    };
    Some(match &*owner.path {
        GARBAGE => return None,
        path if path.starts_with(NO_VARIABLE) => {
            "No variable was seen to lead to these objects: native code holds them, or they were made during the look."
        }
        _ if owner.is_in_traceback => {
            "An exception's traceback keeps its frames with their variables. Store str(error) instead; after an error in a notebook, set sys.last_traceback, sys.last_value and sys.last_exc to None."
        }
        path if path.ends_with(".Out") => {
            "The notebook keeps every value that a cell shows: run %reset -f out."
        }
        _ if is_mostly(|group| group.is_saved_for_backward) => {
            "It keeps an autograd graph with its activations. Unless a backward pass is still to come, keep .item() or .detach() of it."
        }
        _ if is_mostly(|group| group.is_view) => {
            "These are views, and each is charged the whole tensor that it keeps. Keep a .clone() instead, unless they cover that tensor between them."
        }
        _ => return None,
    })
}

fn advice(
    parts: &BTreeMap<Part, u64>,
    total: u64,
    processes: &[ProcessLook],
) -> BTreeMap<Part, String> {
    let inventories = || processes.iter().flat_map(|process| &process.python);
    let garbage = match inventories().any(|python| python.collector_enabled == Some(false)) {
        true => {
            "These objects are in reference cycles, and the collector is off. Call gc.collect() or gc.enable(), or break the cycles."
        }
        false => {
            "These objects are in reference cycles, and the collector counts objects, not bytes. Call gc.collect() after each large step, or break the cycles."
        }
    };
    let free = match inventories()
        .map(|python| python.free_pool_bytes)
        .sum::<u64>()
        > parts[&Part::AllocatorFree] / 2
    {
        true => {
            "Small Python objects were freed, but survivors among them keep their arenas. Make short-lived data in a worker process, or hold what you keep in arrays."
        }
        false => {
            "glibc holds freed blocks for reuse. Call malloc_trim(0) through ctypes, or start the job with MALLOC_MMAP_THRESHOLD_=65536 and MALLOC_ARENA_MAX=2, or with jemalloc preloaded."
        }
    };
    let is_notable = |(part, _): &(Part, &str)| {
        parts[part] >= NOTABLE_BYTES.max((total as f64 * NOTABLE_SHARE) as u64)
    };
    [(Part::PythonGarbage, garbage), (Part::AllocatorFree, free)]
        .into_iter()
        .filter(is_notable)
        .map(|(part, text)| (part, text.to_owned()))
        .collect()
}

/// A fork has its parent's.
fn model(processes: &[ProcessLook]) -> Option<Model> {
    let mut sum = Model::default();
    for python in processes
        .iter()
        .filter(|process| !process.is_fork)
        .flat_map(|process| &process.python)
    {
        for ((_, sum), (_, part)) in sum.parts().into_iter().zip({ python.model }.parts()) {
            sum.host_bytes = sum.host_bytes.saturating_add(part.host_bytes);
            sum.gpu_bytes = sum.gpu_bytes.saturating_add(part.gpu_bytes);
        }
    }
    (sum.parameters != Default::default()).then_some(sum)
}

fn gpu(processes: &[ProcessLook]) -> Option<GpuHoldings> {
    let tensor_bytes = processes
        .iter()
        .flat_map(|process| &process.python)
        .fold(0_u64, |sum, python| sum.saturating_add(python.gpu_bytes));
    let used_bytes = processes
        .iter()
        .filter_map(|process| process.gpu_bytes)
        .reduce(u64::saturating_add);
    (tensor_bytes > 0 || used_bytes.is_some()).then(|| GpuHoldings {
        tensor_bytes,
        used_bytes,
        other_bytes: used_bytes.and_then(|used| used.checked_sub(tensor_bytes)),
    })
}

fn malloc_blocks(processes: &[ProcessLook]) -> Vec<MallocBlocks> {
    let mut by_size: BTreeMap<u64, Tally> = BTreeMap::new();
    for (class, tally) in processes
        .iter()
        .flat_map(|process| &process.native)
        .flat_map(|native| &native.blocks)
    {
        let sum = by_size.entry(class.0).or_default();
        sum.chunks += tally.chunks;
        sum.resident_bytes += tally.resident_bytes;
    }
    let blocks = |(block_bytes, tally): (u64, Tally)| MallocBlocks {
        block_bytes,
        count: tally.chunks,
        resident_bytes: tally.resident_bytes,
    };
    let mut heaviest: Vec<_> = by_size
        .into_iter()
        .map(blocks)
        .filter(|blocks| blocks.count > 0)
        .collect();
    heaviest.sort_by_key(|blocks| Reverse(blocks.resident_bytes));
    heaviest.truncate(MAX_BLOCK_SIZES);
    heaviest
}
