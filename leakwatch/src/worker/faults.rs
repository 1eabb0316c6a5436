//! Where there is no BPF: keeps a tap on the threads that fault, and collects what all taps have seen.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};

use super::journal::Journal;
use super::sampled::{Sampled, SampledSet};
use crate::analysis::policy::governor::Pacer;
use crate::clock;
use crate::observation::{Fact, FileId, GapCode, Pid, Seconds};
use crate::probes::taps::{self, News, Sample, Tap, Tapped};

/// Each has a thread of ours and 132 KiB of locked memory.
const MAX_TAPS: usize = 24;
/// Of the budget, for each thread that is tapped.
const SHARE: f64 = 0.5;
/// About 20 MiB of stacks.
const MAX_UNFILED: usize = 1024;
/// The share of a CPU for finding the threads that fault, and how often it is done at most.
const PACE: (f64, Seconds) = (0.02, 0.05);
/// A thread that has not faulted for this long gives its tap to one that does.
const IDLE: Seconds = 1.0;

#[derive(Default)]
struct Thread {
    faults: u64,
    faulted_at: Seconds,
    tap: Option<Tap>,
}

struct Channel {
    sender: mpsc::SyncSender<News>,
    receiver: mpsc::Receiver<News>,
}

impl Default for Channel {
    fn default() -> Self {
        let (sender, receiver) = mpsc::sync_channel(MAX_UNFILED);
        Self { sender, receiver }
    }
}

#[derive(Default)]
pub struct Faults {
    processes: BTreeMap<Pid, Arc<Tapped>>,
    threads: BTreeMap<(Pid, Pid), Thread>,
    channel: Channel,
    unfiled: VecDeque<Sample>,
    searches: Pacer,
    stall: Seconds,
    /// How many samples there were with a stack, and without.
    stacks: (u64, u64),
    /// Records of some kind did not fit in a ring.
    has_lost: bool,
    /// For the engine, which counts them.
    pub shared_files: Vec<(Pid, FileId)>,
    /// The kernel allows no perf events at all.
    pub is_refused: bool,
}

impl Faults {
    pub fn tapped(&self, pid: Pid) -> Option<&Arc<Tapped>> {
        self.processes.get(&pid)
    }

    pub fn forget(&mut self, pid: Pid) {
        self.processes.remove(&pid);
        self.threads.retain(|(owner, _), _| *owner != pid);
    }

    /// The oldest sample, unless it came after `time`.
    pub fn next_until(&mut self, time: Seconds) -> Option<Sample> {
        for news in self.channel.receiver.try_iter() {
            match news {
                News::Sample(sample) => {
                    *if sample.stack.is_some() {
                        &mut self.stacks.0
                    } else {
                        &mut self.stacks.1
                    } += 1;
                    let place = self
                        .unfiled
                        .partition_point(|earlier| earlier.event.time <= sample.event.time);
                    self.unfiled.insert(place, sample);
                }
                News::SharedFile(pid, file) => self.shared_files.push((pid, file)),
                News::Stall(seconds) => self.stall += seconds,
                News::Lost => self.has_lost = true,
            }
        }
        self.unfiled
            .pop_front_if(|sample| sample.event.time <= time)
    }

    pub fn tend(&mut self, journal: &mut Journal, sampled: &SampledSet) {
        if self.stall > 0.0 {
            journal.note(Fact::Stall(std::mem::take(&mut self.stall)));
        }
        if self.stacks.1 > 50 + self.stacks.0 {
            let message = "Most samples have no stack, since the job ran on before its Python frames were read. Without BPF, \
    that needs leave to run on the job's CPUs, and works best from Linux 6.12.";
            journal.note_gap(GapCode::StacksLost, message);
        }
        if self.has_lost {
            let message = "Some samples were lost to a full buffer; the growth that they stood for is unexplained.";
            journal.note_gap(GapCode::EventsLost, message);
        }
        for (pid, own) in &sampled.by_pid {
            self.follow(*pid, own);
        }
        let (started, ran) = (clock::now(), clock::thread_time());
        if self.is_refused || !self.searches.is_due(started) {
            return;
        }
        for (pid, thread) in self.untapped_faulters(started) {
            if !self.make_room(started) {
                let message = format!(
                    "More than {MAX_TAPS} threads fault at once, and the others' faults were not sampled."
                );
                journal.note_gap(GapCode::ProcessesLost, message);
                break;
            }
            match Tap::on_faults(
                &self.processes[&pid],
                thread,
                journal.state().setup.budget * SHARE,
            ) {
                Ok(tap) => self.threads.entry((pid, thread)).or_default().tap = Some(tap),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => {
                    self.is_refused = self.threads.values().all(|thread| thread.tap.is_none());
                    let loss = if self.is_refused {
                        "no lines are known"
                    } else {
                        "some threads were not sampled"
                    };
                    journal.note_gap(
                        GapCode::NoPerfEvents,
                        format!(
                            "Perf events were refused, so {loss}: {}.",
                            taps::refusal(&error)
                        ),
                    );
                    break;
                }
            }
        }
        self.searches.done(
            started,
            started + clock::thread_time() - ran,
            PACE.0,
            PACE.1,
        );
    }

    fn follow(&mut self, pid: Pid, own: &Sampled) {
        if !self.processes.contains_key(&pid)
            && let Some((process, memory)) = own.readable()
            && let Ok(memory) = memory.try_clone()
        {
            self.processes.insert(
                pid,
                Arc::new(Tapped::new(
                    process.clone(),
                    memory,
                    self.channel.sender.clone(),
                )),
            );
        }
        if let Some((tapped, interpreter)) = self.processes.get(&pid).zip(own.interpreter.as_ref())
        {
            tapped.set_python(interpreter.layout());
        }
    }

    /// Those that faulted most come first. A main thread need not have faulted yet.
    fn untapped_faulters(&mut self, now: Seconds) -> Vec<(Pid, Pid)> {
        let (mut before, mut found) = (std::mem::take(&mut self.threads), Vec::new());
        for (&pid, tapped) in &self.processes {
            for id in tapped.process.threads() {
                let Some(stat) = tapped.process.thread_stat(id) else {
                    continue;
                };
                let known = before.remove(&(pid, id));
                let gain = known.as_ref().map_or(u64::from(id == pid), |thread| {
                    stat.faults.saturating_sub(thread.faults)
                });
                let mut thread = Thread {
                    faults: stat.faults,
                    ..known.unwrap_or_default()
                };
                if gain > 0 {
                    thread.faulted_at = now;
                    found.extend(thread.tap.is_none().then_some((gain, (pid, id))));
                }
                self.threads.insert((pid, id), thread);
            }
        }
        found.sort_unstable();
        found.into_iter().rev().map(|(_, thread)| thread).collect()
    }

    fn make_room(&mut self, now: Seconds) -> bool {
        let tapped: Vec<_> = self
            .threads
            .values_mut()
            .filter(|thread| thread.tap.is_some())
            .collect();
        tapped.len() < MAX_TAPS
            || tapped
                .into_iter()
                .find(|thread| now - thread.faulted_at > IDLE)
                .is_some_and(|idle| idle.tap.take().is_some())
    }
}
