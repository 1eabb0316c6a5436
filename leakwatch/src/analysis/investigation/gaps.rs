//! What an investigation could not see, and why.

use super::state::Investigation;
use crate::observation::{Gap, GapCode, Pid, Python, listed};
use crate::report::{Payload, Report};

const FIRST_TOUCH: &str =
    "Heap growth is blamed on the line that first touched it, which can be a temporary's.";
/// Below this share of the time, a leak that comes once in a few steps can be missed.
const ENOUGH_COVERAGE: f64 = 0.8;

pub fn all(investigation: &Investigation, report: &Report) -> Vec<Gap> {
    let mut gaps: Vec<_> = investigation.gaps.iter().cloned().collect();
    gaps.extend(of_malloc(investigation));
    gaps.extend(of_python(investigation, report));
    gaps.extend(of_gpus(investigation));
    gaps
}

impl Investigation {
    pub(super) fn has_gap(&self, code: GapCode) -> bool {
        self.gaps.iter().any(|gap| gap.code == code)
    }
}

/// What the reader can do to be told more.
fn remedy(investigation: &Investigation, flags: &str) -> String {
    match investigation.setup {
        ref setup if setup.seconds.is_some() => format!("raise {flags}"),
        _ if investigation.usage.ending.is_some() => "the job ended too soon".into(),
        ref setup if setup.is_awaited => "observe for longer".into(),
        _ => "the daemon keeps trying".into(),
    }
}

fn of_malloc(investigation: &Investigation) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let refused = &investigation.untraceable;
    let is_static = investigation.has_gap(GapCode::AllocatorNotTraced);
    if !refused.is_empty() {
        let (pids, causes) = (listed(refused.keys()), listed(refused.values()));
        gaps.push(Gap::new(
            GapCode::MallocNotTraced,
            format!("malloc was not traced in pid {pids}: {causes}. {FIRST_TOUCH}"),
        ));
    } else if investigation.ledgers.blocks.windows.is_empty() && !is_static {
        let remedy = remedy(investigation, "--for or --budget");
        let message =
            format!("No malloc window fitted the time and the budget: {remedy}. {FIRST_TOUCH}");
        gaps.push(Gap::new(GapCode::NoWindows, message));
    }
    if investigation.failed_heap_walks > 0 {
        let message = "The heap is too large or too damaged to walk, so fragmentation cannot be told from blocks that are kept.";
        gaps.push(Gap::new(GapCode::HeapNotWalked, message));
    }
    gaps
}

fn of_python(investigation: &Investigation, report: &Report) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let (members, ledgers) = (
        &investigation.usage.accounting.members,
        &investigation.holders,
    );
    let with = |python| {
        investigation
            .software
            .iter()
            .filter(move |(_, software)| software.python == python)
    };
    // A program that has only just started has no interpreter yet.
    let has_lasted = |pid: &&Pid| {
        members
            .get(pid)
            .is_some_and(|member| member.series.points().len() >= 5)
    };
    let unread: Vec<_> = with(Python::Unread)
        .map(|(pid, _)| pid)
        .filter(has_lasted)
        .collect();
    if !unread.is_empty() {
        let pids = listed(unread);
        let message = format!(
            "No running interpreter was found in the Python of pid {pids}, so its stacks are native only."
        );
        gaps.push(Gap::new(GapCode::UnknownInterpreter, message));
    }
    if !report.is_growing() {
        return gaps;
    }
    if (!ledgers.is_empty() || with(Python::Running).next().is_some())
        && ledgers.values().all(|ledger| ledger.scans < 2)
    {
        let remedy = remedy(investigation, "--for");
        let message = format!(
            "The Python objects have not been read twice, so what holds the memory is unknown: {remedy}."
        );
        gaps.push(Gap::new(GapCode::HoldersNotCompared, message));
    }
    if ledgers.values().any(|ledger| ledger.latest.is_capped) {
        let message = "A scan stopped at its limit of objects or time: a holder inside a very large container may be missed.";
        gaps.push(Gap::new(GapCode::HoldersCapped, message));
    }
    if ledgers
        .keys()
        .filter_map(|pid| members.get(pid))
        .any(|member| member.last.swap > 0)
    {
        gaps.push(Gap::new(
            GapCode::SwappedObjects,
            "Python objects that are swapped out were not read.",
        ));
    }
    let has_watchpoints = !investigation.has_gap(GapCode::NoWatchpoints)
        && !investigation.has_gap(GapCode::NoPerfEvents);
    if let Some(holder) = report
        .holders
        .first()
        .filter(|holder| holder.kept_at.is_empty() && has_watchpoints)
    {
        let remedy = match holder.payload {
            Some(Payload::FillingBuffer) => "it is filled in place".into(),
            _ => remedy(investigation, "--budget or --for"),
        };
        gaps.push(Gap::new(
            GapCode::StoreNotSeen,
            format!(
                "No line was seen to store into `{}`: {remedy}.",
                holder.path
            ),
        ));
    }
    gaps
}

fn of_gpus(investigation: &Investigation) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let (ledgers, refused) = (&investigation.ledgers, &investigation.gpu_untraceable);
    if !refused.is_empty() {
        let message = format!(
            "GPU allocations were not all traced: {}.",
            listed(refused.values())
        );
        gaps.push(Gap::new(GapCode::GpuNotTraced, message));
    }
    let unseen: Vec<_> = investigation
        .usage
        .gpu_users
        .iter()
        .filter(|pid| !ledgers.devices.users.contains(pid))
        .collect();
    if !unseen.is_empty() {
        let message = format!(
            "No GPU allocation was seen in pid {}, which NVML lists.",
            listed(unseen)
        );
        gaps.push(Gap::new(GapCode::GpuNotTraced, message));
    }
    let share = ledgers.devices.coverage(
        ledgers
            .pages
            .checks
            .last()
            .map_or(0.0, |end| end - ledgers.started),
    );
    if share < ENOUGH_COVERAGE {
        let (percent, remedy) = (share * 100.0, remedy(investigation, "--budget or --for"));
        let message = format!(
            "GPU allocations were traced {percent:.0}% of the time, which can miss a rare leak: {remedy}."
        );
        gaps.push(Gap::new(GapCode::GpuTracedInPart, message));
    }
    gaps
}
