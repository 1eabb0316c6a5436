//! Where there is no BPF, a session takes its own samples, and files them as it would the engine's.

use leakwatch_common::MIN_RECORDED_BYTES;

use super::Session;
use crate::observation::{Event, Fact, Level, Measurement, Seconds};
use crate::worker::protocol::Tick;

impl Session {
    /// What the taps have seen until `time`. A fault's stack also stands for the level that it raised.
    pub(super) fn file_own_samples(&mut self, time: Seconds) {
        while let Some(sample) = self
            .faults
            .as_mut()
            .and_then(|faults| faults.next_until(time))
        {
            let Event { time, pid, .. } = sample.event;
            let has_stack = sample.stack.map(|stack| self.capture = stack).is_some();
            let stack = self.file_event(sample.event, has_stack);
            if let Some(now) = sample
                .counters
                .filter(|now| now.anonymous + now.shared >= MIN_RECORDED_BYTES)
                && let Some(own) = self.sampled.by_pid.get(&pid)
            {
                let is_helpers = self.capture.python_depth == 0 && own.interpreter.is_some();
                let level = Level {
                    pid,
                    private: now.anonymous + now.swap,
                    shared: now.shared,
                    filled: None,
                    unmapped: None,
                    stack,
                    is_helpers,
                };
                self.journal
                    .note_at(time, Fact::Measured(Measurement::Level(level)));
            }
        }
    }

    /// Without BPF no events tell of new code, and an import shows by its libraries.
    pub(super) fn sample_by_ourselves(&mut self, tick: &Tick) {
        if self.faults.is_none() {
            return;
        }
        self.file_own_samples(tick.heard_until);
        for (&pid, own) in &mut self.sampled.by_pid {
            let (members, before) = (
                &self.journal.state().usage.accounting.members,
                own.space.modules().len(),
            );
            if let Some(member) = members.get(&pid) {
                own.note_page_cache(member.last.file);
            }
            own.refresh(&mut self.sampled.binaries);
            if own.interpreter.is_some() && own.space.modules().len() > before {
                self.journal.note(Fact::Importing { pid });
            }
        }
        self.faults
            .iter_mut()
            .for_each(|faults| faults.tend(&mut self.journal, &self.sampled));
    }
}
