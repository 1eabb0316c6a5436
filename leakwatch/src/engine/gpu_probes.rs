//! Decides which processes have the device probes on them, and files what those count.

use std::sync::Arc;

use super::Engine;
use super::process_set::SetId;
use crate::observation::{Pid, Seconds};
use crate::probes::{GpuProbes, WindowError};

const MAX_GPU_PROBES_PER_JOB: usize = 8;
/// After this long with less than this stall.
const IDLE: (Seconds, Seconds) = (2.0, 0.001);

impl Engine {
    pub(super) fn tend_gpu_probes(&mut self) {
        for pid in self.gpu_probes.keys().copied().collect::<Vec<_>>() {
            self.tend_process(pid);
        }
        let investigated = self.sets.iter().filter(|(_, set)| set.investigation.is_some());
        for id in investigated.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.open_gpu_probes(id);
        }
    }

    fn tend_process(&mut self, pid: Pid) {
        let Some(mut gpu_probes) = self.gpu_probes.remove(&pid) else { return };
        let (outcome, reading, tracked) = (gpu_probes.outcome(), gpu_probes.reading(), self.processes.get(pid));
        let mut credit = None;
        for id in tracked.iter().flat_map(|tracked| &tracked.sets) {
            let Some(set) = self.sets.get_mut(id) else { continue };
            let others =
                self.gpu_probes.keys().filter(|other| set.meter.accounting.members.contains_key(other)).count();
            let Some(found) = set
                .investigation
                .as_mut()
                .filter(|found| tracked.is_some_and(|tracked| tracked.is_open_to(found.viewer)))
            else {
                continue;
            };
            if let Some(reading) = &reading {
                let stall = found.ledgers.devices.note_reading(reading, found.ledgers.started);
                found.governor.charge_gpu_probes(stall);
            }
            found.software.blind_to_driver.extend(gpu_probes.blind_to_driver().map(WindowError::to_string));
            match &outcome {
                Some(Ok(())) => found.governor.gpu_probes_closed(),
                Some(Err(WindowError::Ended)) | None => {}
                Some(Err(error)) => drop(found.gpu_untraceable.insert(pid, error.to_string())),
            }
            // While there is room for only one, an idle process must not keep it.
            let is_idle = reading
                .as_ref()
                .is_some_and(|reading| reading.time - reading.opened > IDLE.0 && reading.stall < IDLE.1);
            let must_yield = is_idle && found.governor.gpu_probes_ran_dry && found.gpu_turns.len() > 1;
            let share = if must_yield { -1.0 } else { found.governor.gpu_probes_credit() / (others + 1) as f64 };
            credit = Some(credit.map_or(share, |most: f64| most.max(share)));
        }
        let is_current = |gpu_probes: &GpuProbes| {
            let mapped = tracked
                .and_then(|tracked| tracked.sampled.as_ref())
                .map_or(&[][..], |sampled| &sampled.device_libraries);
            mapped.iter().map(Arc::as_ptr).eq(gpu_probes.libraries.iter().map(Arc::as_ptr))
        };
        match credit.filter(|_| is_current(&gpu_probes)) {
            Some(credit) => gpu_probes.allow(reading.map_or(0.0, |reading| reading.stall) + credit),
            None => gpu_probes.close(),
        }
        if outcome.is_none() {
            self.gpu_probes.insert(pid, gpu_probes);
        }
    }

    /// Those that NVML lists, if it lists any. Else forks are passed over: they load data, and
    /// probing each epoch's anew would hold up the next fork.
    fn open_gpu_probes(&mut self, id: SetId) {
        let Some(set) = self.sets.get_mut(&id) else { return };
        let Some(found) = &mut set.investigation else { return };
        let Some(room) = found.governor.gpu_probes_allowed(MAX_GPU_PROBES_PER_JOB) else { return };
        let members = set
            .meter
            .accounting
            .members
            .iter()
            .filter_map(|(pid, member)| Some((self.processes.get(*pid)?, member.is_fork)));
        let is_listed = members.clone().any(|(tracked, _)| !tracked.gpus.is_empty());
        let mut users: Vec<_> = members
            .filter(|(tracked, is_fork)| {
                tracked.is_open_to(found.viewer) && if is_listed { !tracked.gpus.is_empty() } else { !is_fork }
            })
            .filter_map(|(tracked, _)| Some((tracked, &tracked.sampled.as_ref()?.device_libraries)))
            .filter(|(tracked, libraries)| {
                !libraries.is_empty() && !found.gpu_untraceable.contains_key(&tracked.process.pid())
            })
            .collect();
        let open = users.extract_if(.., |(tracked, _)| self.gpu_probes.contains_key(&tracked.process.pid())).count();
        if users.is_empty() || open >= room {
            return;
        }
        let (Some(gpu_prober), Some(Ok(calibration))) = (self.tracer.gpu_prober.clone(), self.tracer.calibration())
        else {
            return;
        };
        // The one that was traced longest ago goes first, but not one that proved to have no use for a GPU.
        users.sort_by_key(|(tracked, _)| {
            let pid = tracked.process.pid();
            let turn = found.gpu_turns.iter().position(|earlier| *earlier == pid);
            (turn.is_some() && !found.ledgers.devices.users.contains(&pid), turn)
        });
        for (tracked, libraries) in users.into_iter().take(room - open) {
            let pid = tracked.process.pid();
            found.gpu_turns.retain(|earlier| *earlier != pid && self.processes.get(*earlier).is_some());
            found.gpu_turns.push(pid);
            match gpu_prober.open(
                tracked.process.clone(),
                libraries.clone(),
                *calibration,
                found.governor.gpu_probes_credit() / room as f64,
            ) {
                Ok(gpu_probes) => drop(self.gpu_probes.insert(pid, gpu_probes)),
                Err(error) => drop(found.gpu_untraceable.insert(pid, error.to_string())),
            }
        }
    }
}
