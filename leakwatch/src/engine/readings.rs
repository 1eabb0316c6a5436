//! The engine's recurring readings of each set: counters, limits and GPU figures.

use super::looks::Asker;
use super::roster::Roster;
use super::{Engine, gaps, monitor};
use crate::clock;
use crate::observation::{Measurement, Seconds};

const LIMIT_INTERVAL: Seconds = 1.0;

impl Engine {
    pub(super) fn follow_gpus(&mut self) {
        let Some((time, mut shares)) = self
            .gpus
            .shares(&mut self.roster.processes, self.probes.is_in_namespace())
        else {
            return;
        };
        for (id, set) in &mut self.roster.sets {
            let shares = shares.remove(id).unwrap_or_default();
            if shares.is_empty() && set.usage.gpu.is_none() {
                continue;
            }
            set.note(time, Measurement::Gpus(shares));
            if let Some((job, monitor)) = set.job.as_mut().zip(self.monitor.as_ref()) {
                job.follow_gpu(
                    &mut set.usage,
                    &monitor.policy.thresholds,
                    monitor::moment(),
                );
            }
        }
    }

    pub(super) fn measure(&mut self) {
        let (now, may_roll_up) = (clock::now(), self.tracing.is_quiet());
        let Roster {
            sets,
            processes,
            oom_kills,
            ..
        } = &mut self.roster;
        if let Some(monitor) = &mut self.monitor {
            for (job_id, id) in oom_kills.drain(..) {
                monitor.note_oom_kill(job_id, id.and_then(|id| sets.get(&id)));
            }
        }
        let mut unrecorded = Vec::new();
        for (id, set) in sets
            .iter_mut()
            .filter(|(_, set)| set.meter.is_due(now) || set.meter.has_results())
        {
            if set.has_ended() || !set.measure(processes, &self.probes, may_roll_up) {
                continue;
            }
            if let Some(monitor) = &mut self.monitor {
                monitor.follow(set, processes);
            }
            if set.recorder.is_none() && (set.is_large() || !set.usage.gpu_users.is_empty()) {
                unrecorded.push(*id);
            }
            let grows = set
                .job
                .as_ref()
                .is_some_and(|job| job.grown_for().is_some());
            // An epoch that outgrows all earlier ones is no growth, and can still reach the limit.
            let swings = set
                .job
                .as_ref()
                .is_some_and(|job| job.history.watch.has_moved());
            let interval = if grows || set.investigation.is_some() {
                LIMIT_INTERVAL
            } else {
                10.0 * LIMIT_INTERVAL
            };
            set.limit_checks.hasten(now + interval);
            if (grows || swings || set.is_large() || set.investigation.is_some())
                && set.limit_checks.is_due(now)
            {
                set.limit_checks.done(now, now, 1.0, interval);
                set.read_limits(processes);
                gaps::refresh(set, processes, &self.probes, &self.gpus.monitor);
                if let Some(monitor) = &mut self.monitor {
                    monitor.judge(set);
                    if let Some(request) = monitor.look_if_near_limit(set, processes) {
                        // With others waiting, it is tried again once it has grown further.
                        let _ = self.looks.add(request, Asker::Job(*id));
                    }
                }
            }
        }
        for id in unrecorded {
            self.roster.start_recorder(id);
        }
    }
}
