//! Which jobs have a flight recorder, and what is done with what the recorders say.

use super::flight::{FlightRecorder, MAX_RECORDERS, News};
use super::link::PAUSE_AFTER_FAILURE;
use super::process_set::ProcessSet;
use super::processes::SetId;
use super::roster::Roster;
use super::tracing::Tracing;
use crate::analysis::blame::death;
use crate::clock;
use crate::observation::{Event, LimitKind, Seconds};
use crate::probes::{Probes, events};
use crate::report::Culprit;
use crate::target::cgroup;

/// A job takes another's recorder once it is this much larger, so that two alike do not take turns.
const MARGIN: f64 = 1.5;
/// A peak is named once it has stood for this long.
const SETTLED: Seconds = 2.0;

impl Roster {
    /// A level, or an out-of-memory error, for each set of its process.
    pub(super) fn on_flight(&mut self, record: &[u8]) {
        let Some(Event {
            time, pid, what, ..
        }) = events::flight(record)
        else {
            return;
        };
        let Some(tracked) = self.processes.get_mut(pid) else {
            return;
        };
        tracked.outdate();
        let (ids, owner) = (tracked.sets.clone(), tracked.owner);
        for id in ids {
            self.start_recorder(id);
            if let Some(set) = self.sets.get_mut(&id) {
                set.note_flight(time, &what, record, owner);
            }
        }
    }

    pub(super) fn start_recorder(&mut self, id: SetId) {
        let now = clock::now();
        let Some(set) = self
            .sets
            .get_mut(&id)
            .filter(|set| set.recorder.is_none() && set.next_recorder <= now && !set.has_ended())
        else {
            return;
        };
        let Some((job, grouping)) = set.job.as_ref().zip(self.grouping.as_ref()) else {
            return;
        };
        let (viewer, own_code, held) =
            (job.owner, grouping.own_code.clone(), set.usage.peaks.held());
        set.next_recorder = now + 1.0;
        let recorded: Vec<_> = self
            .sets
            .values_mut()
            .filter(|set| set.recorder.is_some())
            .collect();
        if recorded.len() >= MAX_RECORDERS {
            let smallest = recorded
                .into_iter()
                .filter(|set| !set.has_ended())
                .min_by_key(|set| set.usage.peaks.held());
            match smallest.filter(|set| set.usage.peaks.held() as f64 * MARGIN < held as f64) {
                Some(smallest) => smallest.recorder = None,
                None => return,
            }
        }
        match (
            FlightRecorder::start(viewer, own_code),
            self.sets.get_mut(&id),
        ) {
            (Ok(recorder), Some(set)) => set.begin_recording(recorder, &self.processes),
            (Err(error), _) => log::debug!("cannot start a flight recorder: {error}"),
            _ => {}
        }
    }

    /// Returns how many have failed.
    pub(super) fn attend_recorders(&mut self, probes: &mut Probes, tracing: &mut Tracing) -> u64 {
        let (now, mut failures) = (clock::now(), 0);
        for (id, set) in self
            .sets
            .iter_mut()
            .filter(|(_, set)| set.recorder.is_some())
        {
            // Its files may be out of reach once the job is gone, so a peak that matters is named before.
            let is_rested = set.recorder.as_ref().is_some_and(FlightRecorder::is_rested);
            if is_rested
                && set.usage.peaks.top().is_some_and(|top| {
                    top.left.is_some() && now - top.time > SETTLED && top.time > set.peak_judged
                })
            {
                set.peak_judged = now;
                if set.has_spiked() {
                    set.ask_recorder();
                }
            }
            let Some((recorder, job)) = set.recorder.as_mut().zip(set.job.as_mut()) else {
                continue;
            };
            // Its stacks are for one user's eyes.
            let (mut is_over, worker) = (recorder.viewer != job.owner, recorder.pid());
            for news in recorder.poll() {
                match news {
                    News::Orders(orders) => {
                        for (pid, sampling) in &orders.sampling {
                            if self.processes.get(*pid).is_some_and(|tracked| {
                                tracked.sets.contains(id) && tracked.is_open_to(recorder.viewer)
                            }) && let Ok(leakwatch_common::Sampling { python, .. }) =
                                bytemuck::try_pod_read_unaligned(sampling)
                            {
                                probes.set_interpreter(*pid, python);
                            }
                        }
                        tracing.watch_out_of_memory(
                            *id,
                            worker,
                            orders.out_of_memory_probes,
                            &mut self.processes,
                        );
                    }
                    News::Peak(recorded) => job.note_recorded(*recorded),
                    News::Failed(cause) => {
                        log::warn!(
                            "the flight recorder of job {} failed: {cause}",
                            set.usage.job_id
                        );
                        set.next_recorder = now + PAUSE_AFTER_FAILURE;
                        failures += 1;
                        is_over = true;
                    }
                }
            }
            if recorder.viewer != job.owner {
                job.recorded.clear();
            }
            set.recorder.take_if(|_| is_over);
        }
        failures
    }

    /// Who filled the memory for which a process of `victim` is being killed, if another job did.
    pub(super) fn culprit(&self, victim: &ProcessSet, now: Seconds) -> Option<Culprit> {
        let others = || {
            self.sets
                .values()
                .filter(|set| set.job.is_some() && !std::ptr::eq(*set, victim))
        };
        let cgroups = victim
            .cgroup
            .iter()
            .flat_map(|folder| cgroup::limits(folder))
            .map(|(folder, ceiling)| {
                let within = others().filter(|set| {
                    set.cgroup
                        .as_ref()
                        .is_some_and(|own| own.starts_with(folder))
                });
                (
                    ceiling.kind,
                    ceiling.bytes,
                    within.map(|set| &set.usage).collect(),
                )
            });
        let host = victim
            .usage
            .ceilings
            .iter()
            .filter(|ceiling| ceiling.kind == LimitKind::Host);
        let host = host.map(|ceiling| {
            (
                ceiling.kind,
                ceiling.bytes,
                others().map(|set| &set.usage).collect(),
            )
        });
        death::culprit(&victim.usage, cgroups.chain(host), now)
    }
}
