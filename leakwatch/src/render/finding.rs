//! One finding as text.

use std::fmt::Write;

use super::section::Section;
use super::{Style, count, pids, printable, wrap};
use crate::analysis::site::is_plumbing;
use crate::report::{Evidence, Finding, Frame, Kind, Language, Report, Site, Stack};
use crate::units;

const INDENT: &str = "      ";
const MAX_CALLERS: usize = 3;

fn heading(finding: &Finding, section: &Section) -> String {
    format!(
        "{:>3}%  {}",
        section.percent([finding]),
        section.amount(finding)
    )
}

pub fn location(site: &Site) -> String {
    let function = site
        .function
        .as_ref()
        .filter(|_| site.file.is_some())
        .map(|function| format!(" in {function}"));
    printable(&format!("{site}{}", function.unwrap_or_default()))
}

/// Follows a site that only first touch speaks for.
pub fn caveat(finding: &Finding) -> &'static str {
    if finding.confirmed == Some(false) {
        " (unconfirmed)"
    } else {
        ""
    }
}

pub fn place(finding: &Finding) -> String {
    finding
        .site
        .as_ref()
        .map_or("(no line is known)".into(), |site| {
            location(site) + caveat(finding)
        })
}

pub fn brief(out: &mut String, finding: &Finding, section: &Section, style: Style) {
    if out
        .lines()
        .next_back()
        .is_none_or(|line| line.get(3..4) != Some("%"))
    {
        out.push('\n');
    }
    let site = finding
        .site
        .as_ref()
        .map(|site| printable(site.to_string().rsplit('/').next().unwrap_or_default()));
    let site = site
        .map(|site| format!("  {}", style.bold(&site)))
        .unwrap_or_default();
    let _ = writeln!(
        out,
        "{}  {}{site}{}",
        heading(finding, section),
        finding.title,
        caveat(finding)
    );
}

pub fn detailed(
    out: &mut String,
    finding: &Finding,
    section: &Section,
    with_advice: bool,
    style: Style,
) {
    let _ = writeln!(
        out,
        "{}",
        style.bold(&format!("{}  {}", heading(finding, section), finding.title))
    );
    let _ = writeln!(out, "{INDENT}{}", style.paint("1;36", &place(finding)));
    if let Some(source) = &finding.source {
        let _ = writeln!(out, "{INDENT}    {}", printable(source));
    }
    for line in finding
        .stacks
        .first()
        .map(|stack| stack_lines(stack, finding.site.as_ref(), style.full))
        .unwrap_or_default()
    {
        let _ = writeln!(out, "{INDENT}{}", style.dim(&printable(&line)));
    }
    wrap(out, INDENT, &evidence(finding, section.report).join("; "));
    if with_advice {
        wrap(out, &format!("{INDENT}Fix: "), &finding.advice);
    }
}

pub fn function(frame: &Frame) -> String {
    let name = frame
        .function
        .clone()
        .unwrap_or_else(|| format!("{:#x}", frame.offset.unwrap_or(0)));
    // Template arguments can run to kilobytes.
    name.split_once('<')
        .filter(|_| frame.language == Language::Native && name.len() > 60)
        .map_or(name.clone(), |(head, _)| format!("{head}<…>"))
}

fn describe(frame: &Frame) -> String {
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => {
            format!(
                "{}:{line} in {}",
                file.rsplit('/').next().unwrap_or(file),
                function(frame)
            )
        }
        (_, _, Some(module)) => format!("{} in {module}", function(frame)),
        _ => function(frame),
    }
}

/// What the site called, in a line, and then its callers, with library frames folded.
pub fn stack_lines(stack: &Stack, site: Option<&Site>, full: bool) -> Vec<String> {
    let cut = stack
        .truncated
        .then(|| "(the stack is cut here)".to_owned());
    let cut = cut.into_iter().chain(stack.searched.then(|| {
        "(found by searching the stack: the innermost code has no unwind tables)".to_owned()
    }));
    if full {
        return stack
            .frames
            .iter()
            .map(|frame| format!("at {}", describe(frame)))
            .chain(cut)
            .collect();
    }
    let is_site = |frame: &Frame| site.is_some_and(|site| site.is_at(frame));
    let (inner, outer) = stack
        .frames
        .split_at(stack.frames.iter().position(is_site).unwrap_or(0));
    let mut lines = Vec::new();
    if let Some(frame) = inner
        .iter()
        .find(|frame| !is_plumbing(frame))
        .or(inner.iter().rfind(|frame| frame.function.is_some()))
    {
        let folded = (inner.len() > 2).then(|| format!(" ({} library frames)", inner.len()));
        lines.push(format!(
            "via {}{}",
            describe(frame),
            folded.unwrap_or_default()
        ));
    }
    let is_users = |frame: &Frame| frame.user_code && frame.function.as_deref() != Some("_start");
    let has_user_code = outer.iter().any(is_users);
    let mut callers: Vec<_> = outer
        .iter()
        .skip(1)
        .filter(|frame| {
            if has_user_code {
                is_users(frame)
            } else {
                !is_plumbing(frame)
            }
        })
        .map(describe)
        .collect();
    callers.dedup();
    let more = callers.len().saturating_sub(MAX_CALLERS);
    lines.extend(
        callers
            .into_iter()
            .take(MAX_CALLERS)
            .map(|caller| format!("called from {caller}")),
    );
    if let Some(last) = lines.last_mut().filter(|_| more > 0) {
        let _ = write!(last, " (and {more} more)");
    }
    lines.into_iter().chain(cut).collect()
}

