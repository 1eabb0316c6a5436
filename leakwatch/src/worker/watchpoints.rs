//! Keeps watchpoints on the words that the planner names, in all threads, within their share of the budget.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::faults::Faults;
use super::journal::Journal;
use super::sampled::SampledSet;
use crate::clock;
use crate::health::ReadFailure;
use crate::observation::{Event, Fact, GapCode, Pid, Seconds, WatchTarget, WordKind};
use crate::probes::taps::{Length, Tap, Tapped};
use crate::probes::{Watchpoint, WatchpointProgram, string_tick_cost};
use crate::target::{Memory, Process};

/// What one debug register adds each time that a thread gets a CPU: 2 µs in KVM, and a margin.
const SWITCH_COST: Seconds = 3e-6;
/// Of the budget, for those switches and for slowed string instructions.
const SHARE: f64 = 0.25;
/// The most that can be saved up, which is also there at the start: the budget of this long.
const SAVED_SECONDS: Seconds = 3.0;
/// Each takes a descriptor for each word.
const MAX_THREADS: usize = 512;

/// Without BPF each also takes a thread and a buffer, so only the busiest threads get one.
const MAX_TAPPED_THREADS: usize = 6;

enum Watch {
    Program { _open: Watchpoint },
    Tap(Tap),
}

struct Armed {
    target: WatchTarget,
    /// With how often each thread had been given a CPU when it was last charged for.
    threads: BTreeMap<Pid, (Watch, u64)>,
    length: Length,
    /// The length that the journal was last told.
    noted: u64,
}

pub struct Watchpoints {
    /// `None` without BPF.
    program: Option<Result<WatchpointProgram, String>>,
    armed: BTreeMap<(Pid, u64), Armed>,
    credit: Seconds,
    max_credit: Seconds,
    string_tick_cost: Option<Seconds>,
    tended: Seconds,
}

impl Watchpoints {
    pub fn new(program: Option<Result<u32, String>>, budget: f64) -> Self {
        let program =
            program.map(|id| WatchpointProgram::by_id(id?).map_err(|error| error.to_string()));
        Self {
            program,
            armed: BTreeMap::new(),
            credit: budget * SAVED_SECONDS,
            max_credit: budget * SAVED_SECONDS,
            string_tick_cost: None,
            tended: clock::now(),
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.armed.retain(|(owner, _), _| *owner != pid);
    }

    pub fn tend(
        &mut self,
        wanted: &[(Pid, WatchTarget)],
        journal: &mut Journal,
        sampled: &SampledSet,
        faults: Option<&Faults>,
    ) {
        let now = clock::now();
        let earned =
            (now - std::mem::replace(&mut self.tended, now)) * journal.state().setup.budget * SHARE;
        let stall = self.count_switches(sampled) as f64 * SWITCH_COST;
        self.charge(stall, journal);
        self.credit = (self.credit + earned).min(self.max_credit);
        if crate::arch::WATCHPOINT_PRECEDES_STORE {
            self.note_lengths(journal, sampled);
        }
        self.keep_only(
            if self.credit < 0.0 { &[] } else { wanted },
            journal,
            sampled,
        );
        for &(pid, target) in wanted {
            if let Err(cause) = self.arm(pid, target, journal, sampled, faults) {
                ReadFailure::Watchpoint.count();
                let message = format!(
                    "No hardware watchpoint could be set ({cause}), so the lines that store into holders may be unknown."
                );
                journal.note_gap(GapCode::NoWatchpoints, message);
            }
        }
    }

    /// A job that does little but copy cannot wait until it is next tended.
    pub fn note_string_tick(
        &mut self,
        tick: &Event<()>,
        journal: &mut Journal,
        sampled: &SampledSet,
    ) {
        if !journal
            .state()
            .ledgers
            .stores
            .was_watched(tick.pid, tick.time)
        {
            return;
        }
        let stall = *self.string_tick_cost.get_or_insert_with(string_tick_cost);
        self.charge(stall, journal);
        if self.credit < 0.0 {
            self.keep_only(&[], journal, sampled);
        }
    }

    fn charge(&mut self, stall: Seconds, journal: &mut Journal) {
        if stall > 0.0 {
            self.credit -= stall;
            journal.note(Fact::Stall(stall));
        }
    }

    /// And of those, only the words whose objects still live.
    fn keep_only(
        &mut self,
        wanted: &[(Pid, WatchTarget)],
        journal: &mut Journal,
        sampled: &SampledSet,
    ) {
        for (pid, word) in self.armed.keys().copied().collect::<Vec<_>>() {
            let target = self.armed[&(pid, word)].target;
            let is_intact = is_intact(target, sampled.readable(pid).map(|(_, memory)| memory));
            if !is_intact || !wanted.contains(&(pid, target)) {
                self.armed.remove(&(pid, word));
                journal.note(Fact::WatchpointCleared {
                    pid,
                    word,
                    is_intact,
                });
            }
        }
    }

    fn note_lengths(&mut self, journal: &mut Journal, sampled: &SampledSet) {
        for (&(pid, word), armed) in &mut self.armed {
            if armed.target.kind == WordKind::Length
                && let Some((_, memory)) = sampled.readable(pid)
                && is_intact(armed.target, Some(memory))
                && let Some(length) = memory.resident_value(word)
                && std::mem::replace(&mut armed.noted, length) != length
            {
                journal.note(Fact::WatchedLength { pid, word, length });
            }
        }
    }

    fn count_switches(&mut self, sampled: &SampledSet) -> u64 {
        let (mut switches, mut read) = (0, BTreeMap::new());
        for ((pid, _), armed) in &mut self.armed {
            let Some((process, _)) = sampled.readable(*pid) else {
                continue;
            };
            armed.threads.retain(|thread, (_, charged)| {
                let Some(now) = *read
                    .entry(*thread)
                    .or_insert_with(|| process.switches_of(*thread))
                else {
                    return false;
                };
                switches += now.saturating_sub(std::mem::replace(charged, now));
                true
            });
        }
        switches
    }

    /// Also for a word that is watched already, whose process may have new threads.
    fn arm(
        &mut self,
        pid: Pid,
        target: WatchTarget,
        journal: &mut Journal,
        sampled: &SampledSet,
        faults: Option<&Faults>,
    ) -> Result<(), String> {
        let program = self
            .program
            .as_ref()
            .map(|program| program.as_ref().map_err(String::clone))
            .transpose()?;
        let Some((process, memory)) = sampled.readable(pid) else {
            return Ok(());
        };
        if !self.armed.contains_key(&(pid, target.word)) {
            let value = memory
                .resident_value(target.word)
                .filter(|_| is_intact(target, Some(memory)) && self.credit > self.max_credit / 2.0);
            let Some(value) = value else { return Ok(()) };
            let length = if target.kind == WordKind::Length {
                value
            } else {
                0
            };
            journal.note(Fact::WatchpointSet {
                pid,
                target,
                length,
            });
            self.armed.insert(
                (pid, target.word),
                Armed {
                    target,
                    threads: BTreeMap::new(),
                    length: Length::new(length),
                    noted: length,
                },
            );
        }
        let Some(armed) = self.armed.get_mut(&(pid, target.word)) else {
            return Ok(());
        };
        armed
            .threads
            .retain(|_, (watch, _)| !matches!(watch, Watch::Tap(tap) if tap.has_ended()));
        let added = match (program, faults.and_then(|faults| faults.tapped(pid))) {
            (Some(program), _) => armed.run_program(process, program),
            (None, Some(tapped)) => armed.tap(tapped),
            (None, None) => Ok(()),
        };
        added.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSPC) => "the debug registers are taken, perhaps by a debugger".into(),
            _ => error.to_string(),
        })
    }
}

