//! A job's memory with shared pages counted once.
//!
//! Summed RSS counts a fork's inherited pages again, and does not move under copy-on-write. Rollups
//! are exact but slow. So each process's share is carried forward by its cheap counters, and is
//! corrected whenever a round of rollups completes.

use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

use crate::analysis::series::Series;
use crate::observation::{Counters, Pid, Role, Rollup, Seconds};
use crate::report::MemoryByType;

const MAX_DEPARTED: usize = 256;
/// How long a program may take to free its memory on its way out.
pub const TEARDOWN: Seconds = 5.0;
/// Points kept of the job and of each process: while it is investigated, and otherwise.
const DETAILED_POINTS: (usize, usize) = (1200, 96);
const IDLE_POINTS: (usize, usize) = (16, 16);

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Reading {
    pub bytes: MemoryByType,
    pub address_space: u64,
}

pub struct Member {
    pub name: String,
    /// `None` if the parent is not part of the job.
    pub parent: Option<Pid>,
    pub is_fork: bool,
    pub role: Role,
    pub series: Series<Counters>,
    pub last: Counters,
    share: f64,
    /// The part of `share` that goes when the process does.
    private: f64,
}

pub struct Accounting {
    pub members: BTreeMap<Pid, Member>,
    /// The last to leave, in case theirs was the job's end.
    departed: VecDeque<(Seconds, Pid, Member)>,
    pub series: Series<Reading>,
    /// Shares of ended processes that passed to those still running.
    bequeathed: f64,
    shared: u64,
    /// For each process rolled up in this round, how far its share and private part were off.
    corrections: FxHashMap<Pid, (f64, f64)>,
    /// Forks that were there from the start have an unknown share until the first round.
    pub level_is_known: bool,
    /// By how much the last round corrected the level, once it was known.
    pub last_correction: f64,
    /// By how much the first round raised the level. Whoever keeps a longer history takes it.
    pub first_correction: Option<i64>,
    process_points: usize,
}

fn own(counters: &Counters) -> f64 {
    (counters.anonymous + counters.swap) as f64
}

impl Default for Accounting {
    fn default() -> Self {
        Self {
            members: BTreeMap::new(),
            departed: VecDeque::new(),
            series: Series::new(IDLE_POINTS.0),
            bequeathed: 0.0,
            shared: 0,
            corrections: FxHashMap::default(),
            level_is_known: true,
            last_correction: 0.0,
            first_correction: None,
            process_points: IDLE_POINTS.1,
        }
    }
}

impl Accounting {
    /// Begins every series anew.
    pub fn restart(&mut self, in_detail: bool) {
        let (points, process_points) = if in_detail {
            DETAILED_POINTS
        } else {
            IDLE_POINTS
        };
        let latest = self.series.points().last().copied();
        (self.series, self.process_points) = (Series::new(points), process_points);
        latest
            .into_iter()
            .for_each(|(time, reading)| self.series.push(time, reading, |_| 0.0));
        self.members
            .values_mut()
            .for_each(|member| member.series = Series::new(process_points));
    }

    /// Also for a process that has exec'd. A fork's parent should have just been updated.
    pub fn join(&mut self, pid: Pid, name: &str, parent: Pid, is_fork: bool, counters: Counters) {
        self.remove(pid);
        let known_parent = self.members.get(&parent);
        let is_fork = is_fork && known_parent.is_some();
        let inherited = known_parent
            .filter(|_| is_fork)
            .map_or(0.0, |parent| own(&parent.last));
        let share = (own(&counters) - inherited).max(0.0)
            + if is_fork { counters.copied as f64 } else { 0.0 };
        self.level_is_known &= !(is_fork && self.series.points().is_empty());
        let (name, parent, series) = (
            name.to_owned(),
            known_parent.map(|_| parent),
            Series::new(self.process_points),
        );
        self.members.insert(
            pid,
            Member {
                name,
                parent,
                is_fork,
                role: Role::default(),
                series,
                last: counters,
                share,
                private: share,
            },
        );
    }

    fn remove(&mut self, pid: Pid) -> Option<Member> {
        self.members
            .remove(&pid)
            .inspect(|member| self.bequeathed += member.share - member.private)
    }

    pub fn leave(&mut self, pid: Pid, time: Seconds) {
        let Some(member) = self.remove(pid) else {
            return;
        };
        self.departed
            .retain(|(left, ..)| time - left < 2.0 * TEARDOWN);
        if self.departed.len() < MAX_DEPARTED {
            self.departed.push_back((time, pid, member));
        }
    }

    /// Forgets the release of memory with which a job ends, which would hide all its growth.
    /// Returns the moment that it went back to.
    pub fn rewind_teardown(&mut self) -> Option<Seconds> {
        let moment = self
            .series
            .last_top(TEARDOWN, |reading| reading.bytes.held())?;
        self.series.truncate(moment);
        self.members.extend(
            self.departed
                .drain(..)
                .filter(|(left, ..)| *left >= moment)
                .map(|(_, pid, member)| (pid, member)),
        );
        self.members
            .values_mut()
            .for_each(|member| member.series.truncate(moment));
        Some(moment)
    }

    pub fn update(&mut self, pid: Pid, time: Seconds, counters: Counters) {
        let Some(member) = self.members.get_mut(&pid) else {
            return;
        };
        let gained = own(&counters) - own(&member.last)
            + counters.copied.saturating_sub(member.last.copied) as f64;
        // Dropping inherited pages frees nothing while others still map them.
        member.share = (member.share + gained).max(0.0);
        member.private = (member.private + gained).clamp(0.0, member.share);
        member.last = counters;
        member.series.push(time, counters, own);
    }

    pub fn set_shared(&mut self, bytes: u64) {
        self.shared = bytes;
    }