pub fn evidence(finding: &Finding, report: &Report) -> Vec<String> {
    let size = |bytes: u64| units::bytes(bytes as f64);
    let noun = match finding.kind {
        Kind::SharedMemory => "segments",
        Kind::PythonObjects => "objects",
        Kind::Mmap => "mappings",
        Kind::Tensors => "tensors",
        _ => "blocks",
    };
    let mut parts = Vec::new();
    parts.extend(
        finding
            .backward_node
            .as_ref()
            .map(|node| format!("made in the backward pass by {}", printable(node))),
    );
    if let Some((blocks, bytes)) = finding.blocks_per_second.zip(finding.block_bytes) {
        let in_all = (finding.kind == Kind::Tensors && finding.bytes_per_second > 0).then(|| {
            format!(
                " ({:.0} while observed)",
                blocks * finding.bytes as f64 / finding.bytes_per_second as f64
            )
        });
        parts.push(format!(
            "{} {noun} a second{}, most bytes in those of {}",
            units::number(blocks),
            in_all.unwrap_or_default(),
            size(bytes)
        ));
    }
    parts.extend(
        finding
            .library_function
            .as_ref()
            .map(|function| format!("allocated by {function}")),
    );
    parts.extend(
        finding
            .module_path
            .as_ref()
            .map(|path| format!("in the module {path}")),
    );
    if finding.confirmed == Some(false) {
        parts.push("this line touched the pages first, but may only have made temporaries".into());
    }
    if let Some(started) = finding.started_per_second {
        parts.push(format!("{} more a second", units::number(started)));
    }
    if let Some(heap) = &finding.heap {
        let (live, resident) = (
            units::rate(heap.live_bytes_per_second as f64),
            units::rate(heap.resident_bytes_per_second as f64),
        );
        parts.push(format!(
            "{} live (gaining {live}) in {} resident (gaining {resident})",
            size(heap.live_bytes),
            size(heap.resident_bytes)
        ));
    }
    parts.extend(
        finding
            .pinned_by
            .as_ref()
            .map(|site| format!("pinned by {}", location(site))),
    );
    if let Some(shared) = &finding.shared {
        parts.push(format!(
            "{} and {}",
            count(shared.segments as usize, "new segment", "new segments"),
            count(shared.descriptors as usize, "descriptor", "descriptors")
        ));
        parts.extend(shared.creator.as_ref().map(|site| {
            format!(
                "created by {} at {}",
                pids(&shared.creator_pids, report),
                location(site)
            )
        }));
        parts.extend(
            (!shared.holder_pids.is_empty())
                .then(|| format!("held by {}", pids(&shared.holder_pids, report))),
        );
        parts.extend(
            shared
                .orphaned_paths
                .first()
                .map(|path| format!("{} mapped by no process, such as {path}", shared.orphaned)),
        );
    }
    if finding.pids != [report.pid] || finding.kind == Kind::CopyOnWrite {
        parts.push(format!("in {}", pids(&finding.pids, report)));
    }
    let is_of_peak = report
        .peak
        .iter()
        .flat_map(|peak| &peak.findings)
        .any(|other| std::ptr::eq(other, finding));
    let method = match finding.evidence {
        _ if is_of_peak => "stacks of the flight recorder",
        Evidence::Malloc => "traced malloc calls",
        Evidence::FirstTouch => "first touches of pages",
        Evidence::Mapping => "pages of its mappings",
        Evidence::GpuAllocator => "traced calls of the GPU's allocator",
        Evidence::Counters => return [parts, vec!["from counters, not samples".into()]].concat(),
    };
    parts.push(format!("from {} {method}", finding.samples));
    parts
}
