//! When an inspection that was given no time has seen enough.

use crate::observation::Seconds;
use crate::report::{GapCode, Payload, Report, Verdict};

/// Room for a leak that comes once in an epoch of ten minutes to show three times.
pub const LONGEST: Seconds = 1800.0;
/// Less than this tells a leak too badly from a cache that is still filling.
const SHORTEST: Seconds = 20.0;
/// A job that stays level for this long is called steady. `--for` looks for slower cycles.
const STEADY_FOR: Seconds = 180.0;
/// How long a holder and its line are waited for once the growth is plain, or this many of its steps.
const HOLDER_PATIENCE: (Seconds, f64) = (60.0, 6.0);

/// The first seconds' answer may be of a cache that is still filling.
pub fn has_answer(report: &Report) -> bool {
    report.answer.is_some() && report.observed_seconds >= SHORTEST / 2.0
}

#[derive(Default)]
pub struct Patience {
    was_answered: bool,
}

impl Patience {
    pub fn has_seen_enough(&mut self, report: &Report) -> bool {
        self.was_answered |= has_answer(report);
        let has_stopped =
            report.verdict == Verdict::Steady && !report.is_growing() && self.was_answered;
        is_sure(report) || (has_stopped && report.observed_seconds >= HOLDER_PATIENCE.0)
    }
}

fn is_sure(report: &Report) -> bool {
    let seconds = report.observed_seconds;
    if !report.is_growing() {
        return report.verdict == Verdict::Steady && seconds >= STEADY_FOR;
    }
    let has_gap = |codes: &[GapCode]| report.gaps.iter().any(|gap| codes.contains(&gap.code));
    let is_python = !report.python_heaps.is_empty() || has_gap(&[GapCode::HoldersNotCompared]);
    let is_whole = report.answer.as_ref().is_some_and(|answer| {
        let fills = report
            .holders
            .first()
            .is_some_and(|holder| holder.payload == Some(Payload::FillingBuffer));
        answer.kept_at.is_some() || (answer.allocated_at.is_some() && (fills || !is_python))
    });
    let patience = HOLDER_PATIENCE
        .0
        .max(HOLDER_PATIENCE.1 * report.cycle.map_or(0.0, |cycle| cycle.seconds));
    let can_learn_more =
        report.answer.is_none() && has_gap(&[GapCode::KeeperNotSeen, GapCode::NoWindows]);
    seconds >= SHORTEST
        && (is_whole
            || seconds
                >= if can_learn_more {
                    5.0 * patience
                } else {
                    patience
                })
}
