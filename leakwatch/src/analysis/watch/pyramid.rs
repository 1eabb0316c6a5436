//! The lows of a series in blocks of every length from seconds to days, in bounded memory.
//!
//! Once a block is as long as the job's cycle, its low is a trough, whatever happens between
//! troughs. So a leak shows as lows that rise evenly on some scale of this pyramid.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Seconds since the pyramid began.
pub type Tick = u32;

/// Each is doubled again and again, so that some scale is within a quarter of any cycle's length.
const BASE_WIDTHS: [Tick; 4] = [4, 5, 6, 7];
const DOUBLINGS: usize = 16;
const BLOCKS_KEPT: usize = 8;
/// The rises in a row that make a pattern, and how unlike they may be: a block holds one trough or two.
const RISES: usize = 3;
const MAX_UNEVENNESS: f32 = 2.6;
const RELEASE_HALF_LIFE: f32 = 6.0 * 3600.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Block {
    pub low: f32,
    pub low_at: Tick,
    pub high: f32,
    pub high_at: Tick,
    /// The largest drop within it.
    pub fall: f32,
    /// What each half gained from its start to its end.
    pub gains: [f32; 2],
    /// The largest gain of a quarter less the smallest: near zero for a ramp, a step's height for a stair.
    pub lurch: f32,
}

impl Block {
    fn then(self, later: Self) -> Self {
        let lower = if later.low < self.low { later } else { self };
        let quarters = || self.gains.into_iter().chain(later.gains);
        Self {
            high: self.high.max(later.high),
            high_at: if later.high > self.high {
                later.high_at
            } else {
                self.high_at
            },
            fall: self.fall.max(later.fall).max(self.high - later.low),
            gains: [
                self.gains[0] + self.gains[1],
                later.gains[0] + later.gains[1],
            ],
            lurch: quarters().fold(f32::MIN, f32::max) - quarters().fold(f32::MAX, f32::min),
            ..lower
        }
    }
}

/// Rises in a row, none much smaller than those before it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub rises: u32,
    pub bytes: f32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scale {
    pub width: Tick,
    blocks: VecDeque<Block>,
    /// The first half of the next block on the scale above.
    half: Option<Block>,
    pub run: Run,
    /// The most that the lows fell and stayed down, fading with time. Rises no larger than this
    /// are the upswing of a longer cycle.
    pub release: f32,
    /// How far the lows fall on average, which only noise makes them do in a leak.
    pub wobble: f32,
}

/// The last few blocks of a scale, whose lows rise evenly.
pub struct Pattern {
    pub bytes: f32,
    pub first_low_at: Tick,
    pub least_fall: f32,
    /// The least that a block released, or rose in one step.
    pub least_cycle: f32,
}

impl Scale {
    fn push(&mut self, block: Block) {
        // Coming back from a dip is no rise.
        let rise = self
            .last(3)
            .map(|earlier| block.low - earlier.low)
            .reduce(f32::min)
            .unwrap_or(0.0);
        let mean = self.run.bytes / self.run.rises.max(1) as f32;
        self.run = match rise {
            ..=0.0 => Run::default(),
            _ if rise < mean / 5.0 || rise > mean * 5.0 => Run {
                rises: 1,
                bytes: rise,
            },
            _ => Run {
                rises: self.run.rises + 1,
                bytes: self.run.bytes + rise,
            },
        };
        // A fall that is undone within a block is a dip, as when workers restart.
        let fall = self
            .blocks
            .iter()
            .nth_back(1)
            .zip(self.blocks.back())
            .map(|(before, last)| before.low - last.low.max(block.low));
        let fading = 1.0 - (0.7 * self.width as f32 / RELEASE_HALF_LIFE).min(0.05);
        self.release = (self.release * fading).max(fall.unwrap_or(0.0));
        self.wobble += ((self.low() - block.low).max(0.0) - self.wobble)
            / (2 * self.blocks.len()).max(1) as f32;
        if self.blocks.len() == BLOCKS_KEPT {
            self.blocks.pop_front();
        }
        self.blocks.push_back(block);
    }

    pub fn low(&self) -> f32 {
        self.blocks.back().map_or(0.0, |block| block.low)
    }

    fn last(&self, count: usize) -> impl Iterator<Item = &Block> + Clone {
        self.blocks
            .iter()
            .skip(self.blocks.len().saturating_sub(count))
    }

