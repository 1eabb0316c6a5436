//! Which limit a job will reach, and when.

use super::evidence::accounting::Reading;
use super::trend::{Point, net_rate};
use crate::observation::{Ceiling, LimitKind, Seconds};
use crate::report::Limit;

pub type Height = fn(&Reading) -> u64;

pub fn project(readings: &[(Seconds, Reading)], height: Height) -> Vec<Point> {
    readings
        .iter()
        .map(|(time, reading)| (*time, height(reading) as f64))
        .collect()
}

/// The limit that will be reached first; for a job that does not grow, the one with least room.
/// `growth` is a rate, and how far the next peak stands above the present.
pub fn first_limit(
    ceilings: &[Ceiling],
    readings: &[(Seconds, Reading)],
    growth: Option<(f64, f64)>,
) -> Option<Limit> {
    let rate_of = |height: Height| net_rate(&project(readings, height));
    let seconds_left = |ceiling: &Ceiling| {
        let (rate, peak) = match ceiling.kind {
            LimitKind::Cgroup | LimitKind::Host => growth?,
            LimitKind::AddressSpace | LimitKind::Commit => {
                (rate_of(|reading| reading.address_space)?, growth?.1)
            }
            LimitKind::SharedMemory => (growth.and(rate_of(|reading| reading.bytes.shared))?, 0.0),
        };
        (rate > 0.0).then(|| ((ceiling.headroom as f64 - peak) / rate) as u64)
    };
    let relevant = ceilings.iter().filter(|ceiling| {
        ceiling.kind != LimitKind::SharedMemory || seconds_left(ceiling).is_some()
    });
    let first = relevant
        .min_by_key(|ceiling| (seconds_left(ceiling).unwrap_or(u64::MAX), ceiling.headroom))?;
    Some(Limit {
        kind: first.kind,
        bytes: first.bytes,
        seconds_left: seconds_left(first),
    })
}