/// Whether the object that the word belongs to still lives.
fn is_intact(target: WatchTarget, memory: Option<&Memory>) -> bool {
    target
        .owner
        .is_none_or(|owner| memory.is_some_and(|memory| owner.length(memory).is_some()))
}

impl Armed {
    fn run_program(&mut self, process: &Process, program: &WatchpointProgram) -> io::Result<()> {
        let (mut threads, word) = (process.threads(), self.target.word);
        let is_capped = threads.len() > MAX_THREADS;
        threads.truncate(MAX_THREADS);
        self.add_threads(process, threads, |thread| {
            Ok(Watch::Program {
                _open: program.watch(thread, word)?,
            })
        })?;
        match is_capped {
            true => Err(io::Error::other(format!(
                "in more than {MAX_THREADS} threads"
            ))),
            false => Ok(()),
        }
    }

    fn tap(&mut self, tapped: &Arc<Tapped>) -> io::Result<()> {
        if self.threads.len() >= MAX_TAPPED_THREADS {
            return Ok(());
        }
        let process = &tapped.process;
        let mut threads = process.threads();
        threads.retain(|thread| !self.threads.contains_key(thread));
        threads.sort_by_cached_key(|thread| {
            (
                *thread != process.pid(),
                std::cmp::Reverse(process.switches_of(*thread)),
            )
        });
        threads.truncate(MAX_TAPPED_THREADS - self.threads.len());
        let (word, length) = (self.target.word, self.length.clone());
        self.add_threads(process, threads, |thread| {
            Tap::on_stores(tapped, thread, word, length.clone()).map(Watch::Tap)
        })
    }

    fn add_threads(
        &mut self,
        process: &Process,
        threads: Vec<Pid>,
        watch: impl Fn(Pid) -> io::Result<Watch>,
    ) -> io::Result<()> {
        for thread in threads {
            if self.threads.contains_key(&thread) {
                continue;
            }
            let watchpoint = match watch(thread) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                result => result?,
            };
            // Read through the process's own folder, so a thread id that has passed to another is dropped at once.
            if let Some(switches) = process.switches_of(thread) {
                self.threads.insert(thread, (watchpoint, switches));
            }
        }
        Ok(())
    }
}
