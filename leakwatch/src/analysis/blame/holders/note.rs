//! Says what it means that no holder was found, or that the collector is off.

use crate::report::{Kind, Origin, Report, TypeGrowth};

pub fn note(report: &Report, any_grows: bool, has_compared_all: bool) -> Option<String> {
    let is_off = report
        .python_heaps
        .iter()
        .any(|heap| heap.collector_enabled == Some(false));
    let types = || {
        report
            .python_heaps
            .iter()
            .flat_map(|heap| &heap.growing_types)
    };
    let is_unreached =
        |growth: &&TypeGrowth| growth.unreached_per_second > growth.objects_per_second / 2.0;
    let unreached: Vec<_> = types()
        .filter(is_unreached)
        .take(3)
        .map(|growth| growth.name.as_str())
        .collect();
    let first = report.leading_findings().first();
    let opening = if !has_compared_all {
        "No variable of your own code explains this. There was no time to compare the libraries' objects: raise --for."
    } else if any_grows {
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
        Some((Kind::CopyOnWrite | Kind::Threads | Kind::Processes | Kind::SharedMemory | Kind::Cache, _)) if !is_off => String::new(),
        _ if !unreached.is_empty() => {
            format!(
                "Objects that no variable leads to pile up ({}): native code holds them, or they are cycles that are not collected yet.",
                unreached.join(", ")
            )
        }
        Some((_, Some(Origin::AutogradGraph)) | (Kind::Tensors, _)) => {
            "No variable was seen to keep these tensors: look for a running sum such as `total += loss`, or a hook."
                .into()
        }
        _ if !any_grows && types().next().is_some() => {
            "Objects pile up all the same, so they may be chained to one another.".into()
        }
        _ => "Native code holds the memory, or an object whose size could not be read.".into(),
    };
    let off = (is_off && unreached.is_empty()).then_some("The garbage collector is disabled.");
    let parts = [
        report.holders.is_empty().then_some(opening),
        Some(&*reading).filter(|text| !text.is_empty()),
        off,
    ];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
}
