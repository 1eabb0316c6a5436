//! Follows growth from when some rung first shows it until it stops.

use serde::{Deserialize, Serialize};

use super::ladder::{Rung, Tick};
use crate::report::Cause;

/// Longer spans are more exact, until they are too long to follow a change of rate.
const COARSEST_FIT: Tick = 16;

/// A rung, by its ladder and its width.
type RungId = (usize, Tick);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Fit {
    rung: RungId,
    rate: f64,
    span: Tick,
    made: Tick,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Climb {
    pub since: Tick,
    pub cause: Option<Cause>,
    pub rate: f64,
    /// The finest rung that showed it, which is the first to show that it has stopped.
    finest: RungId,
    /// When that rung's low last rose, and to what.
    mark: (Tick, f32),
    fits: Vec<Fit>,
}

impl Climb {
    pub fn width(&self) -> Tick {
        self.finest.1
    }

    /// The rate is the median of what the rungs say, each weighed by its span.
    fn add_fit(&mut self, fit: Fit) {
        self.fits.retain(|old| old.rung != fit.rung && fit.made - old.made <= 2 * old.rung.1);
        self.fits.push(fit);
        self.fits.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        let mut left = self.fits.iter().map(|fit| f64::from(fit.span)).sum::<f64>() / 2.0;
        let median = self.fits.iter().find(|fit| {
            left -= f64::from(fit.span);
            left <= 0.0
        });
        self.rate = median.unwrap_or(&fit).rate;
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Level {
    pub climb: Option<Climb>,
    /// Coarse rungs go on showing growth long after it has stopped, so older lows count no more.
    pub cleared_at: Tick,
    /// The width of the last rung to show growth while there was no climb, and when.
    proposal: Option<(Tick, Tick)>,
}

impl Level {
    /// For every block that is completed.
    pub fn follow(&mut self, now: Tick, ladder: usize, rung: &Rung) {
        if let Some(climb) = self.climb.as_mut().filter(|climb| climb.finest == (ladder, rung.width))
            && f64::from(rung.low() - climb.mark.1) > climb.rate * f64::from(rung.width) / 4.0
        {
            climb.mark = (now, rung.low());
        }
    }

    /// The edges of one rung's blocks can cut a step or two into three even rises, but hardly those of two rungs.
    pub fn is_seconded(&mut self, now: Tick, rung: &Rung) -> bool {
        let earlier = self.proposal.replace((rung.width, now));
        self.climb.is_some()
            || earlier.is_some_and(|(width, time)| {
                (width, time) != (rung.width, now) && now - time <= 2 * width.min(rung.width)
            })
    }

    /// For a rung that shows growth.
    pub fn note(&mut self, now: Tick, ladder: usize, rung: &Rung, cause: Option<Cause>) {
        let ((rate, span), id, mark) = (rung.slope(), (ladder, rung.width), (now, rung.low()));
        let since = now.saturating_sub(rung.run.rises * rung.width);
        let climb = self.climb.get_or_insert(Climb { since, cause, rate, finest: id, mark, fits: Vec::new() });
        if rung.width <= climb.width() {
            (climb.finest, climb.mark) = (id, mark);
        }
        if rung.width <= COARSEST_FIT * climb.width() {
            climb.add_fit(Fit { rung: id, rate, span, made: now });
        }
    }

    /// Growth that has gone on for long may pause for longer, up to `max_pause`.
    pub fn expire(&mut self, now: Tick, max_pause: Tick) {
        let has_stopped = |climb: &mut Climb| {
            now - climb.mark.0 > (4 * climb.width()).max(((climb.mark.0 - climb.since) / 3).min(max_pause))
        };
        if let Some(climb) = self.climb.take_if(has_stopped) {
            self.cleared_at = climb.mark.0;
        }
    }
}
