//! What a report could not see, and why.

use std::collections::BTreeSet;

use super::investigation::Investigation;
use super::process_set::{Instruments, ProcessSet};
use super::processes::ProcessTable;
use crate::gpu::Silence;
use crate::probes::Probes;
use crate::python::heap::{MAX_OBJECTS, MAX_SECONDS};
use crate::report::Gap;
use crate::units;

pub fn of_set(set: &ProcessSet, probes: &Probes) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (family, status) in &probes.statuses {
        if let Err(cause) = status {
            gaps.push(Gap::new("probe-failed", format!("The {} probes are not attached: {cause}", family.name())));
        }
    }
    if set.ending.is_some() {
        gaps.push(Gap::new(
            "target-exited",
            format!("Process {} ended; the report covers what was seen until then.", set.root),
        ));
    }
    if let Some((pid, _)) = set.oom_victim.filter(|(pid, _)| *pid != set.root) {
        gaps.push(Gap::new(
            "process-oom-killed",
            format!("Process {pid} of the job was killed for lack of memory (OOM)."),
        ));
    }
    if !set.meter.accounting.level_is_known {
        let message = "The forked processes are too large to read within the budget yet, so what they copied earlier is missing from the total.";
        gaps.push(Gap::new("rollups-incomplete", message));
    }
    match &set.investigation {
        Some(investigation) => gaps.extend(of_investigation(investigation, probes)),
        None => {
            gaps.push(Gap::new("not-sampled", "The job is not being sampled at present: add --for 20s to sample it."))
        }
    }
    gaps
}

/// `is_used` is whether anything of a GPU was seen in the job.
pub fn of_gpus(set: &ProcessSet, instruments: Instruments, is_used: bool) -> Vec<Gap> {
    let mut gaps = Vec::new();
    match instruments.gpus.answer() {
        Some(Ok(reading)) => {
            let failed: Vec<_> =
                reading.devices.iter().filter(|device| device.processes.is_none()).map(|device| &device.name).collect();
            gaps.extend((!failed.is_empty()).then(|| {
                Gap::new(
                    "gpu-lost",
                    format!("GPU {} does not answer, so what the job has there is unknown.", list(failed)),
                )
            }));
        }
        Some(Err(Silence::NoDriver(_))) if !is_used => {}
        Some(Err(cause)) => gaps.push(Gap::new(
            "nvml-unavailable",
            format!("NVML gives no figures ({cause}), so the GPU's total and limit are unknown."),
        )),
        None => gaps.push(Gap::new("nvml-unavailable", "NVML has not answered yet.")),
    }
    if set.gpu.as_ref().is_some_and(|usage| usage.has_unavailable_figures) {
        gaps.push(Gap::new(
            "gpu-memory-unavailable",
            "NVML lists the job on a GPU, but does not say how much it has there.",
        ));
    }
    let Some(found) = &set.investigation else { return gaps };
    let reasons: Vec<_> = found.gpu_untraceable.values().chain(&found.software.blind_to_driver).collect();
    gaps.extend(
        (!reasons.is_empty())
            .then(|| Gap::new("gpu-not-traced", format!("GPU allocations were not all traced: {}.", list(reasons)))),
    );
    let seconds = found.ledgers.pages.checks.last().map_or(0.0, |end| end - found.ledgers.started);
    let (traced, share) = (&found.ledgers.devices.users, found.ledgers.devices.coverage(seconds));
    let members = set.meter.accounting.members.keys().filter_map(|pid| instruments.processes.get(*pid));
    let untraced: Vec<_> = members
        .filter(|tracked| !tracked.gpus.is_empty())
        .map(|tracked| tracked.process.pid())
        .filter(|pid| !traced.contains(pid))
        .collect();
    if !untraced.is_empty() {
        gaps.push(Gap::new(
            "gpu-not-traced",
            format!("No GPU allocation was seen in pid {}, which NVML lists.", list(untraced)),
        ));
    }
    if share < 0.8 {
        let message = format!(
            "GPU allocations were traced {:.0}% of the time, which can miss a rare leak: raise --budget or --for.",
            share * 100.0
        );
        gaps.push(Gap::new("gpu-traced-in-part", message));
    }
    gaps
}

