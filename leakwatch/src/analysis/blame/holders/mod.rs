//! Which of the containers that keep growing can explain the findings.

mod ledger;

use std::collections::BTreeMap;

use self::ledger::Grower;
pub use self::ledger::HolderLedger;
use crate::observation::Pid;
use crate::report::{Holder, Kind, Origin, Report, TypeGrowth};

const MAX_HOLDERS: usize = 8;
/// Items whose whole size can be read must come to this share of the growth.
const MIN_SHARE: f64 = 0.02;
/// Smaller objects do not come from malloc, and so pin nothing in its heap.
const SMALLEST_MALLOC_BLOCK: f64 = 512.0;
const PLAIN_TYPES: [&str; 5] = ["float", "int", "bool", "str", "NoneType"];

pub fn add_holders(report: &mut Report, ledgers: &BTreeMap<Pid, HolderLedger>) {
    let compared = || ledgers.iter().filter(|(_, ledger)| ledger.scans >= 2);
    if compared().next().is_none() {
        return;
    }
    report.python_heaps = compared().map(|(pid, ledger)| ledger.summary(*pid)).collect();
    let growth = [report.growth_bytes_per_second, report.gpu.as_ref().and_then(|gpu| gpu.growth_bytes_per_second)];
    let growth = growth.into_iter().flatten().map(|rate| rate.max(0) as f64).sum::<f64>();
    let mut growers: Vec<_> =
        compared().flat_map(|(pid, ledger)| ledger.growers().map(|grower| (*pid, grower))).collect();
    let any_grows = !growers.is_empty();
    growers.retain(|(_, grower)| could_explain(grower, growth, report));

    // What no readable size accounts for goes to those whose items hide theirs, and come as often as the findings' blocks.
    let unread = (growth - growers.iter().map(|(_, grower)| grower.bytes_per_second).sum::<f64>()).max(0.0);
    let claim = |grower: &Grower| {
        grower.opacity_per_item.clamp(0.05, 8.0)
            * likeness(grower.items_per_second, report)
            * if grower.row.is_users { 1.0 } else { 0.2 }
    };
    let claims: f64 = growers.iter().map(|(_, grower)| claim(grower)).sum();
    let score = |grower: &Grower| grower.bytes_per_second + unread * claim(grower) / claims;
    growers.sort_by(|a, b| score(&b.1).total_cmp(&score(&a.1)).then(a.1.row.path.cmp(&b.1.row.path)));
    let holder = |(pid, grower): (Pid, Grower)| Holder {
        pid,
        path: grower.row.path.clone(),
        container: grower.row.container.clone(),
        containers: grower.row.containers,
        items: grower.row.items,
        items_per_second: (grower.items_per_second * 1000.0).round() / 1000.0,
        item_type: grower.row.item_type.clone(),
        readable_bytes_per_second: grower.bytes_per_second as u64,
    };
    report.holders = growers.into_iter().take(MAX_HOLDERS).map(holder).collect();
    report.holders_note = note(report, any_grows);
}

fn could_explain(grower: &Grower, growth: f64, report: &Report) -> bool {
    let has = |kinds: &[Kind]| report.findings.iter().take(3).any(|finding| kinds.contains(&finding.kind));
    let could_be_handles = !PLAIN_TYPES.contains(&grower.row.item_type.as_deref().unwrap_or_default());
    grower.bytes_per_second >= MIN_SHARE * growth
        || grower.opacity_per_item >= 0.1
        || (could_be_handles && has(&[Kind::Threads, Kind::Processes, Kind::SharedMemory]))
        || (grower.bytes_per_second / grower.items_per_second > SMALLEST_MALLOC_BLOCK && has(&[Kind::Fragmentation]))
}

/// From 0 to 1. An item may well hold many blocks, but hardly a part of one.
fn likeness(items_per_second: f64, report: &Report) -> f64 {
    let rates =
        report.all_findings().take(5).filter_map(|finding| finding.started_per_second.or(finding.blocks_per_second));
    let of = |blocks: f64| {
        if blocks >= items_per_second {
            (items_per_second / blocks).powf(0.25)
        } else {
            (blocks / items_per_second).powi(2)
        }
    };
    rates.map(of).reduce(f64::max).unwrap_or(1.0).max(1e-6)
}

fn note(report: &Report, any_grows: bool) -> Option<String> {
    let is_off = report.python_heaps.iter().any(|heap| heap.collector_enabled == Some(false));
    let types = || report.python_heaps.iter().flat_map(|heap| &heap.growing_types);
    let is_unreached = |growth: &&TypeGrowth| growth.unreached_per_second > growth.objects_per_second / 2.0;
    let unreached: Vec<_> = types().filter(is_unreached).take(3).map(|growth| growth.name.as_str()).collect();
    let first = report.all_findings().next();
    let opening = if any_grows {
        "No Python container that grows holds enough to explain this."
    } else {
        "No Python container grows."
    };
    let reading = match first.map(|finding| (finding.kind, finding.origin)) {
        _ if is_off && !unreached.is_empty() => {
            let listed = unreached.join(", ");
            format!(
                "Objects that no variable leads to pile up ({listed}), and the garbage collector is disabled: call gc.enable(), or break their cycles."
            )
        }
        _ if !report.holders.is_empty() => return is_off.then(|| "The garbage collector is disabled.".into()),
        Some((Kind::CopyOnWrite | Kind::Threads | Kind::Processes | Kind::SharedMemory, _)) if !is_off => String::new(),
        _ if !unreached.is_empty() => {
            format!(
                "Objects that no variable leads to pile up ({}): native code holds them, or they are cycles that are not collected yet.",
                unreached.join(", ")
            )
        }
        Some((_, Some(Origin::AutogradGraph)) | (Kind::Tensors, _)) => {
            "One tensor that carries its history can hold it all: look for a running sum such as `total += loss`."
                .into()
        }
        _ if !any_grows && types().next().is_some() => {
            "Objects pile up all the same, so they may be chained to one another.".into()
        }
        _ => "The memory is in one object that gets larger, or native code holds it.".into(),
    };
    let off = (is_off && unreached.is_empty()).then_some("The garbage collector is disabled.");
    let parts = [report.holders.is_empty().then_some(opening), Some(&*reading).filter(|text| !text.is_empty()), off];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
}
