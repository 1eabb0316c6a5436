//! Which variables keep what the job gains.

mod growers;
mod ledger;
mod note;
mod probes;
mod ranking;
mod rise;
#[cfg(test)]
mod tests;
mod track;
mod type_counts;

use std::collections::BTreeMap;

use self::growers::Certainty;
pub use self::ledger::HolderLedger;
use self::ranking::Ranked;
use crate::observation::{Pid, RowKey};
use crate::report::{Holder, Report};

/// Returns the holders' keys, in their order.
pub fn add_holders(report: &mut Report, ledgers: &BTreeMap<Pid, HolderLedger>) -> Vec<RowKey> {
    let compared = || ledgers.iter().filter(|(_, ledger)| ledger.scans >= 2);
    if compared().next().is_none() {
        return Vec::new();
    }
    report.python_heaps = compared()
        .map(|(pid, ledger)| ledger.summary(*pid))
        .collect();
    let growth = [
        report.growth_bytes_per_second,
        report
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.growth_bytes_per_second),
    ];
    let growth = growth
        .into_iter()
        .flatten()
        .map(|rate| rate.max(0) as f64)
        .sum::<f64>();
    let growers: Vec<_> = compared()
        .flat_map(|(pid, ledger)| ledger.growers().into_iter().map(|grower| (*pid, grower)))
        .collect();
    let any_grows = growers
        .iter()
        .any(|(_, grower)| grower.certainty == Certainty::Steady);
    let ranked = ranking::rank(growers, growth, &report.findings);
    report.holders = ranked.iter().map(holder).collect();
    let has_compared_all = compared().all(|(_, ledger)| ledger.whole_scans >= 2);
    report.holders_note = note::note(report, any_grows, has_compared_all);
    ranked.iter().map(|holder| holder.grower.key).collect()
}

fn holder(
    Ranked {
        pid,
        grower,
        bytes_per_second,
    }: &Ranked,
) -> Holder {
    let row = &grower.track.row;
    Holder {
        pid: *pid,
        path: row.path.clone(),
        container: row.type_name.clone(),
        containers: if grower.is_container {
            row.containers
        } else {
            row.objects
        },
        items: row.items,
        items_per_second: (grower.items_per_second() * 1000.0).round() / 1000.0,
        item_type: row.item_type.clone(),
        readable_bytes_per_second: grower.bytes_per_second() as u64,
        retained_bytes: Some(grower.retained_bytes()),
        bytes_per_second: Some(*bytes_per_second as u64),
        payload: grower.payload(),
        kept_at: Vec::new(),
    }
}
