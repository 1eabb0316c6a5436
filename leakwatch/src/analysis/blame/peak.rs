//! The peak of a report: how high, how near the limit, and the lines that built it.

use super::findings;
use crate::analysis::contribution::Contribution;
use crate::analysis::evidence::gpu::DeviceLedger;
use crate::analysis::evidence::names::NameLedger;
use crate::analysis::evidence::peaks::Climb;
use crate::analysis::evidence::usage::Usage;
use crate::analysis::site::site_of;
use crate::observation::{Language, MIB, Seconds};
use crate::report::*;
use crate::units;

/// A spike has this size, and this share of the peak.
const SPIKE: (u64, f64) = (64 * MIB, 0.2);
/// A program that is level for less than this is only starting.
const LEVEL_BEFORE_SPIKE: Seconds = 3.0;
/// A spike is over within this time, or within the time for which the job was level before.
const SPIKE_SECONDS: Seconds = 60.0;
/// pymalloc's arenas: since CPython 3.10, and before.
const ARENA_BYTES: [u64; 2] = [MIB, MIB / 4];

/// Without findings.
pub fn of(usage: &Usage, unix_offset: Seconds) -> Option<Peak> {
    let (top, climb) = (usage.peaks.top()?, usage.peaks.climb());
    let last_seen = usage
        .accounting
        .series
        .points()
        .last()
        .map_or(top.time, |(time, _)| *time);
    let lasted = top.left.unwrap_or(last_seen) - climb.began;
    let is_marked = climb.bytes >= SPIKE.0.max((top.bytes as f64 * SPIKE.1) as u64);
    Some(Peak {
        bytes: top.bytes,
        unix_seconds: ((top.time + unix_offset) * 1000.0).round() / 1000.0,
        rise_bytes: climb.bytes,
        rise_seconds: ((top.time - climb.began).max(0.0) * 100.0).round() / 100.0,
        is_spike: is_marked
            && climb.level_for >= LEVEL_BEFORE_SPIKE
            && lasted <= climb.level_for.max(SPIKE_SECONDS),
        limit: limit_at(usage, top.bytes),
        findings: Vec::new(),
    })
}

pub fn limit_at(usage: &Usage, bytes: u64) -> Option<PeakLimit> {
    let ceiling = usage.ceiling_at(bytes)?;
    Some(PeakLimit {
        kind: ceiling.kind,
        bytes: ceiling.bytes,
        ratio: bytes as f64 / ceiling.bytes.max(1) as f64,
        headroom_bytes: ceiling.headroom,
    })
}

pub fn named(usage: &Usage, names: &NameLedger, unix_offset: Seconds) -> Recorded {
    let with_findings = |peak: Peak| {
        let contributions = contributions(&usage.peaks.climb(), names);
        Peak {
            findings: gather(contributions, peak.rise_bytes, peak.rise_seconds, names),
            ..peak
        }
    };
    let with_line = |error: OutOfMemory| {
        let site = usage
            .gpu_full
            .and_then(|(_, full, _)| site_of(&names.stacks, full.stack));
        OutOfMemory {
            requested_at: site.map(|site| names.line(site)),
            ..error
        }
    };
    Recorded {
        peak: of(usage, unix_offset).map(with_findings),
        out_of_memory: out_of_memory(usage, unix_offset).map(with_line),
    }
}

fn contributions(climb: &Climb, names: &NameLedger) -> Vec<Contribution> {
    let contributions = climb.shares.iter().map(|share| {
        let is_python = names.stacks.get(&share.stack).is_some_and(|stack| {
            stack
                .frames
                .iter()
                .any(|frame| frame.language == Language::Python)
        });
        // The pages of a heap or an arena may since have passed to another line's blocks. A mapping's cannot.
        let (kind, evidence) = match share.mapping_bytes {
            _ if share.is_shared => (Kind::SharedMemory, Evidence::FirstTouch),
            Some(bytes) if is_python && ARENA_BYTES.contains(&bytes) => {
                (Kind::PythonObjects, Evidence::FirstTouch)
            }
            Some(_) => (Kind::Heap, Evidence::Mapping),
            None => (Kind::Heap, Evidence::FirstTouch),
        };
        Contribution::new(
            kind,
            evidence,
            share.pid,
            Some(share.stack),
            share.bytes as f64,
        )
    });
    contributions.collect()
}

/// One finding for each line, of the kind that most of its bytes have. The contributions' rates are bytes.
fn gather(
    mut contributions: Vec<Contribution>,
    bytes: u64,
    seconds: Seconds,
    names: &NameLedger,
) -> Vec<Finding> {
    let by_kind = findings::gather(contributions.clone(), &[], &names.stacks, bytes as f64, 1.0);
    for contribution in &mut contributions {
        let largest = by_kind
            .iter()
            .find(|finding| finding.site.as_ref() == site_of(&names.stacks, contribution.stack));
        contribution.kind = largest.map_or(contribution.kind, |finding| finding.kind);
    }
    let mut found = findings::gather(contributions, &[], &names.stacks, bytes as f64, 1.0);
    for finding in &mut found {
        finding.bytes_per_second = (finding.bytes as f64 / seconds.max(0.01)) as u64;
        finding.blocks_per_second = None;
        let (title, advice) = describe(finding);
        (finding.title, finding.advice) = (title.into(), advice.into());
        names.add_source_to(finding);
    }
    found
}

