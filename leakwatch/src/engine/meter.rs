//! Measures the memory of a set of processes: counters often, and the dear readings in the
//! background, as seldom as the budget demands.

use super::background::Background;
use super::processes::ProcessTable;
use super::survey::{self, Rollups, Survey, Surveyed};
use crate::analysis::evidence::usage::Usage;
use crate::analysis::policy::governor::{EACH_CHORE, Pacer};
use crate::clock;
use crate::health::Stage;
use crate::observation::{FileId, Measurement, Pid, Seconds, Segment};
use crate::probes::Probes;
use crate::target::shared::SharedMemory;

/// An ended process's pages take a moment to go, and until then the others' shares read too low.
const SETTLING: Seconds = 0.25;
/// A job whose processes never stop changing is rolled up all the same after this long.
const MAX_WAIT_FOR_CALM: Seconds = 30.0;
/// Reading counters costs the job nothing; this bounds our own CPU time.
const READING_SHARE: f64 = 0.02;
/// The first rounds come sooner, so that copying on write is noticed within seconds.
const EAGER_ROUNDS: u32 = 3;
/// Of the files that a job opens while a survey hangs.
const MAX_NEW_FILES: usize = 100_000;

/// How closely a process set is looked at.
#[derive(Clone, Copy)]
pub struct Pace {
    pub budget: f64,
    pub interval: Seconds,
    /// Read every process each time, also those that seem idle.
    pub is_thorough: bool,
    /// If not, only rollups show copying on write, and they get the time that malloc windows would have had.
    pub counts_copies: bool,
}

#[derive(Default)]
pub struct Meter {
    job_started_unix: Seconds,
    /// `None` before the first survey, and while a survey has it.
    shared: Option<SharedMemory>,
    new_files: Vec<FileId>,
    /// `None` until the first survey is in, or is given up on.
    pub segments: Option<Vec<Segment>>,
    survey: Background<Survey>,
    rollup: Background<Rollups>,
    readings: Pacer,
    rollups: Pacer,
    surveys: Pacer,
    /// Those still to be rolled up in this round.
    round: Vec<Pid>,
    round_began: Option<Seconds>,
    last_complete_round: Seconds,
    last_change: Seconds,
    rounds: u32,
}

fn has_forks(usage: &Usage) -> bool {
    usage
        .accounting
        .members
        .values()
        .any(|member| member.is_fork)
}

impl Meter {
    pub fn new(job_started_unix: Seconds) -> Self {
        Self {
            job_started_unix,
            last_complete_round: clock::now(),
            ..Self::default()
        }
    }

    pub fn hasten(&mut self) {
        self.readings = Pacer::default();
        self.surveys = Pacer::default();
    }

    pub fn read_by(&mut self, time: Seconds) {
        self.readings.hasten(time);
    }

    /// A process has joined or left.
    pub fn note_change(&mut self) {
        self.last_change = clock::now();
        self.readings.hasten(self.last_change + SETTLING);
    }

    pub fn note_shared_file(&mut self, file: FileId) {
        match &mut self.shared {
            Some(shared) => shared.note_use(file),
            None if self.new_files.len() < MAX_NEW_FILES => self.new_files.push(file),
            None => {}
        }
    }

    pub fn is_due(&self, now: Seconds) -> bool {
        self.readings.is_due(now)
    }

    pub fn has_results(&self) -> bool {
        self.survey.is_finished() || self.rollup.is_finished()
    }

    pub fn hangs(&self, now: Seconds) -> bool {
        self.survey.hangs(now) || self.rollup.hangs(now)
    }

    /// Attaching and detaching probes take every address space's lock, which a rollup holds for long.
    pub fn is_rolling_up(&self, now: Seconds) -> bool {
        self.rollup.is_running() && !self.rollup.hangs(now)
    }

    pub fn wants_rollups(&self, usage: &Usage, now: Seconds) -> bool {
        let is_calm = now - self.last_change >= SETTLING
            || now - self.last_complete_round > MAX_WAIT_FOR_CALM;
        !self.rollup.is_running() && self.rollups.is_due(now) && is_calm && has_forks(usage)
    }

    pub fn next_reading(&self) -> Seconds {
        self.readings.next()
    }

    /// What the background reads have found.
    pub fn collect(&mut self, processes: &mut ProcessTable, pace: Pace) -> Vec<Measurement> {
        let mut found = Vec::new();
        if let Some(Survey {
            mut shared,
            segments,
            descriptions,
            seconds,
        }) = self.survey.take()
        {
            for file in self.new_files.drain(..) {
                shared.note_use(file);
            }
            self.shared = Some(shared);
            for (pid, description) in descriptions {
                if let Some(tracked) = processes.get_mut(pid) {
                    tracked.describe(&description);
                }
            }
            // Each of its many reads holds the job up for a moment at most.
            self.surveys.done(
                clock::now() - seconds,
                clock::now(),
                pace.budget,
                pace.interval / 2.0,
            );
            if self.segments.replace(segments.clone()).is_none() {
                self.readings = Pacer::default();
            }
            found.push(Measurement::Segments(segments));
        }
        if let Some(Rollups {
            started,
            seconds,
            results,
        }) = self.rollup.take()
        {
            for (pid, result) in results {
                self.round.retain(|waiting| *waiting != pid);
                match result {
                    Some((counters, rollup)) => found.push(Measurement::Rollup {
                        pid,
                        counters,
                        rollup,
                    }),
                    None => self.last_change = clock::now(),
                }
            }
            let eagerness = if !pace.counts_copies {
                4.0
            } else if self.rounds < EAGER_ROUNDS && !pace.is_thorough {
                3.0
            } else {
                1.0
            };
            self.rollups.done(
                started,
                started + seconds,
                pace.budget * EACH_CHORE * eagerness,
                5.0 * pace.interval,
            );
            found.push(Measurement::Blocked(seconds));
        }
        found
    }

