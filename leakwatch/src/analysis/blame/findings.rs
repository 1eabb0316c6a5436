//! Gathers contributions that share a kind and a site into findings.

use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

use super::diagnosis;
use crate::analysis::autograd;
use crate::analysis::contribution::Contribution;
use crate::analysis::evidence::blocks::Survivor;
use crate::analysis::site::{Names, site_of};
use crate::observation::{Pid, Seconds};
use crate::report::{Evidence, Finding, Frame, Kind, Origin, Site, Stack};

const MAX_FINDINGS: usize = 24;
const MAX_STACKS: usize = 8;
/// Smaller shares of the growth are sampling noise, and are left as unexplained.
const MIN_SHARE: f64 = 0.005;

/// Largest first. `growth` is the job's, from the kernel's counters: findings never add up to more.
pub fn gather(
    mut contributions: Vec<Contribution>,
    survivors: &[Survivor],
    names: &Names,
    growth: f64,
    seconds: Seconds,
) -> Vec<Finding> {
    // Without a stack, a sample explains nothing, unless a pile of threads does.
    contributions.retain(|contribution| {
        contribution.stack.is_some()
            || contribution.evidence == Evidence::Counters
            || contribution.kind == Kind::Threads
    });
    let scale = (growth
        / contributions
            .iter()
            .map(|contribution| contribution.rate)
            .sum::<f64>())
    .min(1.0);
    let mut groups: BTreeMap<(Kind, Option<&Site>), Vec<Contribution>> = BTreeMap::new();
    for mut contribution in contributions {
        contribution.scale(scale);
        groups
            .entry((contribution.kind, site_of(names, contribution.stack)))
            .or_default()
            .push(contribution);
    }
    groups.retain(|_, contributions| total(&*contributions) >= (growth * MIN_SHARE).max(1.0));
    let graph_sites = diagnosis::sites_that_keep_graph_nodes(survivors, names);
    let build = |((kind, site), contributions): ((Kind, Option<&Site>), Vec<Contribution>)| {
        let keeps_graph = site.is_some_and(|site| graph_sites.contains(site));
        finding(kind, site, &contributions, keeps_graph, names, seconds)
    };
    let mut findings: Vec<_> = groups.into_iter().map(build).collect();
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.bytes_per_second));
    findings.truncate(MAX_FINDINGS);
    findings
}

fn total<'a>(contributions: impl IntoIterator<Item = &'a Contribution>) -> f64 {
    contributions
        .into_iter()
        .map(|contribution| contribution.rate)
        .sum()
}

/// The value that most of the bytes have.
fn prevailing<T: Ord>(
    contributions: &[Contribution],
    value: impl Fn(&Contribution) -> Option<T>,
) -> Option<T> {
    let mut rates: BTreeMap<T, f64> = BTreeMap::new();
    for (value, contribution) in contributions
        .iter()
        .filter_map(|contribution| Some((value(contribution)?, contribution)))
    {
        *rates.entry(value).or_default() += contribution.rate;
    }
    rates
        .into_iter()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(value, _)| value)
}

/// Known if the size of most of the bytes' blocks is.
fn blocks_per_second<'a>(
    contributions: impl IntoIterator<Item = &'a Contribution> + Copy,
) -> Option<f64> {
    let blocks = |contribution: &Contribution| {
        contribution.blocks_per_second.or(Some(
            contribution.rate / contribution.block_bytes?.max(1) as f64,
        ))
    };
    let known = total(
        contributions
            .into_iter()
            .filter(|contribution| blocks(contribution).is_some()),
    );
    (known > total(contributions) / 2.0).then(|| contributions.into_iter().filter_map(blocks).sum())
}

/// Without those that add a tenth or less of what the largest does, as a healthy rank beside a leaking one may.
fn main_pids(contributions: &[Contribution]) -> Vec<Pid> {
    let mut rates: BTreeMap<Pid, f64> = BTreeMap::new();
    for contribution in contributions {
        *rates.entry(contribution.pid).or_default() += contribution.rate;
    }
    let largest = rates.values().copied().fold(0.0, f64::max);
    rates
        .into_iter()
        .filter(|(_, rate)| *rate >= largest / 10.0)
        .map(|(pid, _)| pid)
        .collect()
}

