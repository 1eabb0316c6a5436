//! Which of the growing jobs are investigated, when there are more of them than places.

use crate::observation::Seconds;

/// Each has a worker process of some tens of MiB, and they share one malloc window.
const PLACES: usize = 6;
/// A job that is this near its limit does not wait for a turn.
const URGENT: Seconds = 600.0;
/// Nobody is displaced before its worker has had time to start and to see anything.
const SHORTEST_TURN: Seconds = 5.0;
/// While a job waits that has never had a turn: one that has findings, and one that has none yet.
const SHORT_TURN: (Seconds, Seconds) = (12.0, 40.0);
/// Once all have had one, turns are long enough to find holders and the lines that keep.
const LONG_TURN: Seconds = 120.0;
/// A turn also lasts this many of the job's cycles, or it would see no growth.
const TURN_CYCLES: f64 = 3.0;

/// A job that has a place, or wants one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    /// How long it has had its place.
    pub placed_for: Option<Seconds>,
    /// When its last turn ended.
    pub last_turn: Option<Seconds>,
    pub seconds_to_limit: Option<Seconds>,
    pub has_findings: bool,
    pub cycle: Seconds,
}

impl Claim {
    fn left(&self) -> Seconds {
        self.seconds_to_limit.unwrap_or(Seconds::INFINITY)
    }

    /// Lowest first: the urgent, then those that never had a turn, then whoever has waited longest.
    fn rank(&self) -> (u8, u64) {
        match self.last_turn {
            _ if self.left() < URGENT && !self.has_findings => (0, self.left() as u64),
            None => (1, self.left() as u64),
            Some(ended) => (2, ended as u64),
        }
    }

    fn yields_to(&self, waiter: &Self) -> bool {
        let placed_for = self.placed_for.unwrap_or(0.0);
        let turn = match (waiter.last_turn, self.has_findings) {
            (None, true) => SHORT_TURN.0,
            (None, false) => SHORT_TURN.1,
            (Some(_), _) => LONG_TURN,
        };
        let is_far_sooner =
            waiter.rank().0 == 0 && (self.has_findings || waiter.left() < self.left() / 2.0);
        let must_stay = self.rank().0 == 0 && self.left() <= waiter.left();
        (is_far_sooner && placed_for >= SHORTEST_TURN)
            || (placed_for >= turn.max(TURN_CYCLES * self.cycle) && !must_stay)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub begin: Vec<usize>,
    pub end: Vec<usize>,
}

/// By index into `claims`. `leaving` places are still taken, but will soon be free.
pub fn assign(claims: &[Claim], leaving: usize) -> Changes {
    let (mut placed, mut waiting): (Vec<_>, Vec<_>) =
        (0..claims.len()).partition(|at| claims[*at].placed_for.is_some());
    waiting.sort_by_key(|at| claims[*at].rank());
    // Whoever needs a place least is asked first.
    placed
        .sort_by_key(|at| std::cmp::Reverse((claims[*at].has_findings, claims[*at].left() as u64)));
    let free = PLACES
        .saturating_sub(placed.len() + leaving)
        .min(waiting.len());
    let mut changes = Changes {
        begin: waiting[..free].to_vec(),
        end: Vec::new(),
    };
    for waiter in waiting.into_iter().skip(free + leaving) {
        if let Some(position) = placed
            .iter()
            .position(|at| claims[*at].yields_to(&claims[waiter]))
        {
            changes.end.push(placed.remove(position));
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_near_its_limit_displaces_the_one_farthest_from_its_own() {
        let placed = |hours: u32| Claim {
            placed_for: Some(8.0),
            seconds_to_limit: Some(f64::from(hours) * 3600.0),
            ..Claim::default()
        };
        let mut claims = [2, 3, 9, 4, 5, 6].map(placed).to_vec();
        claims.extend([
            Claim::default(),
            Claim {
                seconds_to_limit: Some(30.0),
                ..Claim::default()
            },
        ]);
        assert_eq!(
            assign(&claims, 0),
            Changes {
                begin: vec![],
                end: vec![2]
            }
        );
        claims.remove(2);
        assert_eq!(
            assign(&claims, 1),
            Changes::default(),
            "its place is being vacated"
        );
        assert_eq!(assign(&claims, 0).begin, [6]);
    }

    #[test]
    fn twenty_growing_jobs_all_have_findings_within_a_minute() {
        let mut claims = [Claim::default(); 20];
        for second in 0..60 {
            let changes = assign(&claims, 0);
            for at in changes.end {
                claims[at].placed_for = None;
                claims[at].last_turn = Some(f64::from(second));
            }
            for at in changes.begin {
                claims[at].placed_for = Some(0.0);
            }
            for claim in &mut claims {
                claim.placed_for = claim.placed_for.map(|seconds| seconds + 1.0);
                claim.has_findings |= claim.placed_for >= Some(10.0);
            }
            assert!(
                claims
                    .iter()
                    .filter(|claim| claim.placed_for.is_some())
                    .count()
                    <= PLACES
            );
        }
        assert!(claims.iter().all(|claim| claim.has_findings));
    }
}