    pub fn measure(
        &mut self,
        usage: &Usage,
        processes: &mut ProcessTable,
        probes: &Probes,
        pace: Pace,
        may_roll_up: bool,
    ) -> Vec<Measurement> {
        // One reading late, so that a fork or exit during the last rollup has been heard of.
        let mut found = Vec::from_iter(self.settle_round());
        let started = clock::now();
        if self.surveys.is_due(started) && !self.survey.is_running() {
            found.extend(self.start_survey(usage, processes));
        }
        let mut wanted = Seconds::INFINITY;
        for (&pid, member) in &usage.accounting.members {
            let Some(tracked) = processes.get_mut(pid) else {
                continue;
            };
            // Another set may have read it meanwhile.
            let is_fresh = !pace.is_thorough && !tracked.is_reading_due(started);
            let counters = if is_fresh {
                Some(tracked.counters)
            } else {
                Stage::Counters.time(|| tracked.read(probes))
            };
            found.extend(counters.map(|counters| Measurement::Counters { pid, counters }));
            found.extend((member.role != tracked.role).then_some(Measurement::Role {
                pid,
                role: tracked.role,
            }));
            wanted = wanted.min(tracked.reading_interval());
        }
        // Shared memory that was there all along must not show up later as a step.
        if self.segments.is_some() || self.survey.hangs(started) {
            found.push(Measurement::Total);
        }
        // What no process's counters show is looked for at the set's own pace.
        let has_named_files = self
            .shared
            .as_ref()
            .is_none_or(SharedMemory::has_named_files)
            && self.has_segments();
        let is_all_in_counters = !pace.is_thorough && !has_forks(usage) && !has_named_files;
        let interval = if is_all_in_counters {
            wanted
        } else {
            wanted.min(pace.interval)
        };
        self.readings
            .done(started, clock::now(), READING_SHARE, interval);
        if may_roll_up && self.wants_rollups(usage, started) {
            self.start_rollups(usage, processes);
        }
        found
    }

    fn has_segments(&self) -> bool {
        self.segments
            .as_ref()
            .is_none_or(|segments| !segments.is_empty())
    }

    /// Most jobs have nothing to survey, and need no thread.
    fn start_survey(&mut self, usage: &Usage, processes: &ProcessTable) -> Option<Measurement> {
        let members: Vec<_> = usage.pids().filter_map(|pid| processes.get(pid)).collect();
        let mut shared = self
            .shared
            .take()
            .unwrap_or_else(|| SharedMemory::new(self.job_started_unix));
        for file in self.new_files.drain(..) {
            shared.note_use(file);
        }
        if !shared.has_named_files()
            && members
                .iter()
                .all(|one| !one.uses_shared_memory && !one.needs_description())
        {
            self.shared = Some(shared);
            self.segments = Some(Vec::new());
            return Some(Measurement::Segments(Vec::new()));
        }
        let members = members.into_iter().map(|tracked| Surveyed {
            process: tracked.process.clone(),
            uses_shared_memory: tracked.uses_shared_memory,
            needs_description: tracked.needs_description(),
        });
        let members = members.collect();
        self.survey.start(move || survey::survey(shared, members));
        None
    }

    fn start_rollups(&mut self, usage: &Usage, processes: &ProcessTable) {
        if self.round_began.is_none() {
            self.round = usage.accounting.sharers();
            self.round_began = Some(clock::now());
        }
        self.round.retain(|pid| processes.get(*pid).is_some());
        let waiting = self
            .round
            .iter()
            .filter_map(|pid| Some(processes.get(*pid)?.process.clone()))
            .collect();
        self.rollup.start(move || survey::roll_up(waiting));
    }

    /// Shares add up only if the same processes shared the pages throughout the round.
    fn settle_round(&mut self) -> Option<Measurement> {
        let began = self.round_began.filter(|_| !self.rollup.is_running())?;
        if self.last_change > began && began - self.last_complete_round <= MAX_WAIT_FOR_CALM {
            self.round_began = None;
            return Some(Measurement::RoundAbandoned);
        }
        if !self.round.is_empty() {
            return None;
        }
        self.rounds += 1;
        self.last_complete_round = clock::now();
        self.round_began = None;
        Some(Measurement::RoundComplete)
    }

    /// For a worker that joins in mid-round, and so has missed some of its rollups.
    pub fn abandon_round(&mut self) {
        self.last_change = clock::now() - SETTLING;
        if let Some(began) = &mut self.round_began {
            *began = began.min(self.last_change - SETTLING);
        }
    }
}