fn finding(
    kind: Kind,
    site: Option<&Site>,
    contributions: &[Contribution],
    keeps_graph: bool,
    names: &Names,
    seconds: Seconds,
) -> Finding {
    let rate = total(contributions);
    let origin = prevailing(contributions, |contribution| {
        Some(diagnosis::origin(names.get(&contribution.stack?)?))
    });
    let node = prevailing(contributions, |found| {
        Some(autograd::backward_node(&names.get(&found.stack?)?.frames))
    });
    let is_torch = matches!(origin, Some(Origin::TensorStorage | Origin::TensorObjects));
    let fragmentation = contributions
        .iter()
        .find_map(|contribution| contribution.fragmentation.as_ref());
    let mut finding = Finding {
        kind,
        pids: main_pids(contributions),
        bytes: (rate * seconds) as u64,
        bytes_per_second: rate as u64,
        blocks_per_second: blocks_per_second(contributions)
            .map(|blocks| (blocks * 100.0).round() / 100.0),
        samples: contributions
            .iter()
            .map(|contribution| contribution.samples)
            .sum(),
        evidence: prevailing(contributions, |contribution| Some(contribution.evidence))
            .unwrap_or(contributions[0].evidence),
        site: site.cloned(),
        confirmed: site
            .map(|_| total(contributions.iter().filter(|part| !part.may_be_reused)) >= rate / 3.0),
        library_function: prevailing(contributions, |contribution| {
            names
                .get(&contribution.stack?)?
                .library_function()?
                .function
                .clone()
        }),
        module_path: prevailing(contributions, |contribution| {
            Some(&names.get(&contribution.stack?)?.module_path)
        })
        .and_then(Clone::clone),
        source: None,
        title: String::new(),
        origin: if keeps_graph && is_torch {
            Some(Origin::AutogradGraph)
        } else {
            origin
        }
        .filter(|_| kind == Kind::Heap),
        backward_node: node.flatten().map(str::to_owned),
        block_bytes: prevailing(contributions, |contribution| contribution.block_bytes)
            .or(fragmentation.and_then(|found| found.temporary_bytes)),
        pinned_by: fragmentation.and_then(|found| found.pinned_by.clone()),
        heap: fragmentation.map(|found| found.heap),
        shared: contributions
            .iter()
            .find_map(|contribution| contribution.shared.as_deref())
            .cloned(),
        started_per_second: contributions
            .iter()
            .find_map(|contribution| contribution.started_per_second),
        stacks: stacks(contributions, names, seconds),
        advice: String::new(),
    };
    (finding.title, finding.advice) = diagnosis::describe(&finding);
    finding
}

fn stacks(contributions: &[Contribution], names: &Names, seconds: Seconds) -> Vec<Stack> {
    let mut by_stack: FxHashMap<_, Vec<&Contribution>> = FxHashMap::default();
    for contribution in contributions {
        by_stack
            .entry(contribution.stack)
            .or_default()
            .push(contribution);
    }
    let mut heaviest: Vec<_> = by_stack
        .into_iter()
        .filter_map(|(id, contributions)| Some((names.get(&id?)?, contributions)))
        .collect();
    heaviest.sort_by(|a, b| total(b.1.iter().copied()).total_cmp(&total(a.1.iter().copied())));
    let stack =
        |(named, contributions): (&crate::analysis::site::NamedStack, Vec<&Contribution>)| {
            let contributions: Vec<Contribution> = contributions.into_iter().cloned().collect();
            Stack {
                bytes: (total(&contributions) * seconds) as u64,
                blocks: blocks_per_second(&contributions)
                    .map(|blocks| (blocks * seconds).round() as u64),
                truncated: named.truncated,
                searched: named.searched,
                frames: named
                    .frames
                    .iter()
                    .map(|frame| Frame::clone(frame))
                    .collect(),
            }
        };
    heaviest.into_iter().take(MAX_STACKS).map(stack).collect()
}
