//! A job's highest memory, and the layers that it was made of.
//!
//! Each rise of a process's level is a layer, and each fall takes bytes out of the layers that it most likely freed.
//! Some layers have the stack that was being given a page just then, which stands for its neighbours in time.

mod climb;
mod layers;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;

pub use self::climb::Climb;
use self::layers::{Layer, Layers};
use crate::observation::{Counters, Level, Pid, Seconds, StackId};

/// The layers are noted anew once the peak has risen by one part in this many.
const RESOLUTION: u64 = 500;

#[derive(Default)]
struct Process {
    private: Layers,
    shared: Layers,
    is_fork: bool,
    /// Since it joined, with counters that may be newer than levels still on their way.
    was_read: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Top {
    pub time: Seconds,
    pub bytes: u64,
    pub shared_bytes: u64,
    /// When it had given back half of the climb.
    pub left: Option<Seconds>,
}

#[derive(Default)]
pub struct PeakLedger {
    processes: FxHashMap<Pid, Process>,
    /// The time of the first total. Nothing is known of the job as a whole before.
    pub began: Option<Seconds>,
    /// The job's own, at the last total and as its processes have moved since.
    private: u64,
    surveyed_shared: u64,
    top: Top,
    /// The height at which `climb` was last outdated.
    outdated_at: u64,
    /// `None` while the job stands at its top, so that the layers are still those of the peak.
    climb: Option<Climb>,
}

impl PeakLedger {
    pub fn join(&mut self, pid: Pid, is_fork: bool, counters: &Counters) {
        self.leave(pid);
        let (private, shared) = (
            Layers::at(counters.anonymous + counters.swap),
            Layers::at(counters.shared),
        );
        self.processes.insert(
            pid,
            Process {
                private,
                shared,
                is_fork,
                was_read: false,
            },
        );
    }

    pub fn leave(&mut self, pid: Pid) {
        if self.processes.contains_key(&pid) {
            self.keep_climb();
        }
        if let Some(Process {
            private, is_fork, ..
        }) = self.processes.remove(&pid)
        {
            self.private = self.private.saturating_sub(if is_fork {
                private.gained_since(Seconds::NEG_INFINITY)
            } else {
                private.level
            });
        }
    }

    /// The job's total follows, so it is not judged before that.
    pub fn note_counters(&mut self, time: Seconds, pid: Pid, counters: &Counters) {
        self.follow(
            time,
            &Level {
                pid,
                private: counters.anonymous + counters.swap,
                shared: counters.shared,
                ..Level::default()
            },
        );
    }

    pub fn note_level(&mut self, time: Seconds, level: &Level) {
        self.follow(time, level);
        // A reading of the counters has overtaken it. The climb is gone through again, this time with its stacks.
        if time < self.top.time {
            self.outdated_at = 0;
        }
        self.judge(time);
    }

    pub fn note_total(&mut self, time: Seconds, private: u64, shared: u64) {
        self.began.get_or_insert(time);
        (self.private, self.surveyed_shared) = (private, shared);
        self.judge(time);
    }

    fn follow(&mut self, time: Seconds, level: &Level) {
        let Some(process) = self.processes.get(&level.pid) else {
            return;
        };
        if level.private < process.private.level
            || level.shared < process.shared.level
            || level.unmapped.is_some()
        {
            self.keep_climb();
        }
        let Some(process) = self.processes.get_mut(&level.pid) else {
            return;
        };
        let before = if std::mem::replace(&mut process.was_read, true) {
            process.private.level
        } else {
            process.private.level.min(level.private)
        };
        self.private = (self.private + level.private).saturating_sub(before);
        let is_shared = level.shared.saturating_sub(process.shared.level)
            > level.private.saturating_sub(before);
        let sample = |is_its: bool| Layer::of(time, level, is_its);
        process
            .private
            .move_to(level.private, sample(!is_shared), level.unmapped.as_ref());
        process
            .shared
            .move_to(level.shared, sample(is_shared), level.unmapped.as_ref());
    }

    fn judge(&mut self, time: Seconds) {
        if self.began.is_none() {
            return;
        }
        for process in self.processes.values_mut() {
            process.private.settle(time);
            process.shared.settle(time);
        }
        let (bytes, shared_bytes) = (self.held(), self.shared());
        if bytes > self.outdated_at + self.outdated_at / RESOLUTION {
            self.outdated_at = bytes;
            self.climb = None;
            self.top = Top {
                time,
                bytes: bytes.max(self.top.bytes),
                shared_bytes,
                left: None,
            };
        }
        self.top.bytes = self.top.bytes.max(bytes);
        if self
            .climb
            .as_ref()
            .is_some_and(|climb| bytes + climb.bytes / 2 < self.top.bytes)
        {
            self.top.left.get_or_insert(time);
        }
    }

    fn keep_climb(&mut self) {
        if self.climb.is_none() {
            self.climb = Some(self.climb());
        }
    }

    /// Processes map the same segments, so the largest share stands for all.
    pub fn shared(&self) -> u64 {
        self.processes
            .values()
            .map(|process| process.shared.level)
            .fold(self.surveyed_shared, u64::max)
    }

    /// As of the latest level, which can be newer than the latest total.
    pub fn held(&self) -> u64 {
        self.private + self.shared()
    }

    /// And still holds.
    pub fn gained_since(&self, time: Seconds) -> u64 {
        self.processes
            .values()
            .map(|process| process.private.gained_since(time) + process.shared.gained_since(time))
            .sum()
    }

    pub fn top(&self) -> Option<Top> {
        self.began.map(|_| self.top)
    }

    /// To the top.
    pub fn climb(&self) -> Climb {
        self.climb.clone().unwrap_or_else(|| {
            let lanes = self.processes.iter().flat_map(|(pid, process)| {
                [
                    (*pid, false, process.private.all()),
                    (*pid, true, process.shared.all()),
                ]
            });
            Climb::of(
                lanes.collect(),
                self.began.unwrap_or(self.top.time),
                &self.top,
            )
        })
    }

    /// Those that a later peak can have.
    pub fn live_stacks(&self) -> impl Iterator<Item = StackId> {
        let layers = self
            .processes
            .values()
            .flat_map(|process| process.private.all().iter().chain(process.shared.all()));
        layers.filter_map(|layer| layer.stack)
    }
}
