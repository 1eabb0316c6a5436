//! What a finding's memory is, and what to do about it.

use std::collections::{HashMap, HashSet};

use crate::analysis::evidence::blocks::Survivor;
use crate::analysis::site::{NamedStack, Names, is_interpreter, is_plumbing};
use crate::report::{Evidence, Finding, Frame, Kind, Language, Origin, SharedUse, Site};
use crate::units;

/// Functions that allocate only when autograd records an operation.
const GRAPH_BUILDERS: [&str; 7] = [
    "autograd::VariableType::",
    "Backward",
    "autograd::Node",
    "SavedVariable",
    "collect_next_edges",
    "InputMetadata",
    "autograd::set_history",
];

fn names_any(frame: &Frame, parts: &[&str]) -> bool {
    frame
        .function
        .as_ref()
        .is_some_and(|name| parts.iter().any(|part| name.contains(part)))
}

fn module_has(frame: &Frame, parts: &[&str]) -> bool {
    frame
        .module
        .as_ref()
        .is_some_and(|name| parts.iter().any(|part| name.contains(part)))
}

/// Judged by the native frames below the innermost Python one.
pub fn origin(stack: &NamedStack) -> Origin {
    let native = || {
        stack
            .frames
            .iter()
            .map(|frame| &**frame)
            .take_while(|frame| frame.language == Language::Native)
    };
    let caller = native().find(|frame| {
        !is_plumbing(frame)
            && !frame
                .function
                .as_ref()
                .is_some_and(|name| name.starts_with("std::"))
    });
    if native().any(|frame| names_any(frame, &["dnnl", "mkldnn", "ideep::"]))
        && !native().any(|f| names_any(f, &["at::detail::empty"]))
    {
        Origin::Onednn
    } else if native().any(|frame| names_any(frame, &["c10::alloc_cpu"])) {
        Origin::TensorStorage
    } else if caller.is_some_and(|frame| names_any(frame, &GRAPH_BUILDERS)) {
        Origin::AutogradGraph
    } else if native().any(|frame| module_has(frame, &["libtorch", "libc10"])) {
        // A page that was first touched outside malloc was touched by a kernel writing its result.
        if stack.passes_through_allocator() {
            Origin::TensorObjects
        } else {
            Origin::TensorStorage
        }
    } else if native().any(|frame| {
        module_has(
            frame,
            &["_multiarray_umath", "_generator.cpython", "mtrand.cpython"],
        )
    }) {
        Origin::Numpy
    } else if native().count() == stack.frames.len() {
        Origin::Native
    } else if native()
        .find(|frame| !module_has(frame, &["libc.so", "libc-2", "malloc", "libstdc++"]))
        .is_none_or(is_interpreter)
    {
        Origin::Interpreter
    } else {
        Origin::CExtension
    }
}

/// The nodes are tiny beside the activations that they hold, but they show why those stay.
pub fn sites_that_keep_graph_nodes<'a>(
    survivors: &[Survivor],
    names: &'a Names,
) -> HashSet<&'a Site> {
    let mut nodes: HashMap<&Site, u32> = HashMap::new();
    for stack in survivors
        .iter()
        .filter_map(|survivor| names.get(&survivor.stack))
    {
        if let (Some(site), Origin::AutogradGraph) = (&stack.site, origin(stack)) {
            *nodes.entry(site).or_default() += 1;
        }
    }
    nodes
        .into_iter()
        .filter(|(_, count)| *count >= 3)
        .map(|(site, _)| site)
        .collect()
}

/// A title and advice.
pub fn describe(finding: &Finding) -> (String, String) {
    let holds_tensors =
        finding.kind == Kind::Tensors || finding.origin == Some(Origin::TensorStorage);
    let (title, advice) = match finding.kind {
        Kind::Heap | Kind::Tensors if holds_tensors && finding.backward_node.is_some() => (
            "tensors of the backward pass kept alive",
            "Gradients made while this line runs stay referenced. Look for a hook or a list that stores .grad or the result of \
             torch.autograd.grad, and for create_graph=True, which keeps each gradient's own graph. Store .norm().item() instead."
                .into(),
        ),
        Kind::Heap => describe_heap(finding),
        Kind::Fragmentation if finding.evidence == Evidence::Counters => {
            ("free gaps between the kept blocks", "This is malloc's ordinary slack, and goes when the blocks around it do.".into())
        }
        Kind::Fragmentation => ("heap fragmentation", fragmentation_advice(finding)),
        Kind::SharedMemory => describe_shared(finding.shared.as_ref()),
        Kind::PythonObjects => (
            "small Python objects kept alive",
            "Objects made here stay reachable. Look for a list, dict or cache that is added to and never trimmed, and bound it.".into(),
        ),
        Kind::Mmap if finding.evidence == Evidence::FirstTouch => (
            "a private pool that keeps filling",
            "This line fills memory that was mapped earlier, as libraries with an allocator of their own do (Arrow, Go, a JVM). Look \
             for what keeps its results, or a slice of them: a view keeps its whole buffer."
                .into(),
        ),
        Kind::Mmap => (
            "anonymous mappings never released",
            "Memory mapped directly, not through malloc, stays resident. Release it with munmap or madvise(MADV_DONTNEED) when done.".into(),
        ),
        Kind::CopyOnWrite => (
            "inherited pages copied on write",
            "Forked processes write to pages that they shared, so each gets its own copy. In Python even reading an object writes its \
             reference count: hold the data in one numpy array, tensor or Arrow table instead of a list or dict of objects."
                .into(),
        ),
        Kind::Threads => (
            "threads that never end",
            "Threads started here keep running, each with its stack and whatever it allocated. Tell each to stop and join it, or reuse a pool.".into(),
        ),
        Kind::Processes => (
            "processes that never end",
            "Processes started here keep running. Close and join each one (or its Pool or DataLoader), or start them once and reuse them.".into(),
        ),
        Kind::Pinned => (
            "pinned host memory never released",
            "Page-locked memory made here stays, and cannot be swapped. Drop or reuse the pinned buffers that you keep. PyTorch caches \
             freed ones by size, so with pin_memory=True pad batches to a few sizes."
                .into(),
        ),
        Kind::Tensors => (
            "GPU tensors kept alive",
            "Tensors made here stay referenced, directly or through an autograd graph. Where you store or sum results, use .item() or \
             .detach().cpu(); run evaluation under torch.no_grad(). `leakwatch explain` shows their shapes."
                .into(),
        ),
        Kind::Cache => (
            "GPU cache that fragments",
            "PyTorch reserves more while its live tensors do not grow as much: requests made here fit none of its free blocks. Pad \
             inputs to a few shapes, or start the job with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
                .into(),
        ),
        Kind::Driver => (
            "GPU driver allocations never freed",
            "Device memory taken from the CUDA driver here is not given back. Free it when done; if this is a framework's own pool, look \
             for what keeps the arrays that made it grow."
                .into(),
        ),
        Kind::Unknown => (
            "memory of no known allocator",
            "These pages were first written here and stayed resident. They are stack or static data: look for deepening recursion or a filling table.".into(),
        ),
    };
    (title.to_owned(), advice)
}

