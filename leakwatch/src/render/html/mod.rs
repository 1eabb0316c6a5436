//! A report as one HTML file that uses no network. Only the flame graph needs JavaScript.
//!
//! maud escapes markup. A job's text also goes through `printable`, for its control characters.

mod flame;
mod holdings;
mod page;
mod timeline;

use maud::{Markup, html};

use self::page::{page, paragraphs, section};
use super::section::Section;
use super::sentences;
use super::{finding, printable};
use crate::report::{Finding, Holdings, Report, label};
use crate::units;

/// Further findings begin folded.
const OPEN_FINDINGS: usize = 2;

pub fn html(report: &Report) -> serde_json::Result<String> {
    let processes = sentences::process_groups(report)
        .into_iter()
        .map(|(rate, name)| format!("{name}: {rate}"));
    let body = html! {
        (header(report))
        (section("Memory over time", timeline::charts(report)))
        (section("What holds it", holders(report)))
        @for found in Section::all_of(report, false) { (findings(&found)) }
        (section("Growth by stack", flame::graph(report)?))
        (section("Processes", paragraphs(processes)))
        @if let Some(held) = &report.holdings {
            (section("Near its limit", paragraphs([super::holdings::headline(held), super::holdings::footer(held)])))
            (holdings::body(held))
        }
    };
    Ok(page(
        &sentences::subject(report),
        body,
        &report.gaps,
        &sentences::footer(report),
    ))
}

pub fn holdings_html(held: &Holdings) -> String {
    let headline = super::holdings::headline(held);
    let body = html! { h1 { (printable(&headline)) } (holdings::body(held)) };
    page(&headline, body, &held.gaps, &super::holdings::footer(held))
}

fn header(report: &Report) -> Markup {
    let (verdict, headline) = sentences::verdict(report);
    html! {
        header {
            @if let Some(death) = &report.death { p.answer { b { (printable(&death.explanation)) } } }
            h1 class=(label(&verdict)) { (printable(&headline)) }
            p.dim {
                (printable(&sentences::subject(report))) " · job " (printable(&report.job_id))
                @if let Some(point) = report.timeline.last() { " · " (units::date(point.unix_seconds)) }
            }
            (below_headline(report))
        }
    }
}

/// The answer comes first.
fn below_headline(report: &Report) -> Markup {
    html! {
        @if let Some(answer) = &report.answer {
            div.answer {
                @if let Some(holder) = report.holders.first() {
                    p { "Held by " b { (printable(&holder.path)) } ", " (printable(&sentences::holder(holder, report))) "." }
                }
                @for (verb, line) in sentences::lines_of(answer) {
                    p { (verb) " " code { (finding::location(&line.site)) } }
                    @if let Some(source) = &line.source { pre { (printable(source)) } }
                }
                p { b { "Fix:" } " " (printable(&answer.fix)) }
            }
        }
        (paragraphs(sentences::situation(report)))
    }
}

fn holders(report: &Report) -> Markup {
    html! {
        @for holder in &report.holders {
            p { code.holder { (printable(&holder.path)) } ", " (printable(&sentences::holder(holder, report))) "." }
        }
        (paragraphs(&report.holders_note))
        (paragraphs(sentences::growing_types(report)))
    }
}

fn findings(found: &Section) -> Markup {
    let body = html! {
        p.dim { (found.heading()) }
        @for (index, finding) in found.findings.iter().enumerate() {
            @let share = found.percent([finding]);
            @let site = finding.site.as_ref().map(ToString::to_string).unwrap_or_default();
            details.finding open[index < OPEN_FINDINGS] {
                summary {
                    span.share style={ "--share:" (share) "%" } { (share) "%" }
                    span.rate { (found.amount(finding)) }
                    span.title { (printable(&finding.title)) }
                    code { (printable(site.rsplit('/').next().unwrap_or_default())) }
                }
                (particulars(finding, found.report))
            }
        }
    };
    section(found.title, body)
}

fn particulars(found: &Finding, report: &Report) -> Markup {
    let place = finding::place(found);
    let stack = found
        .stacks
        .first()
        .map(|stack| finding::stack_lines(stack, found.site.as_ref(), false))
        .unwrap_or_default();
    html! {
        p { code { (printable(&place)) } }
        @if let Some(source) = &found.source { pre { (printable(source)) } }
        p.dim.stack {
            @for (index, line) in stack.iter().enumerate() {
                @if index > 0 { br; }
                (printable(line))
            }
        }
        p.dim { (printable(&finding::evidence(found, report).join("; "))) }
        p { b { "Fix:" } " " (printable(&found.advice)) }
    }
}
