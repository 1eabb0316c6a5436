//! Makes one story of the holders, the lines that store into them and the lines that allocate.

use std::collections::{BTreeMap, BTreeSet};

use super::held::HeldSamples;
use crate::analysis::evidence::names::NameLedger;
use crate::analysis::evidence::stores::StoreLedger;
use crate::observation::{Pid, RowKey};
use crate::report::{Answer, Finding, Holder, Kind, Origin, Payload, Report, Site, Verdict};

const MAX_KEEPING_LINES: usize = 4;
/// With no holder to speak for it, a finding other than the largest must have this share of the growth.
const MIN_SHARE: f64 = 0.25;

pub struct Evidence<'a> {
    pub names: &'a NameLedger,
    pub stores: &'a StoreLedger,
    pub held: &'a BTreeMap<(Pid, RowKey), HeldSamples>,
}

impl Evidence<'_> {
    /// `keys` are those of the report's holders.
    pub fn add_to(&self, report: &mut Report, keys: &[RowKey]) {
        let mut sites_of_holders = Vec::new();
        for (holder, key) in report.holders.iter_mut().zip(keys) {
            let keepers = self.stores.keepers(holder.pid, *key, &self.names.stacks);
            let held = self.held.get(&(holder.pid, *key));
            let sites = held.map(|held| held.sites(holder.payload, &keepers, &self.names.stacks));
            sites_of_holders.push(sites.unwrap_or_default());
            holder.kept_at = keepers
                .into_iter()
                .take(MAX_KEEPING_LINES)
                .map(|site| self.names.line(site))
                .collect();
        }
        let gpu = report.gpu.iter_mut().flat_map(|gpu| &mut gpu.findings);
        for finding in report.findings.iter_mut().chain(gpu) {
            let Some(site) = &finding.site else { continue };
            if sites_of_holders
                .iter()
                .any(|sites| sites.confirmed.contains(site))
            {
                finding.confirmed = Some(true);
            }
        }
        report.answer = self.answer(
            report,
            &sites_of_holders.into_iter().next().unwrap_or_default().all,
        );
        let gpu = report.gpu.iter_mut().flat_map(|gpu| &mut gpu.findings);
        for finding in report.findings.iter_mut().chain(gpu) {
            self.names.add_source_to(finding);
        }
    }

    /// A library's own bookkeeping, with none of the user's code below it, is no line to change.
    fn is_users(&self, site: &Site) -> bool {
        let mut frames = self.names.stacks.values().flat_map(|stack| &stack.frames);
        frames.any(|frame| frame.user_code && site.is_at(frame))
    }

    fn answer(&self, report: &Report, sites_of_holder: &BTreeSet<Site>) -> Option<Answer> {
        if !report.is_growing() {
            return None;
        }
        let holder = report.holders.first();
        let findings = findings_beside(holder, report);
        let largest = findings.first();
        let growth: u64 = findings
            .iter()
            .map(|finding| finding.bytes_per_second)
            .sum();
        // The line that stores also allocates the container's own table, which is not the story.
        let rates = holder
            .and_then(|holder| holder.bytes_per_second)
            .into_iter();
        let scale = rates
            .chain(largest.map(|finding| finding.bytes_per_second))
            .min()
            .unwrap_or(0);
        let is_holders = |finding: &&Finding| {
            finding.bytes_per_second as f64 >= MIN_SHARE * scale as f64
                && finding
                    .site
                    .as_ref()
                    .is_some_and(|site| sites_of_holder.contains(site))
        };
        let is_large = |finding: &&Finding| {
            largest.is_some_and(|largest| std::ptr::eq(largest, *finding))
                || finding.bytes_per_second as f64 >= MIN_SHARE * growth as f64
        };
        // Fragmentation's site is a temporary, and none of the holder's blocks.
        let is_kept = |finding: &&Finding| holder.is_none() || finding.kind != Kind::Fragmentation;
        let confirmed = || {
            findings
                .iter()
                .filter(|finding| finding.confirmed == Some(true))
                .filter(is_kept)
        };
        let finding = confirmed()
            .find(is_holders)
            .or_else(|| confirmed().find(is_large));
        let fix = match (
            holder.and_then(|holder| fix_for(holder, largest)),
            finding.or(largest),
        ) {
            (Some(fix), _) => fix.to_owned(),
            (None, Some(finding)) => finding.advice.clone(),
            (None, None) => BOUND.to_owned(),
        };
        Some(Answer {
            pid: holder
                .map(|holder| holder.pid)
                .or_else(|| finding?.pids.first().copied())?,
            holder: holder.map(|holder| holder.path.clone()),
            bytes_per_second: match holder {
                Some(holder) => holder.bytes_per_second,
                None => finding.map(|finding| finding.bytes_per_second),
            },
            kept_at: holder.and_then(|holder| {
                holder
                    .kept_at
                    .iter()
                    .find(|line| self.is_users(&line.site))
                    .cloned()
            }),
            allocated_at: finding
                .and_then(|finding| finding.site.as_ref())
                .map(|site| self.names.line(site)),
            fix,
        })
    }
}

