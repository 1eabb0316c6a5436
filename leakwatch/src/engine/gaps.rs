//! What the engine itself could not see of a set of processes.

use super::process_set::ProcessSet;
use super::processes::ProcessTable;
use crate::clock;
use crate::gpu::{GpuMonitor, Silence};
use crate::observation::{Gap, GapCode, Measurement, listed};
use crate::probes::Probes;
use crate::target::limits;

pub fn refresh(set: &mut ProcessSet, processes: &ProcessTable, probes: &Probes, gpus: &GpuMonitor) {
    let mut gaps = Vec::from_iter(set.failure.clone());
    if let Probes::Polled(_, cause) = probes {
        let message = format!(
            "Without BPF, blocks of malloc and of the GPU are not followed, files that the job leaves in /dev/shm can be missed, \
the overhead leaves out copying that a watchpoint slows, pages copied on write look like new ones, \
and an OOM kill like any SIGKILL: {cause}."
        );
        gaps.push(Gap::new(GapCode::NoBpf, message));
    }
    for (family, status) in probes.statuses() {
        if let Err(cause) = status {
            gaps.push(Gap::new(
                GapCode::ProbeFailed,
                format!("The {} probes are not attached: {cause}", family.name()),
            ));
        }
    }
    if set.meter.hangs(clock::now()) {
        let message = "A read of the job's /proc files hangs, so its shared and copied memory may be out of date.";
        gaps.push(Gap::new(GapCode::ReadHangs, message));
    }
    if processes
        .largest(set.usage.pids())
        .is_some_and(|tracked| limits::unreadable_cgroup(&tracked.process))
    {
        let message = "The job's cgroup is out of sight, so its limit is unknown: in a container, pass --cgroupns=host.";
        gaps.push(Gap::new(GapCode::LimitUnreadable, message));
    }
    gaps.extend(of_sampling(set, processes, probes));
    gaps.extend(of_nvml(gpus, set.uses_gpu || set.usage.gpu.is_some()));
    set.note(clock::now(), Measurement::Gaps(gaps));
}

fn of_sampling(set: &ProcessSet, processes: &ProcessTable, probes: &Probes) -> Vec<Gap> {
    let Some(investigation) = &set.investigation else {
        let message = match set.usage.ending {
            Some(_) => "The job's growth was not being sampled when it ended.",
            None => "The job is not being sampled at present: add --for 20s to sample it.",
        };
        return vec![Gap::new(GapCode::NotSampled, message)];
    };
    let (now, before, dropped) = (
        probes.counters(),
        &investigation.losses_before,
        investigation.dropped,
    );
    let events = (now.samples_lost + now.lifecycle_lost)
        - (before.samples_lost + before.lifecycle_lost)
        + dropped.events;
    let stacks = now.stacks_lost - before.stacks_lost + dropped.stacks;
    let unsampled = set.usage.pids().filter(|pid| {
        processes
            .get(*pid)
            .is_some_and(|tracked| tracked.is_unsampled)
    });
    let unsampled = now.processes_lost - before.processes_lost + unsampled.count() as u64;
    let losses = [
        (
            events,
            GapCode::EventsLost,
            "events were lost to a full buffer; the growth that they stood for is unexplained",
        ),
        (
            stacks,
            GapCode::StacksLost,
            "samples have no stack; the growth that they stand for is unexplained",
        ),
        (
            unsampled,
            GapCode::ProcessesLost,
            "processes were not sampled because the kernel's table was full",
        ),
    ];
    let gap = |(count, code, what)| (count > 0).then(|| Gap::new(code, format!("{count} {what}.")));
    losses.into_iter().filter_map(gap).collect()
}

fn of_nvml(gpus: &GpuMonitor, is_used: bool) -> Option<Gap> {
    match gpus.answer() {
        Some(Ok(reading)) => {
            let lost: Vec<_> = reading
                .devices
                .iter()
                .filter(|gpu| gpu.processes.is_none())
                .map(|gpu| &gpu.name)
                .collect();
            let message = format!(
                "GPU {} does not answer, so what the job has there is unknown.",
                listed(&lost)
            );
            (!lost.is_empty()).then(|| Gap::new(GapCode::GpuLost, message))
        }
        Some(Err(Silence::NoDriver(_))) if !is_used => None,
        Some(Err(cause)) => {
            let message = format!(
                "NVML gives no figures ({cause}), so the GPU's total and limit are unknown."
            );
            Some(Gap::new(GapCode::NvmlUnavailable, message))
        }
        None => Some(Gap::new(
            GapCode::NvmlUnavailable,
            "NVML has not answered yet.",
        )),
    }
}
