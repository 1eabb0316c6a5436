//! Whether a few readings rise. They are of a heap that changes while it is read, and a variable that
//! holds one step's temporaries can rise from scan to scan by chance.

use crate::observation::Seconds;

/// Random readings come in order once in 120 times when there are five.
pub const CONVINCING_READINGS: usize = 5;
/// A reading is an outlier if it makes the rate vary this many times more.
const OUTLIER_UNEVENNESS: f64 = 2.0;
/// A fall by this share of the whole gain is noise, and so is a rise.
const NOISE: f64 = 1.0 / 16.0;

/// Readings that never fall.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rise {
    /// Indices of readings.
    pub first: usize,
    pub last: usize,
    /// How many times it rose from one reading to the next.
    pub steps: usize,
    /// The fastest rate over the slowest; infinite if it paused, or if the readings are too few to tell.
    pub unevenness: f64,
}

impl Rise {
    pub fn of(readings: &[(Seconds, f64)]) -> Option<Self> {
        Self::without(readings, None)
    }

    /// Among `enough` readings one may be wrong, as when a pointer changed under the scan.
    pub fn of_all_but_one(readings: &[(Seconds, f64)], enough: usize) -> Option<Self> {
        let suspects = (0..readings.len()).filter(|_| readings.len() >= enough);
        let others = suspects.filter_map(|index| Self::without(readings, Some(index)));
        let best = others.min_by(|a, b| {
            a.unevenness
                .total_cmp(&b.unevenness)
                .then(b.steps.cmp(&a.steps))
        });
        match (Self::of(readings), best) {
            (Some(all), Some(best)) if all.unevenness > OUTLIER_UNEVENNESS * best.unevenness => {
                Some(best)
            }
            (all, best) => all.or(best),
        }
    }

    fn without(readings: &[(Seconds, f64)], left_out: Option<usize>) -> Option<Self> {
        let indices: Vec<_> = (0..readings.len())
            .filter(|index| Some(*index) != left_out)
            .collect();
        let (first, last) = (*indices.first()?, *indices.last()?);
        let noise = NOISE * (readings[last].1 - readings[first].1);
        if noise <= 0.0 || readings[last].0 <= readings[first].0 {
            return None;
        }
        let (mut steps, mut slowest, mut fastest) = (0, f64::INFINITY, 0.0_f64);
        for pair in indices.windows(2) {
            let (earlier, later) = (readings[pair[0]], readings[pair[1]]);
            let gain = later.1 - earlier.1;
            if gain < -noise {
                return None;
            }
            steps += usize::from(gain > noise / 2.0);
            slowest = slowest.min(gain / (later.0 - earlier.0));
            fastest = fastest.max(gain / (later.0 - earlier.0));
        }
        let is_judged = indices.len() >= CONVINCING_READINGS && slowest > 0.0;
        Some(Self {
            first,
            last,
            steps,
            unevenness: if is_judged {
                fastest / slowest
            } else {
                f64::INFINITY
            },
        })
    }
}
