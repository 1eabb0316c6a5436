//! Measures the memory of a set of processes: counters often, and the dear readings as seldom as
//! the budget demands.

use super::processes::ProcessTable;
use crate::analysis::evidence::accounting::Accounting;
use crate::analysis::policy::governor::{EACH_CHORE, Pacer};
use crate::clock;
use crate::observation::{FileId, Pid, Seconds, Segment};
use crate::probes::Probes;
use crate::target::shared::SharedMemory;

/// An ended process's pages take a moment to go, and until then the others' shares read too low.
const SETTLING: Seconds = 0.25;
/// A job whose processes never stop changing is rolled up all the same after this long.
const MAX_WAIT_FOR_CALM: Seconds = 30.0;
const MAX_ROLLUP_SLICE: Seconds = 0.1;
/// Reading counters costs the job nothing; this bounds our own CPU time.
const READING_SHARE: f64 = 0.02;
/// The first rounds come sooner, so that copying on write is noticed within seconds.
const EAGER_ROUNDS: u32 = 3;

/// How closely a process set is looked at.
#[derive(Clone, Copy)]
pub struct Pace {
    pub budget: f64,
    pub interval: Seconds,
    /// Read every process each time, also those that seem idle.
    pub is_thorough: bool,
}

#[derive(Default)]
pub struct Measured {
    pub stall: Seconds,
    pub segments: Option<Vec<Segment>>,
}

pub struct Meter {
    pub accounting: Accounting,
    shared: SharedMemory,
    readings: Pacer,
    rollups: Pacer,
    segment_scans: Pacer,
    /// Those still to be rolled up in this round.
    round: Vec<Pid>,
    round_began: Seconds,
    last_complete_round: Seconds,
    last_change: Seconds,
    rounds: u32,
}

impl Meter {
    pub fn new(started_unix: Seconds) -> Self {
        Self {
            accounting: Accounting::default(),
            shared: SharedMemory::new(started_unix),
            readings: Pacer::default(),
            rollups: Pacer::default(),
            segment_scans: Pacer::default(),
            round: Vec::new(),
            round_began: 0.0,
            last_complete_round: clock::now(),
            last_change: 0.0,
            rounds: 0,
        }
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.accounting.members.keys().copied().collect()
    }

    /// The investigation needs a first list of segments to compare with.
    pub fn begin_investigation(&mut self) {
        (self.readings, self.segment_scans) = Default::default();
        self.accounting.restart(true);
    }

    fn read(&mut self, pid: Pid, processes: &mut ProcessTable, probes: &Probes) {
        if let Some(counters) = processes.get_mut(pid).and_then(|tracked| tracked.read(probes)) {
            self.accounting.update(pid, clock::now(), counters);
        }
    }

    pub fn join(&mut self, pid: Pid, processes: &mut ProcessTable, probes: &Probes) {
        let parent = processes.get(pid).and_then(|tracked| tracked.parent).unwrap_or(0);
        self.read(parent, processes, probes);
        let Some(tracked) = processes.get_mut(pid) else { return };
        let counters = tracked.read(probes).unwrap_or_default();
        self.accounting.join(pid, &tracked.stat.name, parent, tracked.stat.is_fork, counters);
        if !self.accounting.series.points().is_empty() {
            self.last_change = clock::now();
            self.readings.hasten(self.last_change + SETTLING);
        }
    }

    pub fn leave(&mut self, pid: Pid, time: Seconds) {
        self.accounting.leave(pid, time);
        self.last_change = clock::now();
        self.readings.hasten(self.last_change + SETTLING);
    }

    pub fn note_shared_file(&mut self, file: Option<FileId>) {
        file.into_iter().for_each(|file| self.shared.note_use(file));
    }

    pub fn is_due(&self, now: Seconds) -> bool {
        self.readings.is_due(now)
    }

    pub fn wants_rollups(&self, now: Seconds) -> bool {
        let is_calm = now - self.last_change >= SETTLING || now - self.last_complete_round > MAX_WAIT_FOR_CALM;
        self.rollups.is_due(now) && is_calm && self.has_forks()
    }

