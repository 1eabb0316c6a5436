//! Hands the host's one malloc window to the investigations in turn.

use super::Engine;
use crate::clock;
use crate::probes::{WindowError, WindowRequest};

impl Engine {
    pub(super) fn collect_window(&mut self) {
        let Some(result) = self.tracer.poll() else { return };
        let Some((owner, pid)) = self.window_owner.take() else { return };
        self.drain();
        // Every investigation of that process got the samples, and its job felt the stall.
        let others = self.processes.get(pid).into_iter().flat_map(|tracked| &tracked.sets).filter(|id| **id != owner);
        for id in others.chain([&owner]) {
            let Some(investigation) = self.sets.get_mut(id).and_then(|set| set.investigation.as_mut()) else {
                continue;
            };
            match &result {
                Ok(outcome) => investigation.window_closed(outcome),
                Err(WindowError::Ended) => {}
                Err(error) => drop(investigation.untraceable.insert(pid, error.to_string())),
            }
        }
    }

    pub(super) fn open_window(&mut self) {
        let now = clock::now();
        let mut investigated: Vec<_> = self.sets.iter_mut().filter(|(_, set)| set.investigation.is_some()).collect();
        // Rollups and heap walks wait for a moment without a window, so they go first.
        if investigated.is_empty() || self.tracer.is_busy() || investigated.iter().any(|(_, set)| set.awaits_quiet(now))
        {
            return;
        }
        fastrand::shuffle(&mut investigated);
        let failure = match self.tracer.calibration() {
            None => return,
            Some(calibration) => calibration.as_ref().err().cloned(),
        };
        for (id, set) in investigated {
            let Some(investigation) = &mut set.investigation else { continue };
            if let Some(failure) = &failure {
                investigation.untraceable.insert(set.root, failure.clone());
            } else if investigation.governor.plan_window(0.0).is_some()
                && let Some(tracked) = investigation.process_to_trace(set.root, &self.processes)
                && let Some(probes) = tracked.sampled.as_ref().and_then(|sampled| sampled.allocator_probes())
                && let Some(plan) = investigation.governor.plan_window(self.tracer.tail(&probes))
            {
                self.window_owner = Some((*id, tracked.process.pid()));
                return self.tracer.open(WindowRequest { process: tracked.process.clone(), probes, plan });
            }
        }
    }
}