/// Those of the memory that the holder lies in. Where host and GPU both grow, only its rate tells which that is.
fn findings_beside<'a>(holder: Option<&Holder>, report: &'a Report) -> &'a [Finding] {
    let gpu = report
        .growing_gpu()
        .filter(|_| report.verdict == Verdict::Growing);
    let Some((holder, gpu)) = holder.zip(gpu) else {
        return report.leading_findings();
    };
    let fits = |growth: Option<i64>| {
        let share = holder.bytes_per_second.unwrap_or(0) as f64 / growth.unwrap_or(0) as f64;
        (0.5..=2.0).contains(&share)
    };
    match (
        fits(report.growth_bytes_per_second),
        fits(gpu.growth_bytes_per_second),
    ) {
        (true, false) => &report.findings,
        (false, true) => &gpu.findings,
        _ => &[],
    }
}

const BOUND: &str = "Remove entries when you are done with them, or put a bound on it: deque(maxlen=…), lru_cache(maxsize=…).";

/// `None` where the kind of memory says more than the holder does.
fn fix_for(holder: &Holder, largest: Option<&Finding>) -> Option<&'static str> {
    use Kind::{CopyOnWrite, Fragmentation, Processes, SharedMemory, Threads};
    let keeps_graph = largest.is_some_and(|finding| finding.origin == Some(Origin::AutogradGraph));
    Some(
        match (holder.payload, largest.map(|finding| finding.kind)) {
            _ if holder.path.ends_with(".Out") || holder.path.ends_with("._oh") => {
                "The notebook keeps every value that a cell shows. End the cell with a semicolon, or run %reset -f out."
            }
            (Some(Payload::AutogradGraph), _) => GRAPH,
            (_, Some(CopyOnWrite | Fragmentation | Processes | SharedMemory | Threads)) => {
                return None;
            }
            _ if keeps_graph => GRAPH,
            (Some(Payload::TensorViews), _) => {
                "What is stored is a view, which keeps its whole tensor. Store a .clone() of it, and bound the container."
            }
            (Some(Payload::ArrayViews), _) => {
                "What is stored is a view, which keeps its whole array. Store a .copy() of it, and bound the container."
            }
            (Some(Payload::GrowingBuffer), _) => {
                "It is added onto at each step. Keep only a bounded tail, or write it out."
            }
            (Some(Payload::FillingBuffer), _) => {
                "It was reserved at once, and takes memory as it fills. Growth ends when it is full: make it smaller if that will not fit."
            }
            (Some(Payload::Traceback), _) => {
                "The exception's traceback keeps each frame with its variables. Store str(error), or raise a new exception each time."
            }
            (Some(Payload::Tensors | Payload::Arrays), _) => {
                "Keep only the last few, write them to disk, or reduce each to the numbers that you need (.item(), .tolist())."
            }
            (Some(Payload::Objects) | None, _) => BOUND,
        },
    )
}

const GRAPH: &str = "What is stored drags its autograd graph along. Store .item() or .detach() of it, and evaluate under torch.no_grad().";