fn describe(finding: &Finding) -> (&'static str, &'static str) {
    const IN_PIECES: &str = "Work in pieces: reduce or write out each before the next is made, and drop the input once the result is there.";
    match (finding.kind, finding.origin) {
        (Kind::Tensors, _) => (
            "GPU tensors",
            "Use smaller batches, activation checkpointing or lower precision; evaluate under torch.no_grad(), and move results off the GPU.",
        ),
        (Kind::SharedMemory, _) => (
            "shared memory",
            "Use fewer workers, a lower prefetch_factor or smaller batches, or give /dev/shm more room (docker run --shm-size).",
        ),
        (Kind::PythonObjects, _) => (
            "small Python objects",
            "Read and handle the records one at a time, or hold them in arrays: each Python object takes several times its data.",
        ),
        (_, Some(Origin::TensorStorage | Origin::TensorObjects | Origin::AutogradGraph)) => {
            ("tensors", IN_PIECES)
        }
        (_, Some(Origin::Numpy)) => ("numpy arrays", IN_PIECES),
        (_, Some(Origin::Interpreter)) => ("large Python objects", IN_PIECES),
        _ => ("native memory", IN_PIECES),
    }
}

pub fn on_gpu(devices: &DeviceLedger, names: &NameLedger, unix_offset: Seconds) -> Option<GpuPeak> {
    let (pid, time, bytes) = devices.highest?;
    Some(GpuPeak {
        bytes,
        pid: Some(pid),
        unix_seconds: time + unix_offset,
        findings: gather(devices.live_at_highest(), bytes, Seconds::INFINITY, names),
    })
}

/// Without its line.
pub fn out_of_memory(usage: &Usage, unix_offset: Seconds) -> Option<OutOfMemory> {
    let (time, full, count) = usage.gpu_full?;
    let free = full.reserved.saturating_sub(full.allocated);
    let [asked, allocated, reserved, cached] =
        [full.asked, full.allocated, full.reserved, free].map(|bytes| units::bytes(bytes as f64));
    let (cause, blame) = match free >= full.asked {
        true => (
            Shortage::Fragmentation,
            format!(
                "Fragmentation is to blame: {cached} was free, but in pieces. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            ),
        ),
        false => (
            Shortage::LiveTensors,
            format!("Live tensors are to blame, not fragmentation: only {cached} of that was free"),
        ),
    };
    Some(OutOfMemory {
        pid: full.pid,
        device: full.device,
        unix_seconds: time + unix_offset,
        count,
        requested_bytes: full.asked,
        allocated_bytes: full.allocated,
        reserved_bytes: full.reserved,
        cause,
        requested_at: None,
        explanation: format!(
            "PyTorch found no room for {asked} on cuda:{}, with {allocated} in tensors and {reserved} reserved. {blame}.",
            full.device
        ),
    })
}

/// Gives a report the names of whoever saw the same climb, or most of it. Those of another would be wrong lines.
pub fn adopt(report: &mut Report, recorded: &Recorded) {
    if let Some((ours, theirs)) = report.peak.as_mut().zip(recorded.peak.as_ref())
        && ours.findings.is_empty()
        && ours.bytes.abs_diff(theirs.bytes) <= ours.rise_bytes / 4
        && (ours.unix_seconds - theirs.unix_seconds).abs() <= ours.rise_seconds + 1.0
    {
        ours.findings.clone_from(&theirs.findings);
    }
    if let Some((ours, theirs)) = report
        .gpu
        .as_mut()
        .and_then(|gpu| gpu.out_of_memory.as_mut())
        .zip(recorded.out_of_memory.as_ref())
        && (ours.pid, ours.requested_bytes) == (theirs.pid, theirs.requested_bytes)
    {
        ours.requested_at.clone_from(&theirs.requested_at);
    }
}

/// Puts a peak that fell between two readings on the timeline, and says what is missing of a spike.
pub fn mark(report: &mut Report, usage: &Usage) {
    report
        .gaps
        .retain(|gap| gap.code != GapCode::PeakNotExplained);
    let Some((peak, top)) = report.peak.as_ref().zip(usage.peaks.top()) else {
        return;
    };
    let place = report
        .timeline
        .partition_point(|point| point.unix_seconds <= peak.unix_seconds);
    if let Some(before) = place
        .checked_sub(1)
        .map(|index| report.timeline[index].bytes)
        && report
            .timeline
            .iter()
            .all(|point| point.bytes.held() + MIB < peak.bytes)
    {
        let anonymous = peak.bytes.saturating_sub(top.shared_bytes + before.swap);
        let bytes = MemoryByType {
            anonymous,
            shared: top.shared_bytes,
            ..before
        };
        report.timeline.insert(
            place,
            TimelinePoint {
                unix_seconds: peak.unix_seconds,
                bytes,
            },
        );
    }
    let unexplained = peak
        .rise_bytes
        .saturating_sub(peak.findings.iter().map(|finding| finding.bytes).sum());
    if (peak.is_spike || report.death.is_some())
        && unexplained > peak.rise_bytes / 3
        && unexplained >= SPIKE.0
    {
        let message = format!(
            "No stack was taken for {} of the way up to the peak: the flight recorder was off or had no room for the job, or no page faults made it.",
            units::bytes(unexplained as f64)
        );
        report
            .gaps
            .push(Gap::new(GapCode::PeakNotExplained, message));
    }
}
