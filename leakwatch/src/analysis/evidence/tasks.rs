//! Threads and processes started during the observation, and whether they pile up.

use rustc_hash::FxHashMap;

use super::lives::{Life, net_rate};
use crate::analysis::site::{Names, site_of};
use crate::observation::{MIB, Seconds, StackId};
use crate::report::Site;

const MAX_FINISHED: usize = 50_000;

#[derive(Clone, Copy, Debug)]
pub struct Task {
    /// A thread id or a pid.
    pub id: u32,
    pub starter: u32,
    pub stack: Option<StackId>,
    pub born: Seconds,
    died: Option<Seconds>,
}

/// Tasks from one line whose number keeps rising.
pub struct Pile {
    pub per_second: f64,
    pub alive: Vec<Task>,
}

#[derive(Default)]
pub struct TaskLedger {
    alive: FxHashMap<u32, Task>,
    finished: Vec<Task>,
}

impl TaskLedger {
    pub fn start(&mut self, id: u32, starter: u32, stack: Option<StackId>, born: Seconds) {
        self.alive.insert(
            id,
            Task {
                id,
                starter,
                stack,
                born,
                died: None,
            },
        );
    }

    pub fn end(&mut self, id: u32, time: Seconds) {
        if let Some(task) = self
            .alive
            .remove(&id)
            .filter(|_| self.finished.len() < MAX_FINISHED)
        {
            self.finished.push(Task {
                died: Some(time),
                ..task
            });
        }
    }

    pub fn end_all_started_by(&mut self, starter: u32, time: Seconds) {
        let ids: Vec<_> = self
            .alive
            .values()
            .filter(|task| task.starter == starter)
            .map(|task| task.id)
            .collect();
        ids.into_iter().for_each(|id| self.end(id, time));
    }

    pub fn rewind(&mut self, moment: Seconds) {
        self.finished
            .iter_mut()
            .for_each(|task| task.died = task.died.filter(|died| *died <= moment));
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.alive
            .values()
            .chain(&self.finished)
            .filter_map(|task| task.stack)
    }

    pub fn piles(&self, names: &Names, moments: &[Seconds], observed_from: Seconds) -> Vec<Pile> {
        // The trend test expects bytes, and takes a few MiB for significant.
        const TASK: f64 = 4.0 * MIB as f64;
        let seconds = moments.last().map_or(0.0, |end| end - observed_from);
        let mut by_site: FxHashMap<Option<&Site>, Vec<&Task>> = FxHashMap::default();
        for task in self.alive.values().chain(&self.finished) {
            by_site
                .entry(site_of(names, task.stack))
                .or_default()
                .push(task);
        }
        let pile = |tasks: Vec<&Task>| {
            let lives: Vec<_> = tasks
                .iter()
                .map(|task| Life {
                    born: task.born,
                    died: task.died,
                    weight: TASK,
                })
                .collect();
            let per_second = net_rate(&lives, moments, observed_from) / TASK;
            let alive: Vec<Task> = tasks
                .into_iter()
                .filter(|task| task.died.is_none())
                .copied()
                .collect();
            // A pool that starts all at once is no pile.
            let births = || alive.iter().map(|task| task.born);
            let spread = births().fold(f64::MIN, f64::max) - births().fold(f64::MAX, f64::min);
            (per_second * seconds >= 1.9 && spread >= seconds / 4.0)
                .then_some(Pile { per_second, alive })
        };
        by_site.into_values().filter_map(pile).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piles(births: impl Iterator<Item = Seconds>, lifetime: Seconds) -> Vec<f64> {
        let mut ledger = TaskLedger::default();
        for (id, born) in (0..).zip(births) {
            ledger.start(id, 1, None, born);
            if born + lifetime < 20.0 {
                ledger.end(id, born + lifetime);
            }
        }
        let moments: Vec<_> = (0..=80).map(|tick| f64::from(tick) / 4.0).collect();
        ledger
            .piles(&Names::default(), &moments, 0.0)
            .iter()
            .map(|pile| pile.per_second.round())
            .collect()
    }

    #[test]
    fn only_a_rising_count_is_a_pile() {
        let each_fifth_of_a_second = || (0..100).map(|number| f64::from(number) / 5.0);
        assert_eq!(piles(each_fifth_of_a_second(), 1e9), [5.0]);
        assert!(
            piles(each_fifth_of_a_second(), 7.0).is_empty(),
            "each ends in time"
        );
        assert!(piles([3.0; 16].into_iter(), 1e9).is_empty(), "a pool");
    }
}
