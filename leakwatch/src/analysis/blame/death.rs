//! Whether a job ended for lack of memory, and whose fault that was.

use crate::analysis::evidence::usage::Usage;
use crate::observation::{LimitKind, Seconds};
use crate::report::{Culprit, Death, DeathCause, Peak, Report};
use crate::units;

/// Gains count against a job over the shortest of these times in which any job had one: who came last broke it.
const RECENT: [Seconds; 3] = [10.0, 60.0, 600.0];
/// A limit was the one that ran out if the watched jobs under it held this share. Their last levels are a moment old.
const FILLED: f64 = 0.7;
/// A smaller gain than this share of the limit fills nothing.
const MIN_GAIN: f64 = 0.05;

fn size(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

/// Where the report's peak and GPU are in place.
pub fn of(report: &Report, usage: &Usage, culprit: Option<&Culprit>) -> Option<Death> {
    let ending = usage.ending?;
    // An earlier peak did not kill it.
    let last_peak = report.peak.as_ref().filter(|_| {
        usage.peaks.top().is_some_and(|top| {
            usage.failed_after(top.time) && top.left.is_none_or(|left| left >= usage.ended_at - 1.0)
        })
    });
    let how = last_peak.map(how_it_rose).unwrap_or_default();
    let limit = report
        .peak
        .as_ref()
        .and_then(|peak| peak.limit)
        .filter(|limit| limit.ratio >= FILLED);
    let on_gpu = report
        .gpu
        .as_ref()
        .and_then(|gpu| gpu.out_of_memory.as_ref());
    let (cause, explanation) = match usage
        .fatal_signal
        .filter(|(time, ..)| usage.failed_after(*time))
    {
        _ if ending.oom_killed => (
            DeathCause::OomKill,
            match culprit {
                Some(other) => format!(
                    "The kernel killed it for lack of memory, but job {} ({}) filled {}: that one held {}, of which it had just gained {}.",
                    other.job_id,
                    other.name,
                    other.limit.phrase(),
                    size(other.memory_bytes),
                    size(other.gained_bytes)
                ),
                None => format!(
                    "The kernel killed it for lack of memory{}{how}.",
                    limit
                        .map(|limit| format!(
                            " at {} of {}",
                            limit.kind.phrase(),
                            size(limit.bytes)
                        ))
                        .unwrap_or_default()
                ),
            },
        ),
        Some((_, _, ceiling)) if ceiling.kind == LimitKind::SharedMemory => (
            DeathCause::SharedMemoryFull,
            format!(
                "It died of SIGBUS because /dev/shm ({}) was full{how}.",
                size(ceiling.bytes)
            ),
        ),
        Some((_, _, ceiling)) => (
            DeathCause::KilledAtLimit,
            format!(
                "It was killed by SIGKILL near {} of {}{how}.",
                ceiling.kind.phrase(),
                size(ceiling.bytes)
            ),
        ),
        None if let Some(error) = on_gpu
            && usage
                .gpu_full
                .is_some_and(|(time, ..)| usage.failed_after(time)) =>
        {
            (
                DeathCause::GpuOutOfMemory,
                format!(
                    "It failed after CUDA ran out of memory, when asked for {}.",
                    size(error.requested_bytes)
                ),
            )
        }
        None if ending.signal == Some(libc::SIGKILL)
            && last_peak.is_some_and(|peak| peak.is_spike) =>
        {
            (
                DeathCause::KilledInSpike,
                format!(
                    "It was killed by SIGKILL, though not near a limit that could be seen{how}."
                ),
            )
        }
        None => return None,
    };
    Some(Death {
        cause,
        culprit: culprit.filter(|_| cause == DeathCause::OomKill).cloned(),
        explanation,
    })
}

fn how_it_rose(peak: &Peak) -> String {
    if peak.rise_bytes < peak.bytes / 10 {
        return String::new();
    }
    let main = peak
        .findings
        .first()
        .filter(|finding| finding.confirmed == Some(true) && finding.bytes > peak.rise_bytes / 2);
    let line = main
        .and_then(|finding| finding.site.as_ref())
        .map(|site| format!(", most of it at {site}"));
    format!(
        ", after it rose by {} in {}{}",
        size(peak.rise_bytes),
        units::duration(peak.rise_seconds),
        line.unwrap_or_default()
    )
}

/// `limits` are the victim's, innermost first, each with the other jobs that are under it.
pub fn culprit<'a>(
    victim: &Usage,
    limits: impl Iterator<Item = (LimitKind, u64, Vec<&'a Usage>)>,
    now: Seconds,
) -> Option<Culprit> {
    let held = |others: &[&Usage]| {
        victim.peaks.held() + others.iter().map(|other| other.peaks.held()).sum::<u64>()
    };
    let (limit, bytes, others) = limits
        .into_iter()
        .find(|(_, bytes, others)| held(others) as f64 >= *bytes as f64 * FILLED)?;
    let all = || others.iter().copied().chain([victim]);
    let has_gainer = |since: &Seconds| {
        all().any(|usage| usage.peaks.gained_since(*since) as f64 >= bytes as f64 * MIN_GAIN)
    };
    let since = RECENT
        .into_iter()
        .map(|seconds| now - seconds)
        .find(has_gainer);
    let gain = |usage: &Usage| since.map_or(0, |since| usage.peaks.gained_since(since));
    let worst = all()
        .max_by_key(|usage| (gain(usage), usage.peaks.held()))
        .filter(|worst| !std::ptr::eq(*worst, victim))?;
    Some(Culprit {
        job_id: worst.job_id.clone(),
        name: worst.name.clone(),
        memory_bytes: worst.peaks.held(),
        gained_bytes: gain(worst),
        limit,
    })
}