/// For a job that grows.
pub fn of_scans(set: &ProcessSet, processes: &ProcessTable) -> Vec<Gap> {
    let Some(ledgers) = set.investigation.as_ref().map(|found| &found.scans.ledgers) else { return Vec::new() };
    let mut gaps = Vec::new();
    if !ledgers.is_empty() && ledgers.values().all(|ledger| ledger.scans < 2) {
        gaps.push(Gap::new(
            "holders-not-compared",
            "The Python objects could not be read twice in the time, so what holds the memory is unknown: raise --for.",
        ));
    }
    if ledgers.values().any(|ledger| ledger.latest.is_capped) {
        let (objects, seconds) = (units::grouped(MAX_OBJECTS), units::duration(MAX_SECONDS));
        gaps.push(Gap::new(
            "holders-capped",
            format!(
                "A scan stops at {objects} objects or {seconds}: a holder inside a very large container may be missed."
            ),
        ));
    }
    if ledgers.keys().filter_map(|pid| processes.get(*pid)).any(|tracked| tracked.counters.swap > 0) {
        gaps.push(Gap::new("swapped-objects", "Python objects that are swapped out were not read."));
    }
    gaps
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .take(8)
        .collect::<Vec<_>>()
        .join(", ")
}

fn of_investigation(investigation: &Investigation, probes: &Probes) -> Vec<Gap> {
    let (now, before, software) = (probes.counters(), &investigation.losses_before, &investigation.software);
    let events = (now.samples_lost + now.lifecycle_lost) - (before.samples_lost + before.lifecycle_lost);
    let stacks = now.stacks_lost - before.stacks_lost + investigation.unrecorded_stacks;
    let processes = now.processes_lost - before.processes_lost + software.unsampled.len() as u64;
    let has_no_windows = investigation.ledgers.blocks.windows.is_empty()
        && investigation.untraceable.is_empty()
        && !software.has_static_allocator;
    const FIRST_TOUCH: &str = "Heap growth is blamed on the line that first touched it, which can be a temporary's.";
    let candidates = [
        (
            software.has_other_users,
            "other-users",
            "Processes of other users count towards the total, but were not sampled.".to_owned(),
        ),
        (
            events > 0,
            "events-lost",
            format!("{events} events were lost to a full buffer; the growth that they stood for is unexplained."),
        ),
        (
            stacks > 0,
            "stacks-lost",
            format!("{stacks} samples have no stack; the growth that they stand for is unexplained."),
        ),
        (
            processes > 0,
            "processes-lost",
            format!("{processes} processes were not sampled because the kernel's table was full."),
        ),
        (
            !software.unsupported_interpreters.is_empty(),
            "unknown-interpreter",
            format!(
                "The job runs {}, so its stacks are native only and its objects are not read. CPython 3.8 to 3.14 is understood.",
                list(&software.unsupported_interpreters)
            ),
        ),
        (
            !software.unread_interpreters.is_empty(),
            "unknown-interpreter",
            format!(
                "No running interpreter was found in the Python of pid {}, so its stacks are native only.",
                list(&software.unread_interpreters)
            ),
        ),
        (
            !software.allocators.is_empty(),
            "heap-not-walked",
            format!(
                "The heap of {} cannot be walked, so fragmentation is not told apart, and C++ objects are blamed by first touch.",
                list(&software.allocators)
            ),
        ),
        (
            software.has_static_allocator,
            "allocator-not-traced",
            format!("A statically linked malloc is not traced. {FIRST_TOUCH}"),
        ),
        (
            !investigation.untraceable.is_empty(),
            "malloc-not-traced",
            format!(
                "malloc was not traced in pid {}: {}. {FIRST_TOUCH}",
                list(investigation.untraceable.keys()),
                list(investigation.untraceable.values())
            ),
        ),
        (
            has_no_windows,
            "no-windows",
            format!("No malloc window fitted the time and the budget: raise --for or --budget. {FIRST_TOUCH}"),
        ),
        (
            investigation.failed_heap_walks > 0,
            "heap-not-walked",
            "The heap became too large to walk, so later fragmentation cannot be told from blocks that are kept."
                .to_owned(),
        ),
    ];
    candidates.into_iter().filter(|(applies, ..)| *applies).map(|(_, code, message)| Gap::new(code, message)).collect()
}
