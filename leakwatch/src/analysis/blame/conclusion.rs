//! Puts the trend, the findings and the limits together as a report.

use super::attribution::Attribution;
use super::findings;
use crate::analysis::evidence::accounting::{Accounting, Reading};
use crate::analysis::evidence::gpu::GpuSeries;
use crate::analysis::evidence::ledgers::Ledgers;
use crate::analysis::evidence::usage::Usage;
use crate::analysis::limits::{Height, first_limit, project};
use crate::analysis::series;
use crate::analysis::site::Names;
use crate::analysis::trend::{Trend, net_rate};
use crate::observation::{Counters, Seconds};
use crate::report::*;
use crate::units;

const TIMELINE_POINTS: usize = 400;

/// What is known of any watched job, investigated or not.
pub struct Circumstances<'a> {
    pub usage: &'a Usage,
    /// The time that is reported on.
    pub readings: &'a [(Seconds, Reading)],
    pub min_growth: u64,
    pub unix_offset: Seconds,
}

impl Circumstances<'_> {
    pub fn trend(&self) -> Option<Trend> {
        let of =
            |height: Height| Trend::of(&project(self.readings, height), self.min_growth as f64);
        let mut trend = of(held)?;

        if trend.reason == Reason::Flat {
            // People see RSS or VSZ rise and worry, so say what it is that rises.
            let harmless: [(Reason, Height); 2] = [
                (Reason::PageCache, |reading| reading.bytes.file),
                (Reason::OnlyReserved, |reading| reading.address_space),
            ];
            let rising = |(reason, height)| {
                of(height)
                    .filter(|other| {
                        other.rate > 0.0 && matches!(other.reason, Reason::Rising | Reason::Slowing)
                    })
                    .map(|other| (reason, other.amount))
            };
            (trend.reason, trend.amount) = harmless
                .into_iter()
                .find_map(rising)
                .unwrap_or((trend.reason, trend.amount));
        }
        Some(trend)
    }

    /// Adds NVML's figures to what the probes saw of the GPU.
    pub fn add_gpu(&self, report: &mut Report, series: &mut GpuSeries) -> Option<Trend> {
        let start = self.readings.first().map_or(0.0, |first| first.0);
        let used = self
            .usage
            .gpu
            .iter()
            .flat_map(|usage| usage.past.readings.since(start));
        series.used = used.map(|(time, bytes)| (time, bytes as f64)).collect();
        if let Some((time, full, _)) = self.usage.gpu_full.filter(|_| series.allocated.is_empty()) {
            series.allocated.push((time, full.allocated as f64));
            series.reserved.push((time, full.reserved as f64));
        }
        let trend = series.trend(self.min_growth);
        report.gpu = series.report(trend.as_ref(), self.unix_offset);
        if let Some(gpu) = &mut report.gpu {
            gpu.out_of_memory = super::peak::out_of_memory(self.usage, self.unix_offset);
        }
        if let Some((gpu, usage)) = report.gpu.as_mut().zip(self.usage.gpu.as_ref()) {
            let rising = trend
                .as_ref()
                .filter(|trend| trend.reason == Reason::Rising && self.usage.ending.is_none());
            gpu.limit = usage
                .first_limit(rising.map(|trend| trend.rate), start)
                .map(|(limit, _)| limit);
            gpu.suspicion = usage.past.suspicion;
        }
        trend
    }

    /// Everything but the findings and the GPU.
    pub fn report(&self, trend: Option<&Trend>) -> Report {
        let (points, usage) = (self.readings, self.usage);
        let reason = trend.map_or(Reason::TooShort, |trend| trend.reason);
        let rising = trend.filter(|trend| trend.reason == Reason::Rising);
        let limit = first_limit(
            &usage.ceilings,
            points,
            rising.map(|trend| (trend.rate, peak_above_now(points, trend))),
        );
        Report {
            schema_version: SCHEMA_VERSION,
            pid: usage.root,
            name: usage
                .accounting
                .members
                .get(&usage.root)
                .map_or(&usage.name, |root| &root.name)
                .clone(),
            job_id: usage.job_id.clone(),
            answer: None,
            observed_seconds: points
                .first()
                .zip(points.last())
                .map_or(0.0, |(first, last)| {
                    ((last.0 - first.0) * 10.0).round() / 10.0
                }),
            verdict: reason.verdict(),
            reason,
            explanation: trend.map_or("It was seen too briefly to measure.".into(), |trend| {
                explain(trend, self.min_growth)
            }),
            memory_bytes: usage.held(),
            growth_bytes_per_second: trend.map(|trend| trend.rate as i64),
            growth_bytes: trend.and_then(Trend::gain),
            unexplained_bytes_per_second: trend.map(|trend| trend.rate.max(0.0) as i64),
            cycle: trend.and_then(|trend| trend.cycle),
            limit: limit.map(|limit| Limit {
                seconds_left: limit.seconds_left.filter(|_| usage.ending.is_none()),
                ..limit
            }),
            suspicion: None,
            comparison: None,
            ended: usage.ending,
            death: None,
            peak: super::peak::of(usage, self.unix_offset),
            timeline: timeline(points, self.unix_offset),
            processes: self.processes(),
            findings: Vec::new(),
            holders: Vec::new(),
            holders_note: None,
            python_heaps: Vec::new(),
            holdings: None,
            gpu: None,
            overhead: None,
            gaps: usage.gaps(),
        }
    }

    fn processes(&self) -> Vec<ProcessGrowth> {
        let members = self.usage.accounting.members.iter();
        let mut processes: Vec<_> = members
            .map(|(pid, member)| {
                let gained = |c: &Counters| {
                    (c.anonymous + c.swap + c.shared + if member.is_fork { c.copied } else { 0 })
                        as f64
                };
                let mut points = member.series.project(gained);
                points.retain(|(time, _)| {
                    self.readings
                        .first()
                        .is_none_or(|(first, _)| *time >= first - 0.1)
                });
                let growth_bytes_per_second = net_rate(&points).map(|rate| rate as i64);
                ProcessGrowth {
                    pid: *pid,
                    name: member.name.clone(),
                    parent: member.parent,
                    rank: member.role.rank,
                    role: member.role.label(),
                    growth_bytes_per_second,
                }
            })
            .collect();
        processes.sort_by_key(|process| std::cmp::Reverse(process.growth_bytes_per_second));
        processes
    }
}