fn describe_heap(finding: &Finding) -> (&'static str, String) {
    let added_bytes = finding
        .blocks_per_second
        .zip(finding.block_bytes)
        .map(|(blocks, bytes)| blocks * bytes as f64);
    if finding.block_bytes > Some(finding.bytes / 2)
        && added_bytes.is_some_and(|added| added < finding.bytes_per_second as f64 / 3.0)
    {
        let advice = "The number of blocks stays the same while their size rises, as when a result is concatenated or appended to at \
                      each step. Keep only a bounded tail, or write it out.";
        return ("one buffer that keeps getting larger", advice.into());
    }
    let (title, advice) = match finding.origin.unwrap_or(Origin::Native) {
        Origin::AutogradGraph => (
            "autograd graph kept alive",
            "A tensor computed from this line is kept with its history, and that holds the whole graph. Where you store or sum it \
             (a list of losses, total += loss, a hidden state), use .item() or .detach(); run evaluation under torch.no_grad().",
        ),
        Origin::TensorStorage => (
            "tensor storage kept alive",
            "Tensors made here stay referenced. Look for a list, dict or attribute that collects them or a slice of them: a view \
             keeps its whole tensor. Drop old ones, or overwrite one copy in place.",
        ),
        Origin::TensorObjects => (
            "tensor objects kept alive",
            "Many small tensors made here stay referenced. Store Python numbers (.item(), .tolist()) or one preallocated tensor instead.",
        ),
        Origin::Numpy => (
            "numpy arrays kept alive",
            "Arrays made here stay referenced. Look for a container that collects them or a slice of them: a view keeps its whole \
             array, so .copy() the part that you need.",
        ),
        Origin::Onednn => (
            "oneDNN primitives cached",
            "oneDNN caches a primitive for each new input shape. Pad or bucket inputs to a few shapes, or lower \
             ONEDNN_PRIMITIVE_CACHE_CAPACITY and LRU_CACHE_CAPACITY.",
        ),
        Origin::Interpreter => (
            "large Python objects kept alive",
            "Bytes, strings or container tables made here stay reachable. Look for a list, dict or cache that is never trimmed.",
        ),
        Origin::CExtension => (
            "native library's blocks never freed",
            "Native code called here allocates and does not free. Close or drop the objects that it returns; if nothing in Python \
             holds them, the library lacks a free(), and the native stack shows where.",
        ),
        Origin::Native => (
            "malloc blocks never freed",
            "Blocks allocated here are not freed. Free them when done, or bound what collects them.",
        ),
    };
    (title, advice.into())
}

fn fragmentation_advice(finding: &Finding) -> String {
    let pins = finding
        .pinned_by
        .as_ref()
        .map_or("small blocks that are kept".into(), |site| {
            format!("small blocks kept from {site}")
        });
    // Below this, a mapping for each block costs more than it saves.
    const SMALLEST_THRESHOLD: u64 = 16 << 10;
    let setting = match finding
        .block_bytes
        .map(|bytes| (bytes / 2).next_power_of_two().min(64 << 10))
    {
        Some(..SMALLEST_THRESHOLD) => {
            "preload another allocator (LD_PRELOAD=libjemalloc.so.2)".into()
        }
        threshold => format!(
            "start the job with MALLOC_MMAP_THRESHOLD_={} or with jemalloc preloaded",
            threshold.unwrap_or(64 << 10)
        ),
    };
    let temporaries = finding
        .block_bytes
        .map_or("The temporaries".into(), |bytes| {
            format!("The {} temporaries", units::bytes(bytes as f64))
        });
    format!(
        "{temporaries} made here are freed, but {pins} land in their holes, so glibc can neither reuse nor return them. \
         Keep those as Python numbers or in one preallocated buffer, or {setting}."
    )
}

fn describe_shared(shared: Option<&SharedUse>) -> (&'static str, String) {
    if shared.is_some_and(|shared| shared.orphaned * 2 > shared.segments) {
        let advice = "These files stay in memory although no process has them open, also after the job ends. Unlink each when done.";
        return ("shared memory never unlinked", advice.into());
    }
    let advice = "Segments filled here stay mapped or open. A batch from a DataLoader worker lives in one, and any slice of it keeps \
                  the whole: .clone() or .tolist() what you keep. Otherwise close each segment when done.";
    ("shared-memory segments kept open", advice.into())
}
