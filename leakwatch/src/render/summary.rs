//! The text report: the answer first, then the findings, then what was not seen.

use std::fmt::Write;

use super::sentences::{self, Section};
use super::{Style, finding, printable, wrap};
use crate::report::{Report, Verdict};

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
    let mut out = format!("{}: {}\n", style.paint(color, &headline), printable(&sentences::subject(report)));
    sentences::situation(report).iter().for_each(|line| wrap(&mut out, "", line));
    holders(&mut out, report, style);
    for (index, section) in Section::all_of(report).enumerate() {
        out.push_str(if index > 0 { "\n" } else { "" });
        findings(&mut out, &section, style);
    }
    for (index, (rate, name)) in sentences::process_groups(report).into_iter().enumerate() {
        let _ = writeln!(out, "{}  {rate:>12}  {}", if index == 0 { "\nProcesses:\n" } else { "" }, printable(&name));
    }
    out.push('\n');
    sentences::growing_types(report).iter().for_each(|line| wrap(&mut out, "", line));
    report.gaps.iter().for_each(|gap| wrap(&mut out, "Not seen: ", &gap.message));
    let _ = writeln!(out, "{}", style.dim(&sentences::footer(report)));
    out
}

fn holders(out: &mut String, report: &Report, style: Style) {
    for (index, holder) in report.holders.iter().enumerate().take(if style.full { usize::MAX } else { LISTED_HOLDERS })
    {
        let (lead, path) =
            (if index == 0 { "Held by" } else { "Also growing:" }, style.paint("1;35", &printable(&holder.path)));
        let _ = writeln!(out, "{lead} `{path}`, {}.", printable(&sentences::holder(holder, report)));
    }
    report.holders_note.iter().for_each(|note| wrap(out, "", note));
}

fn findings(out: &mut String, section: &Section, style: Style) {
    let _ = writeln!(out, "{}", section.heading());
    let all = section.findings;
    let listed = if style.full { all.len() } else { LISTED_FINDINGS.min(all.len()) };
    for (index, found) in all[..listed].iter().enumerate() {
        let share = section.percent(found.bytes_per_second);
        let is_new_advice = all[..index].iter().all(|earlier| earlier.title != found.title);
        if style.full || index == 0 || (index < DETAILED_FINDINGS && share >= 5.0) {
            out.push('\n');
            finding::detailed(out, found, share, is_new_advice, style);
        } else {
            finding::brief(out, found, share, style);
        }
    }
    if listed < all.len() {
        let _ = writeln!(out, "      {}", style.dim(&format!("and {} smaller (--full shows all)", all.len() - listed)));
    }
}
