//! The text report: the answer first, then the findings, then what was not seen.

use std::fmt::Write;

use super::section::Section;
use super::sentences;
use super::{Style, finding, holdings, printable, wrap};
use crate::report::{Holder, Line, Report, Verdict};
use crate::units;

/// Further findings get a line each.
const DETAILED_FINDINGS: usize = 3;
const LISTED_FINDINGS: usize = 8;
const LISTED_HOLDERS: usize = 3;

pub fn text(report: &Report, style: Style) -> String {
    let (verdict, headline) = sentences::verdict(report);
    let color = match verdict {
        Verdict::Growing => "1;31",
        Verdict::Steady => "1;32",
        Verdict::Undecided => "1;33",
    };
    let mut out = String::new();
    if let Some(death) = &report.death {
        wrap(&mut out, "", &death.explanation);
    }
    let _ = writeln!(
        out,
        "{}: {}",
        style.paint(color, &headline),
        printable(&sentences::subject(report))
    );
    answer(&mut out, report, style);
    for line in sentences::situation(report) {
        wrap(&mut out, "", &line);
    }
    other_holders(&mut out, report, style);
    for (index, section) in Section::all_of(report, style.full).into_iter().enumerate() {
        out.push_str(if index > 0 { "\n" } else { "" });
        findings(&mut out, &section, style);
    }
    if let Some(held) = &report.holdings {
        let (bytes, time) = (
            holdings::size(held.memory_bytes),
            units::date(held.unix_seconds),
        );
        let _ = writeln!(out, "\nNear its limit, at {time}, it held {bytes}:");
        holdings::owners(&mut out, held, LISTED_HOLDERS, style);
    }
    for (index, (rate, name)) in sentences::process_groups(report).into_iter().enumerate() {
        let _ = writeln!(
            out,
            "{}  {rate:>12}  {}",
            if index == 0 { "\nProcesses:\n" } else { "" },
            printable(&name)
        );
    }
    out.push('\n');
    if let Some(line) = sentences::growing_types(report) {
        wrap(&mut out, "", &line);
    }
    report
        .gaps
        .iter()
        .for_each(|gap| wrap(&mut out, "Not seen: ", &gap.message));
    let _ = writeln!(out, "{}", style.dim(&sentences::footer(report)));
    out
}

fn holder(out: &mut String, lead: &str, holder: &Holder, report: &Report, style: Style) {
    let path = style.paint("1;35", &printable(&holder.path));
    let _ = writeln!(
        out,
        "{lead} `{path}`, {}.",
        printable(&sentences::holder(holder, report))
    );
}

fn line(out: &mut String, verb: &str, line: &Line, style: Style) {
    let _ = writeln!(
        out,
        "  {verb} {}",
        style.paint("1;36", &finding::location(&line.site))
    );
    if let Some(source) = &line.source {
        let _ = writeln!(out, "      {}", printable(source));
    }
}

fn answer(out: &mut String, report: &Report, style: Style) {
    if let Some(first) = report.holders.first() {
        holder(out, "Held by", first, report, style);
    }
    let Some(answer) = &report.answer else { return };
    for (verb, found) in sentences::lines_of(answer) {
        line(out, verb, found, style);
    }
    wrap(out, "  Fix: ", &answer.fix);
}

fn other_holders(out: &mut String, report: &Report, style: Style) {
    // Workers that run the same code have the same holder, and the list of processes names them all.
    let mut told = std::collections::BTreeSet::new();
    for other in report
        .holders
        .iter()
        .filter(|holder| style.full || told.insert(&holder.path))
        .take(if style.full {
            usize::MAX
        } else {
            LISTED_HOLDERS
        })
        .skip(1)
    {
        holder(out, "Also growing:", other, report, style);
        if let Some(kept_at) = other.kept_at.first() {
            line(out, "Stored at", kept_at, style);
        }
    }
    if let Some(note) = &report.holders_note {
        wrap(out, "", note);
    }
}

fn findings(out: &mut String, section: &Section, style: Style) {
    wrap(out, "", &section.heading());
    let all = section.findings;
    let listed = if style.full {
        all.len()
    } else {
        LISTED_FINDINGS.min(all.len())
    };
    for (index, found) in all[..listed].iter().enumerate() {
        let share = section.percent([found]);
        let is_new_advice = all[..index]
            .iter()
            .all(|earlier| earlier.title != found.title)
            && section
                .report
                .answer
                .as_ref()
                .is_none_or(|answer| answer.fix != found.advice);
        if style.full || index == 0 || (index < DETAILED_FINDINGS && share >= 5.0) {
            out.push('\n');
            finding::detailed(out, found, section, is_new_advice, style);
        } else {
            finding::brief(out, found, section, style);
        }
    }
    if listed < all.len() {
        let _ = writeln!(
            out,
            "      {}",
            style.dim(&format!(
                "and {} smaller (--full shows all)",
                all.len() - listed
            ))
        );
    }
}