    pub fn pattern(&self) -> Option<Pattern> {
        if (self.run.rises as usize) < RISES {
            return None;
        }
        let steps = || {
            self.last(RISES + 1)
                .zip(self.last(RISES))
                .map(|(before, block)| (block.low - before.low, block))
        };
        let (least, most) = steps().fold((f32::MAX, 0.0_f32), |(least, most), (rise, _)| {
            (least.min(rise), most.max(rise))
        });
        let cycle = |(rise, block): (f32, &Block)| {
            block.fall.max(if block.lurch > rise / 3.0 {
                block.lurch
            } else {
                0.0
            })
        };
        let first = self.last(RISES + 1).next()?;
        (most <= least * MAX_UNEVENNESS).then(|| Pattern {
            bytes: self.low() - first.low,
            first_low_at: first.low_at,
            least_fall: steps()
                .map(|(_, block)| block.fall)
                .fold(f32::MAX, f32::min),
            least_cycle: steps().map(cycle).fold(f32::MAX, f32::min),
        })
    }

    /// The run's slope, as the median over pairs of its lows, and the time that they span.
    pub fn slope(&self) -> (f64, Tick) {
        // The low before a run may lie anywhere on the level stretch before it.
        let blocks: Vec<_> = self.last(self.run.rises as usize).collect();
        let slope = |earlier: &Block, later: &Block| {
            f64::from(later.low - earlier.low) / f64::from(later.low_at - earlier.low_at)
        };
        let far_pairs = blocks.iter().zip(&blocks[blocks.len().div_ceil(2)..]);
        let mut slopes: Vec<_> = far_pairs
            .map(|(earlier, later)| slope(earlier, later))
            .collect();
        slopes.sort_by(f64::total_cmp);
        (
            (slopes[slopes.len() / 2] + slopes[(slopes.len() - 1) / 2]) / 2.0,
            blocks.len() as Tick * self.width,
        )
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pyramid {
    /// For each base width: the block being filled, and the scales that have been reached.
    rails: [(Option<Block>, Vec<Scale>); BASE_WIDTHS.len()],
}

impl Pyramid {
    /// The recent highs, with their times, on the scales of these widths.
    pub fn highs(&self, widths: RangeInclusive<Tick>) -> impl Iterator<Item = (Tick, f32)> {
        let scales = self
            .scales()
            .filter(move |scale| widths.contains(&scale.width));
        scales
            .flat_map(|scale| &scale.blocks)
            .map(|block| (block.high_at, block.high))
    }

    pub fn scales(&self) -> impl Iterator<Item = &Scale> {
        self.rails.iter().flat_map(|(_, scales)| scales)
    }

    /// Whether a scale's lows rise evenly, and have passed every high from before those rises.
    pub fn sets_record(&self, scale: &Scale) -> bool {
        scale.pattern().is_some_and(|pattern| {
            self.highs(0..=Tick::MAX)
                .all(|(time, high)| time >= pattern.first_low_at || high < scale.low())
        })
    }

    /// Adds the second that ends at `now`. For each block that this completes, `completed` gets its
    /// scale, and the largest release on that scale and the three below it.
    pub fn push(&mut self, now: Tick, second: Block, mut completed: impl FnMut(&Scale, f32)) {
        for (base, (open, scales)) in BASE_WIDTHS.into_iter().zip(&mut self.rails) {
            let filled = open.map_or(second, |open| {
                let gain =
                    (open.gains.iter().sum::<f32>() + second.gains.iter().sum::<f32>()) / 2.0;
                Block {
                    gains: [gain; 2],
                    lurch: 0.0,
                    ..open.then(second)
                }
            });
            *open = (!now.is_multiple_of(base)).then_some(filled);
            let mut rising = open.is_none().then_some(filled);
            for level in 0..DOUBLINGS {
                let Some(block) = rising else { break };
                if level == scales.len() {
                    scales.push(Scale {
                        width: base << level,
                        ..Scale::default()
                    });
                }
                let scale = &mut scales[level];
                scale.push(block);
                rising = scale.half.take().map(|first| first.then(block));
                scale.half = rising.is_none().then_some(block);
                let nearby = scales[level.saturating_sub(3)..=level]
                    .iter()
                    .map(|scale| scale.release)
                    .fold(0.0, f32::max);
                completed(&scales[level], nearby);
            }
        }
    }
}
