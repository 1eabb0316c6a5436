//! A job's memory, members and limits, as its measurements tell them.

use super::accounting::Accounting;
use super::peaks::PeakLedger;
use crate::analysis::evidence::gpu::GpuUsage;
use crate::observation::{
    Ceiling, Ending, Gap, GapCode, GpuFull, LimitKind, Measurement, Pid, Seconds,
};

/// A job that ends this soon after one of its processes was OOM-killed ended because of that.
const AFTERMATH: Seconds = 60.0;

/// From this share of a limit on, a job is taken to be at it. A scheduler that polls kills a little above.
pub const NEAR_LIMIT: f64 = 0.85;

#[derive(Default)]
pub struct Usage {
    pub root: Pid,
    pub name: String,
    pub job_id: String,
    pub accounting: Accounting,
    /// `None` until NVML lists one of its processes.
    pub gpu: Option<Box<GpuUsage>>,
    /// Those that NVML lists now.
    pub gpu_users: Vec<Pid>,
    /// The root's.
    pub ending: Option<Ending>,
    /// The last process that the OOM killer chose, and when.
    pub oom_victim: Option<(Pid, Seconds)>,
    /// As last seen, for when the processes are gone.
    pub ceilings: Vec<Ceiling>,
    pub peaks: PeakLedger,
    /// The latest time that PyTorch found no room on a GPU, and how often it has not.
    pub gpu_full: Option<(Seconds, GpuFull, u64)>,
    /// The latest signal that ended one of its processes at a limit.
    pub fatal_signal: Option<(Seconds, i32, Ceiling)>,
    /// The time of `ending`.
    pub ended_at: Seconds,
    /// All that it held when its ceilings were read, and the shared part.
    held_at_limits: (u64, u64),
    held_at_ending: u64,
    gaps_of_host: Vec<Gap>,
}

impl Usage {
    pub fn new(root: Pid, name: &str, job_id: &str) -> Self {
        Self {
            root,
            name: name.to_owned(),
            job_id: job_id.to_owned(),
            ..Self::default()
        }
    }

    pub fn apply(&mut self, time: Seconds, measurement: &Measurement) {
        let accounting = &mut self.accounting;
        match measurement {
            Measurement::Join(joiner) => {
                let is_fork = joiner.is_fork && accounting.members.contains_key(&joiner.parent);
                self.peaks.join(joiner.pid, is_fork, &joiner.counters);
                accounting.join(
                    joiner.pid,
                    &joiner.name,
                    joiner.parent,
                    joiner.is_fork,
                    joiner.counters,
                );
            }
            Measurement::Leave { pid, ending } => self.leave(*pid, *ending, time),
            Measurement::Root { pid, name } => {
                self.root = *pid;
                self.name.clone_from(name);
                self.ending = None;
            }
            Measurement::Role { pid, role } => {
                if let Some(member) = accounting.members.get_mut(pid) {
                    member.role = *role;
                }
            }
            Measurement::Counters { pid, counters } => {
                accounting.update(*pid, time, *counters);
                self.peaks.note_counters(time, *pid, counters);
            }
            Measurement::Level(level) => self.peaks.note_level(time, level),
            Measurement::GpuFull(full) => {
                self.gpu_full = Some((
                    time,
                    *full,
                    self.gpu_full.map_or(1, |(.., count)| count + 1),
                ));
            }
            Measurement::Rollup {
                pid,
                counters,
                rollup,
            } => accounting.note_rollup(*pid, counters, *rollup),
            Measurement::RoundAbandoned => accounting.abandon_round(),
            Measurement::RoundComplete => accounting.complete_round(),
            Measurement::Segments(segments) => {
                accounting.set_shared(
                    segments
                        .iter()
                        .map(|segment| segment.bytes)
                        .fold(0, u64::saturating_add),
                );
            }
            Measurement::Total => {
                if let Some(reading) = accounting.record(time) {
                    self.peaks.note_total(
                        time,
                        reading.bytes.anonymous + reading.bytes.swap,
                        reading.bytes.shared,
                    );
                }
            }
            Measurement::Limits(ceilings) => {
                self.ceilings.clone_from(ceilings);
                self.held_at_limits = (self.peaks.held(), self.peaks.shared());
            }
            Measurement::Gpus(shares) => {
                self.gpu_users = shares.iter().map(|share| share.pid).collect();
                if !shares.is_empty() || self.gpu.is_some() {
                    self.gpu.get_or_insert_default().note(time, shares);
                }
            }
            Measurement::Gaps(gaps) => self.gaps_of_host.clone_from(gaps),
            Measurement::Blocked(_) => {}
        }
    }

