//! Tells the kernel whom to sample, and files what comes back with the investigations that want it.

use leakwatch_common::Sampling;

use super::Engine;
use super::investigation::Investigation;
use crate::clock;
use crate::observation::{Activity, Event, MapPurpose, Pid, Seconds, may_see};
use crate::python::PythonStack;
use crate::stacks;

/// A flood must not keep the loop from its other work.
const MAX_DRAIN_SECONDS: Seconds = 0.2;
const MAX_PENDING: usize = 50_000;

impl Engine {
    /// Handles both rings in order of time. Returns whether it got to their ends.
    pub(super) fn drain(&mut self) -> bool {
        let mut fetched_at = self.fetch_lifecycle();
        let deadline = fetched_at + MAX_DRAIN_SECONDS;
        while let Some((event, has_stack)) = self.probes.next_activity(&mut self.capture) {
            if event.time > fetched_at {
                fetched_at = self.fetch_lifecycle();
            }
            self.apply_until(event.time);
            self.file(&event, has_stack);
            if clock::now() > deadline {
                return false;
            }
        }
        self.apply_until(Seconds::INFINITY);
        true
    }

    fn fetch_lifecycle(&mut self) -> Seconds {
        let now = clock::now();
        let room = MAX_PENDING.saturating_sub(self.pending.len());
        self.pending.extend(std::iter::from_fn(|| self.probes.next_lifecycle()).take(room));
        now
    }

    fn apply_until(&mut self, time: Seconds) {
        while let Some(event) = self.pending.pop_front_if(|event| event.time <= time) {
            self.apply(event);
        }
    }

    fn file(&mut self, event: &Event<Activity>, has_stack: bool) {
        let Some((tracked, parent)) = self.processes.get_with_parent(event.pid) else { return };
        let Some(sampled) = &mut tracked.sampled else { return };
        if matches!(event.what, Activity::Map { purpose: MapPurpose::Code, .. }) {
            sampled.note_new_code();
        }
        let stack = has_stack.then(|| {
            sampled.refresh(&tracked.process, &mut self.binaries);
            let inherited =
                parent.filter(|_| tracked.stat.is_fork).and_then(|parent| parent.sampled.as_ref()?.memory.as_ref());
            let memories: Vec<_> = sampled.memory.iter().chain(inherited).collect();
            let python = sampled
                .interpreter
                .as_mut()
                .map_or_else(PythonStack::default, |python| python.name(&self.capture, &memories));
            (stacks::unwind(&sampled.space, &self.capture, &mut self.unwind_cache), python)
        });
        for id in &tracked.sets {
            if let Some(investigation) = self.sets.get_mut(id).and_then(|set| set.investigation.as_mut())
                && may_see(investigation.viewer, tracked.owner)
            {
                investigation.observe(event, stack.as_ref());
            }
        }
    }

    /// Of an investigation that is over, unless another still follows the process's blocks.
    pub(super) fn forget_blocks(&mut self, pid: Pid, ended: Option<&mut Investigation>) {
        let mut sets = self.processes.get(pid).into_iter().flat_map(|tracked| &tracked.sets);
        if !sets.any(|id| self.sets.get(id).is_some_and(|set| set.investigation.is_some())) {
            let blocks = ended.map(|found| found.end_address_space(pid, clock::now())).unwrap_or_default();
            blocks.into_iter().for_each(|block| self.probes.forget_block(pid, block));
        }
    }

    /// A process in several investigations is sampled as the most demanding of them asks.
    pub(super) fn sync_sampling(&mut self, pid: Pid) {
        let Some(tracked) = self.processes.get_mut(pid) else { return };
        let investigations = tracked.sets.iter().filter_map(|id| self.sets.get(id)?.investigation.as_ref());
        let investigations = investigations.filter(|found| tracked.is_open_to(found.viewer));
        let demands = investigations.map(|found| (found.governor.page_threshold, found.governor.stack_chance));
        let Some((page_threshold, stack_chance)) = demands.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1))) else {
            // A fork may have inherited sampling that nobody wants.
            tracked.sampled = None;
            self.probes.set_sampling(pid, None);
            return;
        };
        let sampled = tracked.sampled.get_or_insert_default();
        sampled.refresh(&tracked.process, &mut self.binaries);
        let python =
            sampled.interpreter.as_ref().map_or(bytemuck::Zeroable::zeroed(), |interpreter| interpreter.layout());
        let wanted = Sampling { page_threshold, stack_chance, python };
        let is_current = sampled.published.is_some_and(|old| bytemuck::bytes_of(&old) == bytemuck::bytes_of(&wanted));
        if !is_current && self.probes.set_sampling(pid, Some(wanted)) {
            sampled.published = Some(wanted);
        }
    }
}
