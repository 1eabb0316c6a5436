//! Gathers portions that share a kind and a site into findings.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::attribution::Portion;
use super::blocks::Survivor;
use super::diagnosis;
use super::site::{Names, site_of};
use crate::observation::Seconds;
use crate::report::{Evidence, Finding, Frame, Kind, Origin, Site, Stack};

const MAX_FINDINGS: usize = 24;
const MAX_STACKS: usize = 8;
/// Smaller shares of the growth are sampling noise, and are left as unexplained.
const MIN_SHARE: f64 = 0.005;

/// Largest first. `growth` is the job's, from the kernel's counters: findings never add up to more.
pub fn gather(
    mut portions: Vec<Portion>,
    survivors: &[Survivor],
    names: &Names,
    growth: f64,
    seconds: Seconds,
) -> Vec<Finding> {
    // Without a stack, a sample explains nothing, unless a pile of threads does.
    portions.retain(|portion| {
        portion.stack.is_some() || portion.evidence == Evidence::Counters || portion.kind == Kind::Threads
    });
    let scale = (growth / portions.iter().map(|portion| portion.rate).sum::<f64>()).min(1.0);
    let mut groups: BTreeMap<(Kind, Option<&Site>), Vec<Portion>> = BTreeMap::new();
    for mut portion in portions {
        portion.scale(scale);
        groups.entry((portion.kind, site_of(names, portion.stack))).or_default().push(portion);
    }
    groups.retain(|_, portions| total(&*portions) >= (growth * MIN_SHARE).max(1.0));
    let graph_sites = diagnosis::sites_that_keep_graph_nodes(survivors, names);
    let build = |((kind, site), portions): ((Kind, Option<&Site>), Vec<Portion>)| {
        let keeps_graph = site.is_some_and(|site| graph_sites.contains(site));
        finding(kind, site, &portions, keeps_graph, names, seconds)
    };
    let mut findings: Vec<_> = groups.into_iter().map(build).collect();
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.bytes_per_second));
    findings.truncate(MAX_FINDINGS);
    findings
}

fn total<'a>(portions: impl IntoIterator<Item = &'a Portion>) -> f64 {
    portions.into_iter().map(|portion| portion.rate).sum()
}

/// The value that most of the bytes have.
fn prevailing<T: Ord>(portions: &[Portion], value: impl Fn(&Portion) -> Option<T>) -> Option<T> {
    let mut rates: BTreeMap<T, f64> = BTreeMap::new();
    for (value, portion) in portions.iter().filter_map(|portion| Some((value(portion)?, portion))) {
        *rates.entry(value).or_default() += portion.rate;
    }
    rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(value, _)| value)
}

/// Known if the size of most of the bytes' blocks is.
fn blocks_per_second<'a>(portions: impl IntoIterator<Item = &'a Portion> + Copy) -> Option<f64> {
    let blocks =
        |portion: &Portion| portion.blocks_per_second.or(Some(portion.rate / portion.block_bytes?.max(1) as f64));
    let known = total(portions.into_iter().filter(|portion| blocks(portion).is_some()));
    (known > total(portions) / 2.0).then(|| portions.into_iter().filter_map(blocks).sum())
}

fn finding(
    kind: Kind,
    site: Option<&Site>,
    portions: &[Portion],
    keeps_graph: bool,
    names: &Names,
    seconds: Seconds,
) -> Finding {
    let rate = total(portions);
    let origin = prevailing(portions, |portion| Some(diagnosis::origin(names.get(&portion.stack?)?)));
    let is_torch = matches!(origin, Some(Origin::TensorStorage | Origin::TensorObjects));
    let fragmentation = portions.iter().find_map(|portion| portion.fragmentation.as_ref());
    let mut finding = Finding {
        kind,
        pids: Vec::from_iter(portions.iter().map(|portion| portion.pid).collect::<BTreeSet<_>>()),
        bytes: (rate * seconds) as u64,
        bytes_per_second: rate as u64,
        blocks_per_second: blocks_per_second(portions).map(|blocks| (blocks * 100.0).round() / 100.0),
        samples: portions.iter().map(|portion| portion.samples).sum(),
        evidence: prevailing(portions, |portion| Some(portion.evidence)).unwrap_or(portions[0].evidence),
        site: site.cloned(),
        source: None,
        title: String::new(),
        origin: if keeps_graph && is_torch { Some(Origin::AutogradGraph) } else { origin }
            .filter(|_| kind == Kind::Heap),
        block_bytes: prevailing(portions, |portion| portion.block_bytes)
            .or(fragmentation.and_then(|found| found.temporary_bytes)),
        pinned_by: fragmentation.and_then(|found| found.pinned_by.clone()),
        heap: fragmentation.map(|found| found.heap),
        shared: portions.iter().find_map(|portion| portion.shared.as_deref()).cloned(),
        started_per_second: portions.iter().find_map(|portion| portion.started_per_second),
        stacks: stacks(portions, names, seconds),
        advice: String::new(),
    };
    (finding.title, finding.advice) = diagnosis::describe(&finding);
    finding
}

fn stacks(portions: &[Portion], names: &Names, seconds: Seconds) -> Vec<Stack> {
    let mut by_stack: HashMap<_, Vec<&Portion>> = HashMap::new();
    for portion in portions {
        by_stack.entry(portion.stack).or_default().push(portion);
    }
    let mut heaviest: Vec<_> =
        by_stack.into_iter().filter_map(|(id, portions)| Some((names.get(&id?)?, portions))).collect();
    heaviest.sort_by(|a, b| total(b.1.iter().copied()).total_cmp(&total(a.1.iter().copied())));
    let stack = |(named, portions): (&super::site::NamedStack, Vec<&Portion>)| {
        let portions: Vec<Portion> = portions.into_iter().cloned().collect();
        Stack {
            bytes: (total(&portions) * seconds) as u64,
            blocks: blocks_per_second(&portions).map(|blocks| (blocks * seconds).round() as u64),
            truncated: named.truncated,
            searched: named.searched,
            frames: named.frames.iter().map(|frame| Frame::clone(frame)).collect(),
        }
    };
    heaviest.into_iter().take(MAX_STACKS).map(stack).collect()
}