    fn leave(&mut self, pid: Pid, ending: Option<Ending>, time: Seconds) {
        if let Some(ending) = ending {
            let reached = match ending.signal {
                Some(libc::SIGKILL) => self
                    .ceiling_at(self.peaks.held())
                    .filter(|ceiling| is_reached(ceiling, self.peaks.held())),
                Some(libc::SIGBUS) => self.full_shared_memory(),
                _ => None,
            };
            if let Some((signal, ceiling)) = ending.signal.zip(reached) {
                self.fatal_signal = Some((time, signal, ceiling));
            }
            if ending.oom_killed {
                self.oom_victim = Some((pid, time));
            }
            let members = &self.accounting.members;
            let is_last =
                members.len() == 1 && !members.contains_key(&self.root) && self.ending.is_none();
            if pid == self.root || is_last {
                let follows_kill = self
                    .oom_victim
                    .is_some_and(|(_, killed)| time - killed < AFTERMATH);
                self.ending = Some(Ending {
                    oom_killed: follows_kill && ending.exit_code != Some(0),
                    ..ending
                });
                self.held_at_ending = self.held().unwrap_or(0);
                self.ended_at = time;
            }
        }
        self.accounting.leave(pid, time);
        self.peaks.leave(pid);
    }

    /// The tightest limit on all of its memory, with the room that is left when it holds so much.
    pub fn ceiling_at(&self, held: u64) -> Option<Ceiling> {
        let on_all = self
            .ceilings
            .iter()
            .filter(|ceiling| matches!(ceiling.kind, LimitKind::Cgroup | LimitKind::Host));
        let tightest = on_all.min_by_key(|ceiling| ceiling.headroom)?;
        Some(Ceiling {
            headroom: (tightest.headroom + self.held_at_limits.0)
                .saturating_sub(held)
                .min(tightest.bytes),
            ..*tightest
        })
    }

    fn full_shared_memory(&self) -> Option<Ceiling> {
        let ceiling = self
            .ceilings
            .iter()
            .find(|ceiling| ceiling.kind == LimitKind::SharedMemory)?;
        let headroom =
            (ceiling.headroom + self.held_at_limits.1).saturating_sub(self.peaks.shared());
        (headroom as f64 <= ceiling.bytes as f64 * (1.0 - NEAR_LIMIT)).then_some(*ceiling)
    }

    /// Whether it ended badly, and soon after `time`.
    pub fn failed_after(&self, time: Seconds) -> bool {
        self.ending
            .is_some_and(|ending| ending.exit_code != Some(0))
            && self.ended_at - time < AFTERMATH
    }

    pub fn held(&self) -> Option<u64> {
        self.accounting.latest().map(|bytes| bytes.held())
    }

    /// Those of its peak, and of its last out-of-memory error.
    pub fn stacks_to_name(&self) -> impl Iterator<Item = crate::observation::StackId> {
        let of_error = self.gpu_full.and_then(|(_, full, _)| full.stack);
        self.peaks
            .climb()
            .shares
            .into_iter()
            .map(|share| share.stack)
            .chain(of_error)
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.accounting.members.keys().copied()
    }

    /// A root that leaves most of the memory behind was only the job's launcher.
    pub fn has_ended(&self, is_investigated: bool) -> bool {
        let has_only_stragglers = self
            .held()
            .is_some_and(|bytes| bytes < self.held_at_ending / 2);
        self.accounting.members.is_empty()
            || (self
                .ending
                .is_some_and(|ending| ending.oom_killed || is_investigated)
                && has_only_stragglers)
    }

    /// For a job that has ended. Returns the moment before it began to release its memory.
    pub fn rewind_teardown(&mut self) -> Option<Seconds> {
        self.ending?;
        let moment = self.accounting.rewind_teardown()?;
        if let Some(gpu) = &mut self.gpu {
            gpu.past.readings.truncate(moment);
        }
        Some(moment)
    }

    pub fn gaps(&self) -> Vec<Gap> {
        let mut gaps = self.gaps_of_host.clone();
        if self.ending.is_some() {
            let message = format!(
                "Process {} ended; the report covers what was seen until then.",
                self.root
            );
            gaps.push(Gap::new(GapCode::TargetExited, message));
        }
        if let Some((pid, _)) = self.oom_victim.filter(|(pid, _)| *pid != self.root) {
            let message = format!("Process {pid} of the job was killed for lack of memory (OOM).");
            gaps.push(Gap::new(GapCode::ProcessOomKilled, message));
        }
        if !self.accounting.level_is_known {
            let message = "The forked processes are too large to read within the budget yet, so what they copied earlier is missing from the total.";
            gaps.push(Gap::new(GapCode::RollupsIncomplete, message));
        }
        if self
            .gpu
            .as_ref()
            .is_some_and(|gpu| gpu.has_unavailable_figures)
        {
            let message = "NVML lists the job on a GPU, but does not say how much it has there.";
            gaps.push(Gap::new(GapCode::GpuMemoryUnavailable, message));
        }
        gaps
    }
}

/// A small job under a limit that others fill is not what reached it.
pub fn is_reached(ceiling: &Ceiling, held: u64) -> bool {
    let margin = ceiling.bytes as f64 * (1.0 - NEAR_LIMIT);
    ceiling.headroom as f64 <= margin && held as f64 > margin
}