    fn has_forks(&self) -> bool {
        self.accounting.members.values().any(|member| member.is_fork)
    }

    pub fn next_reading(&self) -> Seconds {
        self.readings.next()
    }

    pub fn measure(&mut self, processes: &mut ProcessTable, probes: &Probes, pace: Pace, may_stall: bool) -> Measured {
        let mut measured = Measured::default();
        // One tick late, so that a fork or exit during the last rollup has been heard of.
        self.settle_round();
        let started = clock::now();
        if self.segment_scans.is_due(started) {
            let segments = self.scan_segments(processes);
            self.accounting.set_shared(segments.iter().map(|segment| segment.bytes).sum());
            // Each of its many reads holds the job up for a moment at most.
            self.segment_scans.done(started, clock::now(), pace.budget, pace.interval * 0.9);
            measured.segments = Some(segments);
        }
        let started = clock::now();
        for pid in self.pids() {
            match processes.get(pid) {
                // Another process set may have read it meanwhile.
                Some(tracked) if !pace.is_thorough && !tracked.is_reading_due(started) => {
                    self.accounting.update(pid, started, tracked.counters)
                }
                _ => self.read(pid, processes, probes),
            }
        }
        self.accounting.record(clock::now());
        let members = self.accounting.members.keys().filter_map(|pid| processes.get(*pid));
        let wanted = members.map(|tracked| tracked.reading_interval()).fold(Seconds::INFINITY, f64::min);
        // What no process's counters show is looked for at the process set's own pace.
        let is_all_in_counters = !pace.is_thorough && !self.has_forks() && !self.shared.has_named_files();
        self.readings.done(
            started,
            clock::now(),
            READING_SHARE,
            if is_all_in_counters { wanted } else { wanted.min(pace.interval) },
        );
        if may_stall && self.wants_rollups(started) {
            let started = clock::now();
            self.roll_up(processes, probes);
            measured.stall = clock::now() - started;
            let eagerness = if self.rounds < EAGER_ROUNDS && !pace.is_thorough { 3.0 } else { 1.0 };
            self.rollups.done(started, clock::now(), pace.budget * EACH_CHORE * eagerness, 5.0 * pace.interval);
        }
        measured
    }

    fn scan_segments(&mut self, processes: &ProcessTable) -> Vec<Segment> {
        let members = || self.accounting.members.keys().filter_map(|pid| processes.get(*pid));
        let mut users =
            members().filter(|tracked| tracked.uses_shared_memory).map(|tracked| &*tracked.process).peekable();
        if users.peek().is_none() && !self.shared.has_named_files() {
            return Vec::new();
        }
        let witness = members().find(|tracked| tracked.process.is_alive());
        witness.map(|witness| self.shared.segments(&witness.process, users)).unwrap_or_default()
    }

    fn roll_up(&mut self, processes: &mut ProcessTable, probes: &Probes) {
        let started = clock::now();
        if self.round.is_empty() {
            (self.round, self.round_began) = (self.accounting.sharers(), started);
        }
        while clock::now() - started < MAX_ROLLUP_SLICE
            && let Some(pid) = self.round.pop()
        {
            let rollup = processes.get(pid).map(|tracked| tracked.process.rollup());
            self.read(pid, processes, probes);
            match rollup {
                Some(Ok(rollup)) => self.accounting.note_rollup(pid, rollup),
                _ => self.last_change = clock::now(),
            }
        }
    }

    /// Shares add up only if the same processes shared the pages throughout the round.
    fn settle_round(&mut self) {
        if self.round_began == 0.0 {
            return;
        }
        let is_overdue = self.round_began - self.last_complete_round > MAX_WAIT_FOR_CALM;
        if self.last_change > self.round_began && !is_overdue {
            self.accounting.abandon_round();
            (self.round, self.round_began) = (Vec::new(), 0.0);
        } else if self.round.is_empty() {
            self.accounting.complete_round();
            self.rounds += 1;
            (self.last_complete_round, self.round_began) = (clock::now(), 0.0);
        }
    }
}
