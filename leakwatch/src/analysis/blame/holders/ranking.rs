//! Which growers can explain the job's growth, and how much of it.

use super::growers::{Certainty, Grower};
use crate::observation::Pid;
use crate::report::{Finding, Kind};

const MAX_HOLDERS: usize = 8;
/// The share of the growth that a steady rise must come to.
const MIN_SHARE: f64 = 0.02;
/// This share explains the growth: the holes between a leak's blocks often weigh more than the blocks.
const EXPLAINING_SHARE: f64 = 0.25;
/// Smaller objects do not come from malloc, and so pin nothing in its heap.
const SMALLEST_MALLOC_BLOCK: f64 = 512.0;
const PLAIN_TYPES: [&str; 5] = ["float", "int", "bool", "str", "NoneType"];

pub struct Ranked<'a> {
    pub pid: Pid,
    pub grower: Grower<'a>,
    pub bytes_per_second: f64,
}

/// The fastest first. `growth` is the job's, in bytes a second.
pub fn rank<'a>(
    mut growers: Vec<(Pid, Grower<'a>)>,
    growth: f64,
    findings: &[Finding],
) -> Vec<Ranked<'a>> {
    growers.retain(|(_, grower)| match grower.certainty {
        Certainty::Steady => true,
        Certainty::Stepwise => {
            let rate = grower.bytes_per_second();
            // Far more than the job gains is a step's temporaries, read ever later in the step.
            let is_temporary =
                grower.track.is_rebound && !grower.is_container && EXPLAINING_SHARE * rate > growth;
            growth > 0.0 && rate >= EXPLAINING_SHARE * growth && !is_temporary
        }
        Certainty::Risen => false,
    });
    // What two variables keep together is retained by neither. It goes to the nearer one, but only as far
    // as the job's growth leaves room: new references to old objects are no growth.
    let room = (growth
        - growers
            .iter()
            .map(|(_, grower)| grower.retained_bytes_per_second())
            .sum::<f64>())
    .max(0.0);
    let measure = |(pid, grower): (Pid, Grower<'a>)| {
        let retained = grower.retained_bytes_per_second();
        Ranked {
            pid,
            bytes_per_second: retained + (grower.bytes_per_second() - retained).min(room),
            grower,
        }
    };
    let mut ranked: Vec<_> = growers.into_iter().map(measure).collect();
    let is_explained = ranked
        .iter()
        .map(|holder| holder.bytes_per_second)
        .sum::<f64>()
        >= EXPLAINING_SHARE * growth;
    ranked.retain(|holder| {
        holder.bytes_per_second >= MIN_SHARE * growth
            || (!is_explained && may_keep_more(&holder.grower, findings))
    });
    ranked.sort_by(|a, b| {
        let name = |holder: &Ranked<'a>| (&holder.grower.track.row.path, holder.pid);
        b.bytes_per_second
            .total_cmp(&a.bytes_per_second)
            .then(name(a).cmp(&name(b)))
    });
    ranked.truncate(MAX_HOLDERS);
    ranked
}

/// Whether its items could keep memory that a scan cannot see.
fn may_keep_more(grower: &Grower, findings: &[Finding]) -> bool {
    let has = |kinds: &[Kind]| {
        findings
            .iter()
            .take(3)
            .any(|finding| kinds.contains(&finding.kind))
    };
    // The libraries list every thread and process, but that is not what keeps one running.
    if has(&[Kind::Threads, Kind::Processes]) && !grower.track.row.is_users {
        return false;
    }
    // No object keeps a segment that nobody maps or has open.
    let mut shared = findings
        .iter()
        .take(3)
        .filter_map(|finding| finding.shared.as_ref());
    let has_held_segments = shared.any(|shared| shared.orphaned <= shared.segments / 2);
    let could_be_handles =
        !PLAIN_TYPES.contains(&grower.track.row.item_type.as_deref().unwrap_or_default());
    let could_pin = grower.bytes_per_second() > SMALLEST_MALLOC_BLOCK * grower.items_per_second();
    grower.is_container
        && (grower.opaque_objects_per_second() >= grower.items_per_second() / 10.0
            || (could_be_handles && (has(&[Kind::Threads, Kind::Processes]) || has_held_segments))
            || (could_pin && has(&[Kind::Fragmentation])))
}
