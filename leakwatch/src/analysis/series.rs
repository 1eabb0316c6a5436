//! A time series in bounded memory.

use crate::observation::Seconds;

/// When it is full, older points are thinned to the lowest and highest of each stretch of time:
/// those are what a trend test needs.
#[derive(Clone, Debug)]
pub struct Series<T> {
    points: Vec<(Seconds, T)>,
    capacity: usize,
}

impl<T: Copy> Series<T> {
    pub fn new(capacity: usize) -> Self {
        Self { points: Vec::new(), capacity }
    }

    pub fn push(&mut self, time: Seconds, value: T, height: impl Fn(&T) -> f64) {
        if self.points.len() >= self.capacity {
            self.points = thin(&self.points, self.capacity / 2, height);
        }
        self.points.push((time, value));
    }

    pub fn points(&self) -> &[(Seconds, T)] {
        &self.points
    }

    pub fn truncate(&mut self, until: Seconds) {
        self.points.retain(|(time, _)| *time <= until);
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.points.iter_mut().map(|(_, value)| value)
    }

    pub fn project(&self, height: impl Fn(&T) -> f64) -> Vec<(Seconds, f64)> {
        self.points.iter().map(|(time, value)| (*time, height(value))).collect()
    }
}

/// About `wanted` points, the first and the last among them.
pub fn thin<T: Copy>(points: &[(Seconds, T)], wanted: usize, height: impl Fn(&T) -> f64) -> Vec<(Seconds, T)> {
    let [first, between @ .., last] = points else { return points.to_vec() };
    if points.len() <= wanted {
        return points.to_vec();
    }
    let stretch = (last.0 - first.0) / (wanted / 2).max(1) as f64;
    let stretch_of = |time: Seconds| ((time - first.0) / stretch) as u64;
    let mut kept = vec![*first];
    for run in between.chunk_by(|earlier, later| stretch_of(earlier.0) == stretch_of(later.0)) {
        let by_height = |a: &usize, b: &usize| height(&run[*a].1).total_cmp(&height(&run[*b].1));
        let (lowest, highest) = ((0..run.len()).min_by(by_height), (0..run.len()).max_by(by_height));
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
    fn stays_bounded_and_keeps_the_extremes_and_the_ends() {
        let mut series = Series::new(64);
        for step in 0..100_000 {
            let value = if step == 777 { -5.0 } else { f64::from(step % 100) };
            series.push(f64::from(step), value, |value| *value);
        }
        let points = series.points();
        assert!(points.len() <= 64);
        assert!(points.contains(&(777.0, -5.0)));
        assert_eq!((points[0].0, points[points.len() - 1].0), (0.0, 99_999.0));
    }
}
