//! The text report: the answer first, then the findings, then what was not seen.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Style, count, finding, pids, printable, wrap};
use crate::observation::LimitKind;
use crate::report::{Ending, Report, Verdict};
use crate::units;

/// Further findings get a line each.
const DETAILED_FINDINGS: usize = 3;
const LISTED_FINDINGS: usize = 8;

pub fn text(report: &Report, style: Style) -> String {
    let mut out = String::new();
    headline(&mut out, report, style);
    findings(&mut out, report, style);
    processes(&mut out, report);
    out.push('\n');
    for gap in &report.gaps {
        wrap(&mut out, "Not seen: ", &gap.message);
    }
    let cost = report.overhead.map(|overhead| {
        let (percent, windows) =
            (overhead.estimated_ratio * 100.0, count(overhead.windows as usize, "malloc window", "malloc windows"));
        format!(", with {windows} and an estimated slowdown of {percent:.1}%")
    });
    let footer = format!("Observed for {}{}.", units::duration(report.observed_seconds), cost.unwrap_or_default());
    let _ = writeln!(out, "{}", style.dim(&footer));
    out
}

fn headline(out: &mut String, report: &Report, style: Style) {
    let rate = units::rate(report.growth_bytes_per_second.unwrap_or(0) as f64);
    let steps = report
        .cycle
        .map(|cycle| format!(" (+{} every {})", units::bytes(cycle.bytes as f64), units::duration(cycle.seconds)));
    let verdict = match report.verdict {
        Verdict::Growing => style.paint("1;31", &format!("GROWING at {rate}{}", steps.unwrap_or_default())),
        Verdict::Steady => style.paint("1;32", "STEADY"),
        Verdict::Undecided => style.paint("1;33", "UNDECIDED"),
    };
    let held = report.memory_bytes.map(|bytes| format!(", {}", units::bytes(bytes as f64))).unwrap_or_default();
    let _ = writeln!(out, "{verdict}: {} (pid {}){held}", printable(&report.name), report.pid);
    if report.verdict != Verdict::Growing {
        wrap(out, "", &report.explanation);
    }
    if let Some((limit, seconds)) = report.limit.and_then(|limit| Some((limit, limit.seconds_left?))) {
        let what = match limit.kind {
            LimitKind::Cgroup => "its cgroup's limit",
            LimitKind::Host => "the host's memory",
            LimitKind::AddressSpace => "its address-space limit",
            LimitKind::Commit => "the host's commit limit",
            LimitKind::SharedMemory => "/dev/shm",
        };
        let (bytes, left) = (units::bytes(limit.bytes as f64), style.bold(&units::duration(seconds as f64)));
        let _ = writeln!(out, "At this rate it uses up {what} ({bytes}) in {left}.");
    }
    if let Some(ending) = &report.ended {
        let _ = writeln!(out, "It {}.", how_it_ended(ending));
    }
}

pub fn how_it_ended(ending: &Ending) -> String {
    let name = |signal| signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned);
    match ending {
        Ending { oom_killed: true, .. } => "was killed for lack of memory (OOM)".into(),
        Ending { signal: Some(signal), .. } => format!("was killed by {}", name(*signal)),
        Ending { exit_code: Some(code), .. } => format!("exited with status {code}"),
        _ => "has ended".into(),
    }
}

fn findings(out: &mut String, report: &Report, style: Style) {
    let (Some(growth @ 1..), Some(unexplained)) = (report.growth_bytes_per_second, report.unexplained_bytes_per_second)
    else {
        return;
    };
    if report.verdict == Verdict::Steady || (report.findings.is_empty() && report.verdict == Verdict::Undecided) {
        return;
    }
    let percent = |rate: u64| (100.0 * rate as f64 / growth as f64).round();
    let explained = percent((growth - unexplained).max(0) as u64);
    let _ = writeln!(
        out,
        "{} {explained}% of the growth.",
        count(report.findings.len(), "finding explains", "findings explain")
    );
    let listed = if style.full { report.findings.len() } else { LISTED_FINDINGS.min(report.findings.len()) };
    for (index, found) in report.findings[..listed].iter().enumerate() {
        let share = percent(found.bytes_per_second);
        let is_new_advice = report.findings[..index].iter().all(|earlier| earlier.title != found.title);
        if style.full || index == 0 || (index < DETAILED_FINDINGS && share >= 5.0) {
            out.push('\n');
            finding::detailed(out, found, share, is_new_advice, style);
        } else {
            finding::brief(out, found, share, style);
        }
    }
    if listed < report.findings.len() {
        let _ = writeln!(
            out,
            "      {}",
            style.dim(&format!("and {} smaller (--full shows all)", report.findings.len() - listed))
        );
    }
}

/// Like workers, which share a parent and a name, are one line.
fn processes(out: &mut String, report: &Report) {
    let mut groups: BTreeMap<_, (Vec<u32>, i64)> = BTreeMap::new();
    for process in &report.processes {
        let (members, growth) = groups.entry((process.parent, &process.name)).or_default();
        members.push(process.pid);
        *growth += process.growth_bytes_per_second.unwrap_or(0);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, (_, growth))| std::cmp::Reverse(*growth));
    if report.processes.len() > 1 {
        out.push_str("\nProcesses:\n");
        for ((_, name), (members, growth)) in groups.iter_mut().take(8) {
            members.sort_unstable();
            let times = if members.len() > 1 { format!("{} × ", members.len()) } else { String::new() };
            let _ =
                writeln!(out, "  {:>12}  {times}{} ({})", units::rate(*growth as f64), printable(name), pids(members));
        }
    }
}
