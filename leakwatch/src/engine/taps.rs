//! Decides which processes have the device probes on them, and files what those count.

use std::sync::Arc;

use super::Engine;
use super::subject::SubjectId;
use crate::observation::{Pid, Seconds};
use crate::probes::{Tap, WindowError};

const MAX_TAPS_PER_JOB: usize = 8;
/// After this long with less than this stall.
const IDLE: (Seconds, Seconds) = (2.0, 0.001);

impl Engine {
    pub(super) fn tend_taps(&mut self) {
        for pid in self.taps.keys().copied().collect::<Vec<_>>() {
            self.tend_tap(pid);
        }
        let investigated = self.subjects.iter().filter(|(_, subject)| subject.investigation.is_some());
        for id in investigated.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.open_taps(id);
        }
    }

    fn tend_tap(&mut self, pid: Pid) {
        let Some(mut tap) = self.taps.remove(&pid) else { return };
        let (outcome, reading, tracked) = (tap.outcome(), tap.reading(), self.processes.get(pid));
        let mut credit = None;
        for id in tracked.iter().flat_map(|tracked| &tracked.subjects) {
            let Some(subject) = self.subjects.get_mut(id) else { continue };
            let others = self.taps.keys().filter(|other| subject.meter.accounting.members.contains_key(other)).count();
            let Some(found) = subject
                .investigation
                .as_mut()
                .filter(|found| tracked.is_some_and(|tracked| tracked.is_open_to(found.viewer)))
            else {
                continue;
            };
            if let Some(reading) = &reading {
                let stall = found.dossier.devices.note_reading(reading, found.dossier.started);
                found.governor.charge_tap(stall);
            }
            found.software.blind_to_driver.extend(tap.blind_to_driver().map(WindowError::to_string));
            match &outcome {
                Some(Ok(())) => found.governor.tap_closed(),
                Some(Err(WindowError::Ended)) | None => {}
                Some(Err(error)) => drop(found.untappable.insert(pid, error.to_string())),
            }
            // While there is room for only one, an idle process must not keep it.
            let is_idle = reading
                .as_ref()
                .is_some_and(|reading| reading.time - reading.opened > IDLE.0 && reading.stall < IDLE.1);
            let must_yield = is_idle && found.governor.taps_ran_dry && found.tap_turns.len() > 1;
            let share = if must_yield { -1.0 } else { found.governor.tap_credit() / (others + 1) as f64 };
            credit = Some(credit.map_or(share, |most: f64| most.max(share)));
        }
        let is_current = |tap: &Tap| {
            let mapped = tracked
                .and_then(|tracked| tracked.sampled.as_ref())
                .map_or(&[][..], |sampled| &sampled.device_libraries);
            mapped.iter().map(Arc::as_ptr).eq(tap.libraries.iter().map(Arc::as_ptr))
        };
        match credit.filter(|_| is_current(&tap)) {
            Some(credit) => tap.allow(reading.map_or(0.0, |reading| reading.stall) + credit),
            None => tap.close(),
        }
        if outcome.is_none() {
            self.taps.insert(pid, tap);
        }
    }

    /// Those that NVML lists, if it lists any. Else forks are passed over: they load data, and
    /// probing each epoch's anew would hold up the next fork.
    fn open_taps(&mut self, id: SubjectId) {
        let Some(subject) = self.subjects.get_mut(&id) else { return };
        let Some(found) = &mut subject.investigation else { return };
        let Some(room) = found.governor.taps_allowed(MAX_TAPS_PER_JOB) else { return };
        let members = subject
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
                !libraries.is_empty() && !found.untappable.contains_key(&tracked.process.pid())
            })
            .collect();
        let open = users.extract_if(.., |(tracked, _)| self.taps.contains_key(&tracked.process.pid())).count();
        if users.is_empty() || open >= room {
            return;
        }
        let (Some(tapper), Some(Ok(calibration))) = (self.tracer.tapper.clone(), self.tracer.calibration()) else {
            return;
        };
        // The one that was traced longest ago goes first, but not one that proved to have no use for a GPU.
        users.sort_by_key(|(tracked, _)| {
            let pid = tracked.process.pid();
            let turn = found.tap_turns.iter().position(|earlier| *earlier == pid);
            (turn.is_some() && !found.dossier.devices.users.contains(&pid), turn)
        });
        for (tracked, libraries) in users.into_iter().take(room - open) {
            let pid = tracked.process.pid();
            found.tap_turns.retain(|earlier| *earlier != pid && self.processes.get(*earlier).is_some());
            found.tap_turns.push(pid);
            match tapper.open(
                tracked.process.clone(),
                libraries.clone(),
                *calibration,
                found.governor.tap_credit() / room as f64,
            ) {
                Ok(tap) => drop(self.taps.insert(pid, tap)),
                Err(error) => drop(found.untappable.insert(pid, error.to_string())),
            }
        }
    }
}