    /// The processes that share anonymous pages, and so need rollups.
    pub fn sharers(&self) -> Vec<Pid> {
        let forks = self.members.iter().filter(|(_, member)| member.is_fork);
        let mut found: Vec<_> = forks
            .flat_map(|(pid, member)| [Some(*pid), member.parent])
            .flatten()
            .collect();
        found.sort_unstable();
        found.dedup();
        found.retain(|pid| self.members.contains_key(pid));
        found
    }

    /// `counters` are those of the rollup's moment, which may be older than the last update.
    pub fn note_rollup(&mut self, pid: Pid, counters: &Counters, rollup: Rollup) {
        if let Some(member) = self.members.get(&pid) {
            let since = own(&member.last) - own(counters);
            let share = rollup.proportional as f64 + since - member.share;
            self.corrections
                .insert(pid, (share, rollup.private as f64 + since - member.private));
        }
    }

    /// Each process's share as it is known, from which another accounting can carry on.
    pub fn as_rollups(&self) -> impl Iterator<Item = (Pid, Rollup)> {
        let mut bequeathed = self.bequeathed;
        self.members.iter().map(move |(pid, member)| {
            let proportional = (member.share + std::mem::take(&mut bequeathed)) as u64;
            (
                *pid,
                Rollup {
                    proportional,
                    private: member.private as u64,
                },
            )
        })
    }

    pub fn abandon_round(&mut self) {
        self.corrections.clear();
    }

    pub fn complete_round(&mut self) {
        let before = self.anonymous_and_swap();
        self.bequeathed = 0.0;
        for (pid, (share, private)) in self.corrections.drain() {
            if let Some(member) = self.members.get_mut(&pid) {
                member.share = (member.share + share).max(0.0);
                member.private = (member.private + private).clamp(0.0, member.share);
            }
        }
        if std::mem::replace(&mut self.level_is_known, true) {
            self.last_correction = self.anonymous_and_swap() - before;
        } else {
            // That was there all along: it is not growth.
            let unseen = (self.anonymous_and_swap() - before) as i64;
            self.first_correction = Some(unseen);
            self.series
                .values_since_mut(Seconds::NEG_INFINITY)
                .for_each(|reading| {
                    reading.bytes.anonymous = reading.bytes.anonymous.saturating_add_signed(unseen)
                });
        }
    }

    fn anonymous_and_swap(&self) -> f64 {
        self.bequeathed
            + self
                .members
                .values()
                .map(|member| member.share)
                .sum::<f64>()
    }

    pub fn record(&mut self, time: Seconds) -> Option<Reading> {
        if !self.members.values().any(|member| member.is_fork) {
            // With nothing shared, the counters are the truth.
            (self.bequeathed, self.level_is_known) = (0.0, true);
            self.members.values_mut().for_each(|member| {
                (member.share, member.private) = (own(&member.last), own(&member.last))
            });
        }
        let unforked = || {
            self.members
                .values()
                .filter(|member| !member.is_fork)
                .map(|member| member.last)
        };
        let total = self.anonymous_and_swap() as u64;
        let swap = unforked()
            .map(|counters| counters.swap)
            .sum::<u64>()
            .min(total);
        // Like processes map the same libraries, so the largest stands for all.
        let file = self.members.values().map(|member| member.last.file).max()?;
        let bytes = MemoryByType {
            anonymous: total - swap,
            shared: self.shared,
            swap,
            file,
        };
        let reading = Reading {
            bytes,
            address_space: unforked().map(|counters| counters.address_space).sum(),
        };
        self.series
            .push(time, reading, |reading| reading.bytes.held() as f64);
        Some(reading)
    }

    pub fn latest(&self) -> Option<MemoryByType> {
        self.series
            .points()
            .last()
            .map(|(_, reading)| reading.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(anonymous: u64, copied: u64) -> Counters {
        Counters {
            anonymous,
            copied,
            ..Counters::default()
        }
    }

    fn held(job: &mut Accounting) -> u64 {
        job.record(0.0).unwrap().bytes.held()
    }

    #[test]
    fn a_fork_adds_only_what_it_copies_and_takes_that_away_again() {
        let mut job = Accounting::default();
        job.join(1, "python", 0, true, counters(1000, 0));
        assert_eq!(held(&mut job), 1000);
        job.join(2, "worker", 1, true, counters(1000, 0));
        job.join(3, "worker", 1, true, counters(1000, 0));
        assert_eq!(held(&mut job), 1000);
        job.update(2, 1.0, counters(1000, 100));
        assert_eq!(held(&mut job), 1100);
        for (pid, proportional, private) in [(1, 350, 0), (2, 400, 100), (3, 350, 0)] {
            job.note_rollup(
                pid,
                &counters(1000, 0),
                Rollup {
                    proportional,
                    private,
                },
            );
        }
        job.complete_round();
        assert_eq!(held(&mut job), 1100);
        job.leave(2, 2.0);
        assert_eq!(held(&mut job), 1000);
    }

    #[test]
    fn what_old_workers_had_copied_before_we_came_is_not_growth() {
        let mut job = Accounting::default();
        job.join(1, "python", 0, false, counters(1000, 0));
        job.join(2, "worker", 1, true, counters(1000, 0));
        held(&mut job);
        job.note_rollup(
            1,
            &counters(1000, 0),
            Rollup {
                proportional: 800,
                private: 600,
            },
        );
        job.note_rollup(
            2,
            &counters(1000, 0),
            Rollup {
                proportional: 800,
                private: 600,
            },
        );
        job.complete_round();
        assert_eq!(held(&mut job), 1600);
        assert_eq!(job.series.points()[0].1.bytes.held(), 1600);
    }
}