fn held(reading: &Reading) -> u64 {
    reading.bytes.held()
}

pub fn timeline(readings: &[(Seconds, Reading)], unix_offset: Seconds) -> Vec<TimelinePoint> {
    let point = |(time, reading): (Seconds, Reading)| TimelinePoint {
        unix_seconds: ((time + unix_offset) * 1000.0).round() / 1000.0,
        bytes: reading.bytes,
    };
    series::thin(readings, TIMELINE_POINTS, |reading| held(reading) as f64)
        .into_iter()
        .map(point)
        .collect()
}

/// How far the peaks, carried forward at the trend's rate, stand above the last reading.
fn peak_above_now(readings: &[(Seconds, Reading)], trend: &Trend) -> f64 {
    let Some((now, latest)) = readings.last() else {
        return 0.0;
    };
    let recent = readings
        .iter()
        .filter(|(time, _)| *time >= (trend.since + now) / 2.0);
    recent
        .map(|(time, reading)| {
            held(reading) as f64 + trend.rate * (now - time) - held(latest) as f64
        })
        .fold(0.0, f64::max)
}

pub fn add_findings(
    report: &mut Report,
    trend: &Trend,
    accounting: &Accounting,
    ledgers: &Ledgers,
    names: &Names,
    start_up_ended: Seconds,
) {
    let attribution = Attribution::new(ledgers, names, trend.since, start_up_ended);
    let contributions = attribution.contributions(accounting);
    let sampled: f64 = contributions
        .iter()
        .map(|contribution| contribution.rate)
        .sum();
    if sampled > 1.3 * trend.rate && report.verdict == Verdict::Growing {
        let message = format!(
            "The findings gained {} while older memory was released, so they were scaled down to the job's growth. \
             Some may only be replacing what they allocated earlier: observe for longer to tell.",
            units::rate(sampled)
        );
        report
            .gaps
            .push(Gap::new(GapCode::OlderMemoryReleased, message));
    }
    let seconds = ledgers
        .pages
        .checks
        .last()
        .map_or(0.0, |end| end - trend.since.max(ledgers.started));
    report.findings = findings::gather(
        contributions,
        &attribution.survivors,
        names,
        trend.rate,
        seconds,
    );
    report.update_unexplained();
}

