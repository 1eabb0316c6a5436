//! What a report says in words, alike in text and in HTML. Nothing here is escaped yet.

use std::collections::BTreeMap;

use super::{count, pids};
use crate::report::{
    Answer, Cause, Cycle, Ending, Holder, Line, MemoryByType, Payload, ProcessGrowth, Report,
    Suspicion, Verdict,
};
use crate::units;

fn size(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

fn speed(rate: Option<i64>, cycle: Option<Cycle>) -> String {
    let steps = cycle.map(|cycle| {
        format!(
            " (+{} every {})",
            size(cycle.bytes),
            units::duration(cycle.seconds)
        )
    });
    format!(
        "{}{}",
        units::rate(rate.unwrap_or(0) as f64),
        steps.unwrap_or_default()
    )
}

/// Growth on a GPU outranks a steady host.
pub fn verdict(report: &Report) -> (Verdict, String) {
    let host = speed(report.growth_bytes_per_second, report.cycle);
    let gpu = report
        .growing_gpu()
        .map(|gpu| speed(gpu.growth_bytes_per_second, gpu.cycle));
    match (report.verdict, gpu) {
        (Verdict::Growing, None) => (Verdict::Growing, format!("GROWING at {host}")),
        (Verdict::Growing, Some(gpu)) => (
            Verdict::Growing,
            format!("GROWING at {host}, and on the GPU at {gpu}"),
        ),
        (_, Some(gpu)) => (Verdict::Growing, format!("GROWING on the GPU at {gpu}")),
        (Verdict::Steady, _) => (Verdict::Steady, "STEADY".into()),
        (Verdict::Undecided, _) => (Verdict::Undecided, "UNDECIDED".into()),
    }
}

pub fn subject(report: &Report) -> String {
    let held = report
        .memory_bytes
        .map(|bytes| format!(", {}", size(bytes)))
        .unwrap_or_default();
    format!("{} ({}){held}", report.name, pids(&[report.pid], report))
}

pub fn lines_of(answer: &Answer) -> impl Iterator<Item = (&'static str, &Line)> {
    let is_same = answer
        .kept_at
        .as_ref()
        .zip(answer.allocated_at.as_ref())
        .is_some_and(|(a, b)| a.site == b.site);
    let lines = match is_same {
        true => [("Allocated and stored at", &answer.kept_at), ("", &None)],
        false => [
            ("Stored at", &answer.kept_at),
            ("Allocated at", &answer.allocated_at),
        ],
    };
    lines
        .into_iter()
        .filter_map(|(verb, line)| Some((verb, line.as_ref()?)))
}

/// The answer in a line, without figures.
pub fn known_so_far(report: &Report) -> String {
    let mut parts = vec![crate::report::label(&verdict(report).0)];
    if let Some(answer) = &report.answer {
        parts.extend(
            answer
                .holder
                .as_ref()
                .map(|holder| format!("held by `{holder}`")),
        );
        parts.extend(
            lines_of(answer).map(|(verb, line)| format!("{} {}", verb.to_lowercase(), line.site)),
        );
    }
    parts.join(", ")
}

/// What follows the verdict.
pub fn situation(report: &Report) -> Vec<String> {
    let mut lines = gpu(report);
    if report.verdict != Verdict::Growing && !report.is_growing() {
        lines.push(report.explanation.clone());
    }
    if let Some((limit, seconds)) = report
        .limit
        .and_then(|limit| Some((limit, limit.seconds_left?)))
    {
        let what = limit.kind.phrase();
        lines.push(format!(
            "At this rate it uses up {what} ({}) in {}.",
            size(limit.bytes),
            units::duration(seconds as f64)
        ));
    }
    lines.extend(
        report
            .suspicion
            .or(report.gpu.as_ref().and_then(|gpu| gpu.suspicion))
            .map(suspicion),
    );
    lines.extend(report.comparison.as_ref().map(|comparison| {
        let (from, to) = (comparison.from.bytes, comparison.to.bytes);
        let change = |name: &str, part: fn(MemoryByType) -> u64| {
            format!(
                "{name} {}",
                units::change(part(to) as f64 - part(from) as f64)
            )
        };
        let parts = [
            change("anonymous", |b| b.anonymous),
            change("shared", |b| b.shared),
            change("swap", |b| b.swap),
        ];
        let then = units::date(comparison.from.unix_seconds);
        format!(
            "Since {then} it went from {} to {} ({}).",
            size(from.held()),
            size(to.held()),
            parts.join(", ")
        )
    }));
    lines.extend(report.ended.map(|ending| {
        format!(
            "It {} at {}.",
            how_it_ended(&ending),
            units::date(ending.unix_seconds)
        )
    }));
    lines
}

fn gpu(report: &Report) -> Vec<String> {
    let Some(gpu) = &report.gpu else {
        return Vec::new();
    };
    let course = |verdict, rate, cycle| match verdict {
        Verdict::Growing => format!("grows at {}", speed(rate, cycle)),
        Verdict::Steady => "is flat".into(),
        Verdict::Undecided => "is undecided".into(),
    };
    let host = course(report.verdict, report.growth_bytes_per_second, report.cycle);
    let mut lines = vec![format!(
        "Host memory {host}; GPU memory {}.",
        course(gpu.verdict, gpu.growth_bytes_per_second, gpu.cycle)
    )];
    if let Some(error) = &gpu.out_of_memory {
        lines.push(error.explanation.clone());
        lines.extend(error.requested_at.as_ref().map(|line| {
            format!(
                "It was asked for at {}{}",
                line.site,
                line.source
                    .as_ref()
                    .map_or(".".into(), |text| format!(": {text}"))
            )
        }));
    }
    let figures = [
        (gpu.bytes.allocated, "in tensors"),
        (gpu.bytes.reserved, "reserved by PyTorch"),
        (gpu.bytes.used, "used according to NVML"),
    ];
    let figures: Vec<_> = figures
        .into_iter()
        .filter_map(|(bytes, what)| Some(format!("{} {what}", size(bytes?))))
        .collect();
    lines.extend((!figures.is_empty()).then(|| format!("On the GPU: {}.", figures.join(", "))));
    lines.extend(gpu.limit.as_ref().and_then(|limit| {
        Some(format!(
            "At this rate GPU {} ({}) is full in {}.",
            limit.gpu,
            size(limit.bytes),
            units::duration(limit.seconds_left? as f64)
        ))
    }));
    lines
}

fn suspicion(suspicion: Suspicion) -> String {
    let cause = match suspicion.cause {
        Cause::FloorRose => "its floor has risen over several cycles",
        Cause::Lasted => "the growth has lasted",
        Cause::LimitNear => "its limit is near",
    };
    format!(
        "A leak is suspected since {}: {cause}.",
        units::date(suspicion.since_unix_seconds)
    )
}

pub fn how_it_ended(ending: &Ending) -> String {
    let name = |signal| {
        signal_hook::low_level::signal_name(signal)
            .map_or(format!("signal {signal}"), str::to_owned)
    };
    match ending {
        Ending {
            oom_killed: true, ..
        } => "was OOM-killed".into(),
        Ending {
            signal: Some(signal),
            ..
        } => format!("was killed by {}", name(*signal)),
        Ending {
            exit_code: Some(code),
            ..
        } => format!("exited with status {code}"),
        _ => "ended".into(),
    }
}

/// What follows a holder's path.
pub fn holder(holder: &Holder, report: &Report) -> String {
    let process = if holder.pid == report.pid {
        String::new()
    } else {
        format!(", in {}", pids(&[holder.pid], report))
    };
    let (what, joint) = match holder.containers {
        1 if holder
            .container
            .starts_with(['A', 'E', 'I', 'O', 'a', 'e', 'i', 'o']) =>
        {
            (format!("an {}", holder.container), "of")
        }
        1 => (format!("a {}", holder.container), "of"),
        many => (
            format!("{} × {}", units::grouped(many), holder.container),
            "with",
        ),
    };
    if let Some(rate) = holder
        .bytes_per_second
        .filter(|_| holder.items_per_second == 0.0)
    {
        let growth = match holder.payload {
            Some(Payload::AutogradGraph) => "whose autograd graph grows by",
            Some(Payload::Traceback) => "whose traceback grows by",
            Some(Payload::FillingBuffer) => "filling by",
            _ => "growing by",
        };
        return format!(
            "{what} {growth} {} a second{process}",
            units::bytes(rate as f64)
        );
    }
    let item_type = holder.item_type.as_deref().unwrap_or("items");
    let item_type = if item_type == "bytes" {
        "bytes objects"
    } else {
        item_type
    };
    let (items, rate) = (
        units::grouped(holder.items),
        units::number(holder.items_per_second),
    );
    let bytes = holder
        .bytes_per_second
        .filter(|bytes| *bytes > 0)
        .map(|bytes| format!(" ({})", units::rate(bytes as f64)));
    format!(
        "{what} {joint} {items} {item_type}, +{rate} a second{}{process}",
        bytes.unwrap_or_default()
    )
}

pub fn growing_types(report: &Report) -> Option<String> {
    let types = report
        .python_heaps
        .iter()
        .flat_map(|heap| &heap.growing_types)
        .take(5);
    let listed: Vec<_> = types
        .map(|growth| {
            format!(
                "{} +{}",
                growth.name,
                units::number(growth.objects_per_second)
            )
        })
        .collect();
    (!listed.is_empty()).then(|| format!("Objects gained a second: {}.", listed.join(", ")))
}

/// A rate and a name for each group of processes that share a parent and a name, and grow alike.
pub fn process_groups(report: &Report) -> Vec<(String, String)> {
    let rate = |process: &&ProcessGrowth| process.growth_bytes_per_second.unwrap_or(0);
    // Differences of a twentieth of the largest rate are noise.
    let noise = report
        .processes
        .iter()
        .map(|process| rate(&process).abs())
        .max()
        .unwrap_or(0)
        / 20
        + (16 << 10);
    let mut siblings: BTreeMap<_, Vec<&ProcessGrowth>> = BTreeMap::new();
    for process in report
        .processes
        .iter()
        .filter(|_| report.processes.len() > 1)
    {
        siblings
            .entry((process.parent, &process.name))
            .or_default()
            .push(process);
    }
    let mut groups: Vec<Vec<&ProcessGrowth>> = Vec::new();
    for mut processes in siblings.into_values() {
        processes.sort_by_key(|process| std::cmp::Reverse(rate(process)));
        while let Some(fastest) = processes.first().map(rate) {
            let alike = processes
                .partition_point(|process| fastest - rate(process) <= noise.max(fastest / 2));
            groups.push(processes.drain(..alike).collect());
        }
    }
    groups.sort_by_key(|group| std::cmp::Reverse(group.iter().map(rate).sum::<i64>()));
    let line = |group: Vec<&ProcessGrowth>| {
        let mut members: Vec<_> = group.iter().map(|process| process.pid).collect();
        members.sort_unstable();
        let times = if members.len() > 1 {
            format!("{} × ", members.len())
        } else {
            String::new()
        };
        let total: i64 = group.iter().map(rate).sum();
        (
            units::rate(total as f64),
            format!("{times}{} ({})", group[0].name, pids(&members, report)),
        )
    };
    groups.into_iter().take(8).map(line).collect()
}

pub fn footer(report: &Report) -> String {
    let cost = report.overhead.map(|overhead| {
        let windows = count(overhead.windows as usize, "malloc window", "malloc windows");
        format!(
            ", with {windows} and an estimated slowdown of {:.1}%",
            overhead.estimated_ratio * 100.0
        )
    });
    format!(
        "Observed for {}{}.",
        units::duration(report.observed_seconds),
        cost.unwrap_or_default()
    )
}
