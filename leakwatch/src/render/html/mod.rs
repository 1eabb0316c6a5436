//! A report as one HTML file that uses no network. Only the flame graph needs JavaScript.

mod flame;
mod timeline;

use std::fmt::Write;

use super::sentences::{self, Section};
use super::{finding, printable};
use crate::report::{Finding, Report, label};
use crate::units;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
/// Further findings begin folded.
const OPEN_FINDINGS: usize = 2;

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn paragraphs<'a>(lines: impl IntoIterator<Item = &'a String>) -> String {
    lines.into_iter().map(|line| format!("<p>{}</p>\n", escape(line))).collect()
}

fn section(title: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<section>\n<h2>{title}</h2>\n{body}</section>\n") }
}

pub fn html(report: &Report) -> serde_json::Result<String> {
    let ((verdict, headline), subject) = (sentences::verdict(report), escape(&sentences::subject(report)));
    let made =
        report.timeline.last().map(|point| format!(" · {}", units::date(point.unix_seconds))).unwrap_or_default();
    let processes = sentences::process_groups(report).into_iter().map(|(rate, name)| format!("{name}: {rate}"));
    let body = [
        format!("<header>\n<h1 class=\"{}\">{}</h1>\n", label(&verdict), escape(&headline)),
        format!("<p class=\"dim\">{subject} · job {}{made}</p>\n", escape(&report.job_id)),
        paragraphs(&sentences::situation(report)) + "</header>\n",
        section("Memory over time", &timeline::charts(report)),
        section("What holds it", &holders(report)),
        Section::all_of(report).map(|found| findings(&found)).collect(),
        section("Growth by stack", &flame::graph(report)?),
        section("Processes", &paragraphs(&processes.collect::<Vec<_>>())),
        section("Not seen", &paragraphs(report.gaps.iter().map(|gap| &gap.message))),
        format!(
            "<footer class=\"dim\">{} leakwatch {}</footer>\n",
            sentences::footer(report),
            env!("CARGO_PKG_VERSION")
        ),
    ];
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<link rel=\"icon\" href=\"data:,\">\n\
         <title>leakwatch: {subject}</title>\n<style>\n{}</style>\n<main>\n{}</main>\n</html>\n",
        include_str!("report.css"),
        body.concat()
    ))
}

fn holders(report: &Report) -> String {
    let rows = report.holders.iter().map(|holder| {
        format!(
            "<p><code class=\"holder\">{}</code>, {}.</p>\n",
            escape(&holder.path),
            escape(&sentences::holder(holder, report))
        )
    });
    rows.collect::<String>() + &paragraphs(report.holders_note.iter().chain(&sentences::growing_types(report)))
}

fn findings(found: &Section) -> String {
    let mut body = format!("<p class=\"dim\">{}</p>\n", found.heading());
    for (index, finding) in found.findings.iter().enumerate() {
        let share = found.percent(finding.bytes_per_second);
        let site =
            finding.site.as_ref().map(|site| site.to_string().rsplit('/').next().map(escape).unwrap_or_default());
        let _ = writeln!(
            body,
            "<details class=\"finding\"{}>\n<summary><span class=\"share\" style=\"--share:{share}%\">{share}%</span>\
             <span class=\"rate\">{}</span><span class=\"title\">{}</span><code>{}</code></summary>\n{}</details>",
            if index < OPEN_FINDINGS { " open" } else { "" },
            units::rate(finding.bytes_per_second as f64),
            escape(&finding.title),
            site.unwrap_or_default(),
            particulars(finding),
        );
    }
    section(if found.is_gpu { "Findings on the GPU" } else { "Findings" }, &body)
}

fn particulars(found: &Finding) -> String {
    let place = found.site.as_ref().map_or("(no line is known)".into(), finding::location);
    let source = found.source.as_ref().map(|source| format!("<pre>{}</pre>\n", escape(source)));
    let stack =
        found.stacks.first().map(|stack| finding::stack_lines(stack, found.site.as_ref(), false)).unwrap_or_default();
    format!(
        "<p><code>{}</code></p>\n{}<p class=\"dim stack\">{}</p>\n<p class=\"dim\">{}</p>\n<p><b>Fix:</b> {}</p>\n",
        escape(&place),
        source.unwrap_or_default(),
        stack.iter().map(|line| escape(line)).collect::<Vec<_>>().join("<br>"),
        escape(&finding::evidence(found).join("; ")),
        escape(&found.advice),
    )
}
