//! Takes one look at all that a job holds. The job runs on meanwhile.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::naming::Naming;
use super::own_code::OwnCode;
use super::protocol::LookRequest;
use super::sampled::{Sampled, SampledSet};
use crate::clock;
use crate::observation::{
    FileId, Gap, GapCode, Joiner, Look, Malloc, ProcessLook, Seconds, listed,
};
use crate::target::native::NativeReader;
use crate::target::places::Surveyor;
use crate::target::shared::SharedMemory;
use crate::target::{CachedMemory, CountedPages, Process};
use crate::units;

/// No further process is begun after the first, and all reading stops at the second.
const DEADLINES: (Seconds, Seconds) = (20.0, 40.0);
/// Of the largest process. A smaller one's Python is not read: its imports would take most of the time.
const MIN_SHARE: f64 = 0.01;

pub fn take(request: &LookRequest) -> Result<Look> {
    let started = clock::now();
    let mut look = Look {
        unix_seconds: clock::unix_now(),
        ..Look::default()
    };
    let mut sampled = SampledSet::default();
    for member in &request.members {
        if !sampled.join(member, request.viewer) {
            let message = "Processes of other users count towards the total, but were not read.";
            look.gaps.push(Gap::new(GapCode::OtherUsers, message));
        }
    }
    let is_fork = |member: &Joiner| {
        member.is_fork
            && request
                .members
                .iter()
                .any(|other| other.pid == member.parent)
    };
    let has_forks = |member: &Joiner| {
        request
            .members
            .iter()
            .any(|other| other.is_fork && other.parent == member.pid)
    };
    let mut members = Vec::new();
    for member in &request.members {
        let measured = measure(member, is_fork(member), has_forks(member));
        if members.is_empty() {
            members.push(measured.context("the process has ended")?);
        } else {
            members.extend(measured);
        }
    }
    let mut naming = Naming::new(OwnCode::declaring(request.own_code.clone()));
    naming.follow(
        &sampled,
        members.iter().map(|(_, _, found)| (found.pid, found.bytes)),
    );
    // All that it holds counts, however old.
    let processes = || members.iter().map(|(_, process, _)| process);
    let segments = SharedMemory::new(0.0).segments(processes(), processes());
    look.shared_bytes = segments.iter().map(|segment| segment.bytes).sum();

    let mut order: Vec<_> = members.iter_mut().collect();
    order.sort_by_key(|(_, _, found)| (found.is_fork, std::cmp::Reverse(found.bytes)));
    let largest = order
        .iter()
        .map(|(_, _, found)| found.bytes)
        .max()
        .unwrap_or(0);
    let (mut counted_segments, mut unread) = (BTreeSet::new(), Vec::new());
    for (member, _, found) in order {
        found.gpu_bytes = request.gpu_bytes.get(&found.pid).copied();
        let Some(own) = sampled.by_pid.get(&found.pid) else {
            continue;
        };
        let reader = Reader {
            own,
            own_code: &naming.own_code,
            // A fork that is looked at without its parent has all that it maps.
            counted: CountedPages::new(
                !found.is_fork && (member.is_fork || has_forks(member)),
                counted_segments.clone(),
            ),
            deadline: started + DEADLINES.1,
        };
        let is_small =
            (found.bytes as f64) < largest as f64 * MIN_SHARE && found.gpu_bytes.is_none();
        if !is_small
            && clock::now() < started + DEADLINES.0
            && let Some(segments) = reader.read(found)
        {
            counted_segments.extend(segments);
            look.gaps.extend(gaps_of(own));
        } else {
            unread.push((found.pid, found.bytes));
        }
    }
    let unread_bytes: u64 = unread.iter().map(|(_, bytes)| bytes).sum();
    if unread_bytes as f64 > largest as f64 * MIN_SHARE {
        let (bytes, pids) = (
            units::bytes(unread_bytes as f64),
            listed(unread.iter().map(|(pid, _)| pid)),
        );
        let message = format!(
            "{bytes} in {} processes that are small, came too late or may not be read counts as unknown: explain one by its pid ({pids}).",
            unread.len()
        );
        look.gaps.push(Gap::new(GapCode::ProcessesNotRead, message));
    }
    look.gaps.sort();
    look.gaps.dedup();
    look.processes = members.into_iter().map(|(_, _, found)| found).collect();
    look.seconds = clock::now() - started;
    Ok(look)
}

/// Page tables are walked only where processes share pages.
fn measure(
    member: &Joiner,
    is_fork: bool,
    has_forks: bool,
) -> Option<(&Joiner, Process, ProcessLook)> {
    let (process, _) = Process::open(member.pid)
        .ok()
        .filter(|(_, stat)| stat.start_ticks == member.start_ticks)?;
    let counters = process.counters().ok()?;
    let mapped = counters.anonymous + counters.swap;
    let rollup = (is_fork || has_forks)
        .then(|| process.rollup().ok())
        .flatten();
    let found = ProcessLook {
        pid: member.pid,
        name: member.name.clone(),
        role: process.role().ok().and_then(|role| role.label()),
        is_fork,
        bytes: rollup
            .filter(|_| is_fork)
            .map_or(mapped, |rollup| rollup.private),
        proportional_bytes: rollup.map_or(mapped, |rollup| rollup.proportional),
        ..ProcessLook::default()
    };
    Some((member, process, found))
}

struct Reader<'a> {
    own: &'a Sampled,
    own_code: &'a OwnCode,
    counted: CountedPages,
    deadline: Seconds,
}

impl Reader<'_> {
    /// Returns the shared memory that the process maps.
    fn read(self, found: &mut ProcessLook) -> Option<Vec<FileId>> {
        let Self {
            own,
            own_code,
            counted,
            deadline,
        } = self;
        let (process, _) = own.readable()?;
        let is_late = || clock::now() > deadline;
        let mut memory = CachedMemory::open(process).ok()?;
        memory.memory.note_swap(process.counters().ok()?.swap > 0);
        memory.counted = Some(counted);
        let python = own.objects().map(|python| {
            python.heap(&own.space).inventory(
                &mut memory,
                &|file| own_code.has_python(file),
                &is_late,
            )
        });
        let heaps = (own.software().malloc == Malloc::Glibc)
            .then(|| Surveyor::new(process, &memory.memory).ok())
            .flatten()
            .map(|surveyor| surveyor.heaps());
        let mut reader = NativeReader {
            memory: &memory.memory,
            regions: &memory.regions,
            counted: memory.counted.as_mut()?,
            is_late: &is_late,
        };
        let native = reader.read(heaps, python.as_ref().map_or(&[], |python| &python.pools));
        // One that ended meanwhile reads as empty.
        process.counters().ok()?;
        (found.native, found.python) = (Some(native), python);
        Some(
            memory
                .regions
                .iter()
                .filter(|region| region.shared)
                .filter_map(|region| region.file)
                .collect(),
        )
    }
}

fn gaps_of(own: &Sampled) -> Vec<Gap> {
    let mut gaps = Vec::from_iter(own.unknown_interpreter());
    if own.software().malloc != Malloc::Glibc {
        let message = "Only glibc's heap can be walked, so what this job's malloc holds free counts as native, and its blocks are not listed.";
        gaps.push(Gap::new(GapCode::HeapNotWalked, message));
    }
    if own
        .readable()
        .is_some_and(|(process, _)| process.counters().is_ok_and(|now| now.swap > 0))
    {
        gaps.push(Gap::new(
            GapCode::SwappedObjects,
            "Objects that are swapped out were not read.",
        ));
    }
    gaps
}
