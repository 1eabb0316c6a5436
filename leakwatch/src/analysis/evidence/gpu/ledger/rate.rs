//! How fast one site's blocks pile up, from periods that may each show only a few steps of the job.
//!
//! A period begins with blocks that it cannot see, and ends in mid-step with that step's temporaries alive. So the
//! level is compared between two troughs well inside it.

use std::ops::Range;

use crate::analysis::evidence::lives::{self, Life};
use crate::observation::Seconds;

/// Ages rest on samples.
const AGE_MARGIN: f64 = 1.5;
/// A gain must be this many standard deviations of the sampling, which chance reaches about once in a thousand.
const SIGNIFICANT: f64 = 3.0;

pub struct Sample {
    pub life: Life,
    pub size: f64,
}

/// In bytes a second. Each period comes with the share of it in which the job was not stalled.
pub fn net_rate(mut samples: Vec<Sample>, periods: &[(Range<Seconds>, f64)]) -> f64 {
    samples.sort_by(|a, b| a.life.born.total_cmp(&b.life.born));
    let all: Vec<_> = samples.iter().map(|sample| sample.life).collect();
    let born_in = |time: &Range<Seconds>| {
        all.partition_point(|life| life.born < time.start)
            ..all.partition_point(|life| life.born < time.end)
    };
    let ages = periods
        .iter()
        .flat_map(|(time, _)| lives::ages_in_bytes(&all[born_in(time)]))
        .collect();
    let surviving = all
        .iter()
        .filter(|life| life.died.is_none())
        .map(|life| life.weight)
        .sum();
    let temporaries = lives::turnover(ages, surviving) * AGE_MARGIN;

    let (mut gained, mut variance, mut worked) = (0.0, 0.0, 0.0);
    for (time, unstalled) in periods {
        let Some(settled) = between_troughs(&all[born_in(time)], temporaries, time) else {
            continue;
        };
        for Sample { life, size } in &samples[born_in(time)] {
            let is_alive =
                |moment| life.born <= moment && life.died.is_none_or(|died| died > moment);
            let change = f64::from(is_alive(settled.end)) - f64::from(is_alive(settled.start));
            gained += change * life.weight;
            variance += change.abs() * life.weight * (life.weight - size).max(0.0);
        }
        worked += (settled.end - settled.start) * unstalled;
    }
    if gained > SIGNIFICANT * variance.sqrt() {
        gained / worked
    } else {
        0.0
    }
}

/// From the first trough after the `temporaries` bytes from before the period have been replaced, to the last
/// trough. `None` if the period is too short for that. `lives` must be sorted by birth.
fn between_troughs(
    lives: &[Life],
    temporaries: f64,
    period: &Range<Seconds>,
) -> Option<Range<Seconds>> {
    if lives.is_empty() || temporaries == 0.0 {
        return Some(period.clone());
    }
    let end = lives::last_trough(lives, temporaries, period.end);
    let mut born = 0.0;
    let mut moments = Vec::new();
    for life in lives.iter().take_while(|life| life.born < end) {
        if born >= temporaries && (born < 2.0 * temporaries || moments.is_empty()) {
            moments.push(life.born.next_down());
        }
        born += life.weight;
    }
    let (start, _) = lives::levels(lives, &moments)
        .into_iter()
        .min_by_key(|(_, level)| level.round() as i64)?;
    Some(start..end)
}
