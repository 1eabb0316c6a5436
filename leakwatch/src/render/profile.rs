//! A report's growth as weighted stacks, for flame graphs and profiles.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::finding::function;
use super::printable;
use crate::report::{Finding, Frame, Report};

pub struct Sample<'a> {
    pub finding: &'a Finding,
    pub is_gpu: bool,
    pub bytes: u64,
    pub blocks: u64,
    /// Innermost first.
    pub frames: Cow<'a, [Frame]>,
}

impl Sample<'_> {
    /// How many frames lie inside the finding's site.
    pub fn inner_frames(&self) -> usize {
        self.frames
            .iter()
            .position(|frame| {
                self.finding
                    .site
                    .as_ref()
                    .is_some_and(|site| site.is_at(frame))
            })
            .unwrap_or(0)
    }
}

/// A finding keeps only its heaviest stacks. The rest of its bytes go to its site, below the
/// callers that those stacks share.
fn remainder(finding: &Finding, listed: &[Sample]) -> Option<(u64, Vec<Frame>)> {
    let bytes = finding
        .bytes
        .saturating_sub(listed.iter().map(|sample| sample.bytes).sum());
    let from_site = || {
        listed
            .iter()
            .map(|sample| &sample.frames[sample.inner_frames()..])
    };
    let frames = match from_site().next().and_then(<[Frame]>::split_first) {
        Some((site, callers)) => {
            let shared = |other: &[Frame]| {
                callers
                    .iter()
                    .rev()
                    .zip(other.iter().rev())
                    .take_while(|(ours, theirs)| ours == theirs)
                    .count()
            };
            [
                std::slice::from_ref(site),
                &callers[callers.len() - from_site().map(shared).min().unwrap_or(0)..],
            ]
            .concat()
        }
        None => vec![Frame {
            function: Some(format!("[{}]", finding.title)),
            ..Frame::default()
        }],
    };
    (bytes > finding.bytes / 200).then_some((bytes, frames))
}

pub fn samples(report: &Report) -> Vec<Sample<'_>> {
    let mut all = Vec::new();
    for (index, finding) in report.all_findings().enumerate() {
        let is_gpu = index >= report.findings.len();
        let sample = |bytes, blocks: Option<u64>, frames| Sample {
            finding,
            is_gpu,
            bytes,
            blocks: blocks.unwrap_or(0),
            frames,
        };
        let mut listed: Vec<_> = finding
            .stacks
            .iter()
            .map(|stack| sample(stack.bytes, stack.blocks, Cow::Borrowed(&stack.frames[..])))
            .collect();
        if let Some((bytes, frames)) = remainder(finding, &listed) {
            let blocks = finding.blocks_per_second.map(|blocks| {
                (blocks * bytes as f64 / finding.bytes_per_second.max(1) as f64) as u64
            });
            listed.push(sample(bytes, blocks, Cow::Owned(frames)));
        }
        all.extend(listed);
    }
    all
}

pub fn frame_name(frame: &Frame) -> String {
    let place = match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => {
            format!(" ({}:{line})", file.rsplit('/').next().unwrap_or(file))
        }
        (_, _, Some(module)) if frame.function.is_none() => format!(" ({module})"),
        _ => String::new(),
    };
    printable(&format!("{}{place}", function(frame)))
}

/// Outermost frame first, with the bytes gained. The GPU's stacks have a root of their own.
pub fn folded(report: &Report) -> String {
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for sample in samples(report) {
        let names = sample
            .frames
            .iter()
            .rev()
            .map(|frame| frame_name(frame).replace(';', ":"));
        let path: Vec<_> = sample
            .is_gpu
            .then(|| "[GPU]".to_owned())
            .into_iter()
            .chain(names)
            .collect();
        *lines.entry(path.join(";")).or_default() += sample.bytes;
    }
    lines
        .into_iter()
        .map(|(path, bytes)| format!("{path} {bytes}\n"))
        .collect()
}