/// Windows cover a small part of the time, and can miss a block that is kept only now and then.
pub fn keeper_not_seen(findings: &[Finding], growth: f64) -> Option<Gap> {
    let by_touch = findings
        .iter()
        .filter(|found| found.kind == Kind::Heap && found.confirmed == Some(false));
    let rate: f64 = by_touch.map(|found| found.bytes_per_second as f64).sum();
    (rate > growth / 3.0).then(|| {
        let message = format!(
            "No malloc window saw who keeps {} of the heap's growth. It is blamed on the lines that first touched its \
             pages, which may only have made temporaries: observe for longer, or raise --budget.",
            units::rate(rate)
        );
        Gap::new(GapCode::KeeperNotSeen, message)
    })
}

pub fn add_gpu_findings(
    gpu: &mut Gpu,
    trend: &Trend,
    series: &GpuSeries,
    ledgers: &Ledgers,
    names: &Names,
    end: Seconds,
) {
    let contributions = series.contributions(&ledgers.devices, names, trend.since);
    gpu.findings = findings::gather(
        contributions,
        &[],
        names,
        trend.rate,
        end - trend.since.max(ledgers.started),
    );
}

/// Some drivers pin memory that none of the kernel's counters shows.
pub fn uncounted_pinned_memory(ledgers: &Ledgers, min_growth: u64) -> Option<Gap> {
    let trend = Trend::of(&ledgers.devices.pinned_level(), min_growth as f64)
        .filter(|trend| trend.reason == Reason::Rising)?;
    let message = format!(
        "Pinned memory grows at {}, but the kernel's counters for the job do not show that.",
        units::rate(trend.rate)
    );
    Some(Gap::new(GapCode::PinnedNotCounted, message))
}

fn explain(trend: &Trend, min_growth: u64) -> String {
    let (amount, duration, minimum) = (
        units::bytes(trend.amount),
        units::duration(trend.duration),
        units::bytes(min_growth as f64),
    );
    match trend.reason {
        Reason::Rising => format!("It gained {amount} that it did not give back."),
        Reason::Flat => "Its memory is level.".into(),
        Reason::Shrinking => format!("It gave back {amount}."),
        Reason::LevelledOff => {
            format!("It grew by {amount} and then levelled off: no growth in the last {duration}.")
        }
        Reason::SteppedUp => {
            format!("It stepped up once, by {amount}, and has been level for {duration} since.")
        }
        Reason::ReleasedEachCycle => {
            format!(
                "It rises by up to {amount} and releases that each cycle, about every {duration}."
            )
        }
        Reason::PageCache => {
            format!(
                "Its RSS rose by {amount}, but that is page cache of mapped files, which the kernel can reclaim."
            )
        }
        Reason::OnlyReserved => {
            format!(
                "Its address space rose by {amount}, but that is only reserved: no memory stands behind it."
            )
        }
        Reason::TooShort => "It was seen too briefly to judge: observe for longer.".into(),
        Reason::BelowMinimum => {
            format!(
                "It gained {amount} steadily, less than the {minimum} of --min-growth: observe for longer."
            )
        }
        Reason::RecentStep => {
            format!(
                "It stepped up once, by {amount}, near the end: observe for longer to see if that repeats."
            )
        }
        Reason::Slowing => {
            format!(
                "It gained {amount} but is slowing down, as a cache that fills does: observe for longer."
            )
        }
        Reason::NotLasting => format!(
            "It gained {amount} lately, but that has stopped, or is part of a longer cycle."
        ),
        Reason::WithinEarlierPeak => {
            "It is rising, but not past a peak that it released before: observe for several cycles."
                .into()
        }
    }
}
