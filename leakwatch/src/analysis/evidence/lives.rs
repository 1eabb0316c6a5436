//! The net growth of a set of sampled allocations, from when each came and went.

use crate::analysis::trend;
use crate::observation::Seconds;

#[derive(Clone, Copy, Debug)]
pub struct Life {
    pub born: Seconds,
    pub died: Option<Seconds>,
    /// The bytes that it stands for.
    pub weight: f64,
}

/// The age that something must reach before it counts as kept: older deaths are negligible beside
/// what survives. `deaths` are lifetimes with weights.
pub fn turnover(mut deaths: Vec<(Seconds, f64)>, surviving: f64) -> Seconds {
    const NEGLIGIBLE: f64 = 0.15;
    deaths.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    let mut older = 0.0;
    let decisive = deaths.into_iter().find(|(_, weight)| {
        older += weight;
        older > surviving * NEGLIGIBLE
    });
    decisive.map_or(0.0, |(lifetime, _)| lifetime)
}

/// Bytes a second gained less bytes given back, judged at `moments`, which must be sorted.
///
/// What was allocated before the observation is released unseen. A queue that replaces it therefore
/// seems to grow until it has turned over once, and that time is left out.
pub fn net_rate(lives: &[Life], moments: &[Seconds], observed_from: Seconds) -> f64 {
    let Some(&end) = moments.last() else {
        return 0.0;
    };
    let surviving = lives
        .iter()
        .filter(|life| life.died.is_none())
        .map(|life| life.weight)
        .sum();
    let deaths = lives
        .iter()
        .filter_map(|life| Some((life.died? - life.born, life.weight)))
        .collect();
    let warm = observed_from + (turnover(deaths, surviving) * 1.1).min((end - observed_from) * 0.7);
    let moments = &moments[moments.partition_point(|moment| *moment < warm)..];
    trend::net_rate(&levels(lives, moments)).unwrap_or(0.0)
}

/// For each that died, the bytes born from its birth to its death, and its weight. Unlike seconds,
/// this age is the same whether the job was stalled or not. `lives` must be sorted by birth.
pub fn ages_in_bytes(lives: &[Life]) -> Vec<(f64, f64)> {
    let mut born_before = vec![0.0];
    lives
        .iter()
        .for_each(|life| born_before.push(born_before[born_before.len() - 1] + life.weight));
    let age = |(index, life): (usize, &Life)| {
        let died = life.died?;
        Some((
            born_before[lives.partition_point(|other| other.born <= died)] - born_before[index],
            life.weight,
        ))
    };
    lives.iter().enumerate().filter_map(age).collect()
}

/// When the level was last at its lowest, since the newest `bytes` began to be born and until `end`.
/// `lives` must be sorted by birth.
pub fn last_trough(lives: &[Life], bytes: f64, end: Seconds) -> Seconds {
    let mut left = bytes;
    let newest = lives.iter().rev().take_while(|life| {
        left -= life.weight;
        left + life.weight > 0.0
    });
    let mut moments: Vec<_> = [end]
        .into_iter()
        .chain(newest.map(|life| life.born.next_down()))
        .collect();
    moments.reverse();
    levels(lives, &moments)
        .into_iter()
        .rev()
        .min_by_key(|(_, level)| level.round() as i64)
        .map_or(end, |(time, _)| time)
}

/// The bytes alive at each of `moments`, which must be sorted.
pub fn levels(lives: &[Life], moments: &[Seconds]) -> Vec<trend::Point> {
    let mut changes = vec![0.0; moments.len() + 1];
    for life in lives {
        changes[moments.partition_point(|moment| *moment < life.born)] += life.weight;
        changes[life.died.map_or(moments.len(), |died| {
            moments.partition_point(|moment| *moment < died)
        })] -= life.weight;
    }
    let levels = changes.into_iter().scan(0.0, |level, change| {
        *level += change;
        Some(*level)
    });
    moments.iter().copied().zip(levels).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = crate::observation::MIB as f64;

    /// In MiB a second, for one block each second over twenty.
    fn rate(lifetime: Option<f64>, mib: impl Fn(f64) -> f64) -> f64 {
        let life = |born: f64| Life {
            born,
            died: lifetime.map(|l| born + l).filter(|died| *died < 20.0),
            weight: mib(born) * MIB,
        };
        let lives: Vec<_> = (0..20)
            .map(|second| life(f64::from(second) + 0.4))
            .collect();
        net_rate(
            &lives,
            &(0..=80)
                .map(|tick| f64::from(tick) / 4.0)
                .collect::<Vec<_>>(),
            0.0,
        ) / MIB
    }

    #[test]
    fn only_what_is_gained_on_balance_counts() {
        assert!((rate(None, |_| 4.0) - 4.0).abs() < 0.2);
        assert_eq!(rate(Some(8.0), |_| 24.0), 0.0, "a bounded queue");
        assert!(
            (rate(Some(1.05), |t| 64.0 + 4.0 * t) - 4.0).abs() < 0.3,
            "a buffer replaced by a larger one"
        );
    }
}
