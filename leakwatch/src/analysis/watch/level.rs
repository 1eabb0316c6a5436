//! Follows growth from when some scale first shows it until it stops.

use serde::{Deserialize, Serialize};

use super::pyramid::{Scale, Tick};
use crate::report::Cause;

/// Longer spans are more exact, until they are too long to follow a change of rate.
const COARSEST_FIT: Tick = 16;

/// A scale, by its pyramid and its width.
type ScaleId = (usize, Tick);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Fit {
    #[serde(rename = "rung")]
    scale: ScaleId,
    rate: f64,
    span: Tick,
    made: Tick,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Climb {
    pub since: Tick,
    pub cause: Option<Cause>,
    pub rate: f64,
    /// The finest scale that showed it, which is the first to show that it has stopped.
    finest: ScaleId,
    /// When that scale's low last rose, and to what.
    mark: (Tick, f32),
    fits: Vec<Fit>,
}

impl Climb {
    pub fn width(&self) -> Tick {
        self.finest.1
    }

    /// Whether two blocks in a row have not risen.
    pub fn has_paused(&self, now: Tick) -> bool {
        now - self.mark.0 >= 2 * self.width()
    }

    /// The rate is the median of what the scales say, each weighed by its span.
    fn add_fit(&mut self, fit: Fit) {
        self.fits
            .retain(|old| old.scale != fit.scale && fit.made - old.made <= 2 * old.scale.1);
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
    /// Coarse scales go on showing growth long after it has stopped, so older lows count no more.
    pub cleared_at: Tick,
    /// The width of the last scale to show growth while there was no climb, and when.
    proposal: Option<(Tick, Tick)>,
}

impl Level {
    /// For every block that is completed.
    pub fn follow(&mut self, now: Tick, pyramid: usize, scale: &Scale) {
        if let Some(climb) = self
            .climb
            .as_mut()
            .filter(|climb| climb.finest == (pyramid, scale.width))
            && f64::from(scale.low() - climb.mark.1) > climb.rate * f64::from(scale.width) / 4.0
        {
            climb.mark = (now, scale.low());
        }
    }

    /// The edges of one scale's blocks can cut a step or two into three even rises, but hardly those of two scales.
    pub fn is_seconded(&mut self, now: Tick, scale: &Scale) -> bool {
        let earlier = self.proposal.replace((scale.width, now));
        self.climb.is_some()
            || earlier.is_some_and(|(width, time)| {
                (width, time) != (scale.width, now) && now - time <= 2 * width.min(scale.width)
            })
    }

    /// For a scale that shows growth.
    pub fn note(&mut self, now: Tick, pyramid: usize, scale: &Scale, cause: Option<Cause>) {
        let ((rate, span), id, mark) = (scale.slope(), (pyramid, scale.width), (now, scale.low()));
        let since = now.saturating_sub(scale.run.rises * scale.width);
        let climb = self.climb.get_or_insert(Climb {
            since,
            cause,
            rate,
            finest: id,
            mark,
            fits: Vec::new(),
        });
        if scale.width <= climb.width() {
            (climb.finest, climb.mark) = (id, mark);
        }
        if scale.width <= COARSEST_FIT * climb.width() {
            climb.add_fit(Fit {
                scale: id,
                rate,
                span,
                made: now,
            });
        }
    }

    /// Growth that has gone on for long may pause for longer, up to `max_pause`.
    pub fn expire(&mut self, now: Tick, max_pause: Tick) {
        let has_stopped = |climb: &mut Climb| {
            now - climb.mark.0
                > (4 * climb.width()).max(((climb.mark.0 - climb.since) / 3).min(max_pause))
        };
        if let Some(climb) = self.climb.take_if(has_stopped) {
            self.cleared_at = climb.mark.0;
        }
    }
}
