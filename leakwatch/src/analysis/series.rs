//! A time series in bounded memory.

use crate::observation::{MIB, Seconds};

/// When it is full, older points are thinned to the lowest and highest of each stretch of time:
/// those are what a trend test needs.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Series<T> {
    points: Vec<(Seconds, T)>,
    capacity: usize,
}

impl<T: Copy> Series<T> {
    pub fn new(capacity: usize) -> Self {
        Self {
            points: Vec::new(),
            capacity,
        }
    }

    pub fn push(&mut self, time: Seconds, value: T, height: impl Fn(&T) -> f64) {
        if self.points.len() >= self.capacity {
            self.points = thin(&self.points, self.capacity / 2, height);
        }
        self.points.push((time, value));
    }

    /// For a whole life: the older a stretch, the more it is thinned, and a level one takes two points.
    pub fn push_ageing(&mut self, time: Seconds, value: T, height: impl Fn(&T) -> f64)
    where
        T: PartialEq,
    {
        const FINEST: Seconds = 30.0;
        if let [.., before, last] = &mut self.points[..]
            && (before.1, last.1) == (value, value)
        {
            last.0 = time;
            return;
        }
        if self.points.len() >= self.capacity {
            let octaves = |then: Seconds| (1.0 + (time - then) / FINEST).log2();
            let per_octave = (self.capacity / 3) as f64 / octaves(self.points[0].0);
            self.points = extremes(
                &self.points,
                |then| (octaves(then) * per_octave) as u64,
                height,
            );
        }
        self.points.push((time, value));
    }

    /// With the last point before `time`, so that a level stretch is not lost.
    pub fn since(&self, time: Seconds) -> Vec<(Seconds, T)> {
        let mut points = self.points[self
            .points
            .partition_point(|point| point.0 <= time)
            .saturating_sub(1)..]
            .to_vec();
        points
            .iter_mut()
            .take(1)
            .for_each(|first| first.0 = first.0.max(time));
        points
    }

    pub fn points(&self) -> &[(Seconds, T)] {
        &self.points
    }

    /// When it last stood within a MiB of the most that it had in its last `seconds`.
    pub fn last_top(&self, seconds: Seconds, bytes: impl Fn(&T) -> u64) -> Option<Seconds> {
        let end = self.points().last()?.0;
        let mut recent = self
            .points()
            .iter()
            .rev()
            .take_while(|(time, _)| end - time <= seconds);
        let top = recent.clone().map(|(_, value)| bytes(value)).max()?;
        recent
            .find(|(_, value)| bytes(value).saturating_add(MIB) >= top)
            .map(|(time, _)| *time)
    }

    pub fn truncate(&mut self, until: Seconds) {
        self.points.retain(|(time, _)| *time <= until);
    }

    pub fn values_since_mut(&mut self, since: Seconds) -> impl Iterator<Item = &mut T> {
        self.points
            .iter_mut()
            .filter(move |(time, _)| *time >= since)
            .map(|(_, value)| value)
    }

    pub fn project(&self, height: impl Fn(&T) -> f64) -> Vec<(Seconds, f64)> {
        self.points
            .iter()
            .map(|(time, value)| (*time, height(value)))
            .collect()
    }
}

/// About `wanted` points, the first and the last among them.
pub fn thin<T: Copy>(
    points: &[(Seconds, T)],
    wanted: usize,
    height: impl Fn(&T) -> f64,
) -> Vec<(Seconds, T)> {
    let Some((first, last)) = points
        .first()
        .zip(points.last())
        .filter(|_| points.len() > wanted)
    else {
        return points.to_vec();
    };
    let stretch = (last.0 - first.0) / (wanted / 2).max(1) as f64;
    extremes(points, |time| ((time - first.0) / stretch) as u64, height)
}

/// The last value up to `time`.
pub fn value_at(points: &[(Seconds, f64)], time: Seconds) -> Option<f64> {
    points[..points.partition_point(|point| point.0 <= time + 1e-6)]
        .last()
        .map(|point| point.1)
}

/// At every time that any part has. A part that begins late counts as level until then.
pub fn sum(parts: &[Vec<(Seconds, f64)>]) -> Vec<(Seconds, f64)> {
    let mut times: Vec<_> = parts.iter().flatten().map(|point| point.0).collect();
    times.sort_by(f64::total_cmp);
    let total = |time| {
        parts
            .iter()
            .filter_map(|part| value_at(part, time).or(Some(part.first()?.1)))
            .sum()
    };
    times.into_iter().map(|time| (time, total(time))).collect()
}

/// The values at `count` even intervals, between the points around each.
pub fn resample(points: &[(Seconds, f64)], count: usize) -> Vec<f64> {
    let [first, .., last] = points else {
        return Vec::new();
    };
    let value_at = |index: usize| {
        let time = first.0 + (last.0 - first.0) * index as f64 / (count - 1) as f64;
        let next = points
            .partition_point(|point| point.0 < time)
            .clamp(1, points.len() - 1);
        let (before, after) = (points[next - 1], points[next]);
        before.1 + (after.1 - before.1) * (time - before.0) / (after.0 - before.0).max(f64::EPSILON)
    };
    (0..count).map(value_at).collect()
}

fn extremes<T: Copy>(
    points: &[(Seconds, T)],
    stretch_of: impl Fn(Seconds) -> u64,
    height: impl Fn(&T) -> f64,
) -> Vec<(Seconds, T)> {
    let [first, between @ .., last] = points else {
        return points.to_vec();
    };
    let mut kept = vec![*first];
    for run in between.chunk_by(|earlier, later| stretch_of(earlier.0) == stretch_of(later.0)) {
        let by_height = |a: &usize, b: &usize| height(&run[*a].1).total_cmp(&height(&run[*b].1));
        let (lowest, highest) = (
            (0..run.len()).min_by(by_height),
            (0..run.len()).max_by(by_height),
        );
        kept.extend(
            run.iter()
                .enumerate()
                .filter(|(index, _)| [lowest, highest].contains(&Some(*index)))
                .map(|(_, point)| point),
        );
    }
    kept.push(*last);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_keeps_its_recent_past_in_detail() {
        let mut series = Series::new(1024);
        (0..1_000_000).for_each(|step| {
            series.push_ageing(f64::from(step), f64::from(step % 100), |value| *value)
        });
        assert!(series.points().len() <= 1024 && series.points()[0].0 == 0.0);
        assert!(series.since(999_400.0).len() > 100);
    }

    #[test]
    fn stays_bounded_and_keeps_the_extremes_and_the_ends() {
        let mut series = Series::new(64);
        for step in 0..100_000 {
            let value = if step == 777 {
                -5.0
            } else {
                f64::from(step % 100)
            };
            series.push(f64::from(step), value, |value| *value);
        }
        let points = series.points();
        assert!(points.len() <= 64);
        assert!(points.contains(&(777.0, -5.0)));
        assert_eq!((points[0].0, points[points.len() - 1].0), (0.0, 99_999.0));
    }
}
