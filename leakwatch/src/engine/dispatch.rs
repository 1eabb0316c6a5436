//! One turn of the exchange with each worker: tells it what the host has room for, and carries out its orders.

use std::fs::File;

use super::gaps;
use super::processes::SetId;
use super::roster::Roster;
use super::supervisor::{News, Phase, Supervisor, Terms};
use super::tracing::Tracing;
use crate::clock;
use crate::gpu::GpuMonitor;
use crate::observation::{Fact, Gap, GapCode};
use crate::probes::Probes;
use crate::report::Report;
use crate::worker::protocol::{Orders, Tick};

pub struct Dispatch<'a> {
    pub roster: &'a mut Roster,
    pub tracing: &'a mut Tracing,
    pub probes: &'a mut Probes,
    pub gpus: &'a GpuMonitor,
}

#[derive(Default)]
pub struct Outcome {
    pub reports: Vec<(SetId, Report)>,
    pub failures: u64,
}

impl Dispatch<'_> {
    pub fn start(
        &mut self,
        id: SetId,
        terms: Terms,
        recording: Option<File>,
    ) -> anyhow::Result<()> {
        self.probes.begin_sampling()?;
        let Roster {
            sets, processes, ..
        } = &mut *self.roster;
        let Some(set) = sets.get_mut(&id) else {
            return Ok(());
        };
        for pid in set.usage.pids() {
            if let Some(tracked) = processes.get_mut(pid) {
                tracked.owner = tracked.process.owner();
            }
        }
        set.read_limits(processes);
        let (members, program) = (
            processes.joiners(set.usage.pids()),
            self.probes.watchpoint_program(),
        );
        let mut supervisor =
            Supervisor::start(terms, members, recording, program, self.probes.counters());
        supervisor.flush();
        set.investigation = Some(supervisor);
        set.reports = Default::default();
        Ok(())
    }

    /// Every investigation of a process got the samples of its probes, and felt their stall.
    pub fn deliver_probe_facts(&mut self) {
        let facts = self.tracing.collect();
        if facts
            .iter()
            .any(|(.., fact)| matches!(fact, Fact::Window(_) | Fact::GpuProbesClosed))
        {
            self.roster.drain(self.probes);
        }
        for (pid, owner, fact) in facts {
            let uses_gpu = matches!(&fact, Fact::GpuProbes(reading) if !reading.totals.is_empty());
            self.roster.for_viewers_of(pid, |set| {
                set.uses_gpu |= uses_gpu;
                set.record(clock::now(), fact.clone());
            });
            if let Some(set) = owner
                .filter(|_| self.roster.processes.get(pid).is_none())
                .and_then(|id| self.roster.sets.get_mut(&id))
            {
                set.record(clock::now(), fact);
            }
        }
    }

    pub fn exchange(&mut self) -> Outcome {
        let investigated = self
            .roster
            .sets
            .iter()
            .filter(|(_, set)| set.investigation.is_some());
        let mut ids: Vec<_> = investigated.map(|(id, _)| *id).collect();
        // Whoever asks first gets the window.
        fastrand::shuffle(&mut ids);
        let mut outcome = Outcome::default();
        for id in ids {
            self.prompt(id);
            self.listen(id, &mut outcome);
        }
        outcome
    }

    fn prompt(&mut self, id: SetId) {
        let now = clock::now();
        let Some(investigation) = self
            .roster
            .sets
            .get(&id)
            .and_then(|set| set.investigation.as_ref())
        else {
            return;
        };
        let (phase, is_tick_due) = (investigation.phase, investigation.is_tick_due(now));
        // Rollups and heap walks wait for a moment without a window, so they go first.
        let is_quiet_wanted = is_tick_due
            && self.roster.sets.iter().any(|(other, set)| {
                let Some(found) = set
                    .investigation
                    .as_ref()
                    .filter(|found| found.phase == Phase::Running)
                else {
                    return false;
                };
                set.meter.wants_rollups(&set.usage, now)
                    || (*other != id && found.standing.awaits_quiet && !found.is_slow())
            });
        let readiness = self.tracing.readiness();
        let Roster {
            sets,
            processes,
            heard_until,
            ..
        } = &mut *self.roster;
        let Some(set) = sets.get_mut(&id) else { return };
        if phase == Phase::LookedLast {
            gaps::refresh(set, processes, self.probes, self.gpus);
        }
        let has_ended = set.has_ended();
        let Some(investigation) = &mut set.investigation else {
            return;
        };
        if phase == Phase::LookedLast {
            investigation.ask_for_last_report();
        } else if is_tick_due && phase == Phase::Stopping {
            if self.tracing.close_window_of(id) {
                return;
            }
            if has_ended {
                investigation.phase = Phase::LookedLast;
            } else {
                investigation.tick(Tick {
                    heard_until: *heard_until,
                    is_last: true,
                    ..Tick::default()
                });
            }
        } else if is_tick_due {
            if let Some(Err(cause)) = &readiness
                && !std::mem::replace(&mut investigation.knows_of_refusal, true)
            {
                investigation.record(
                    now,
                    Fact::WindowRefused {
                        pid: set.usage.root,
                        cause: cause.clone(),
                    },
                );
            }
            let can_probe = readiness == Some(Ok(()));
            if investigation.standing.wants_scan {
                self.tracing.scan_turn.get_or_insert(id);
            }
            investigation.tick(Tick {
                heard_until: *heard_until,
                may_walk: self.tracing.is_quiet(),
                may_scan: self.tracing.scan_turn == Some(id),
                window_tail: self
                    .tracing
                    .window_tail()
                    .filter(|_| can_probe && !is_quiet_wanted),
                gpu_probed: can_probe.then(|| {
                    set.usage
                        .pids()
                        .filter(|pid| self.tracing.has_gpu_probes(*pid))
                        .collect()
                }),
                is_last: false,
            });
        }
    }

    fn investigation(&mut self, id: SetId) -> Option<&mut Supervisor> {
        self.roster.sets.get_mut(&id)?.investigation.as_mut()
    }

    fn listen(&mut self, id: SetId, outcome: &mut Outcome) {
        let Some(investigation) = self.investigation(id) else {
            return;
        };
        investigation.flush();
        let was_over = investigation.phase == Phase::Over;
        for news in investigation.poll() {
            let Some(set) = self.roster.sets.get_mut(&id) else {
                return;
            };
            match news {
                News::Prepared => {
                    set.failure = None;
                    set.begin_observing(&mut self.roster.processes, self.probes);
                }
                News::Orders(orders) => self.carry_out(id, *orders),
                News::Report(report) => outcome.reports.push((id, *report)),
                News::Failed(cause) => {
                    log::warn!("the worker of job {} failed: {cause}", set.usage.job_id);
                    let message =
                        format!("The worker that attributes this job's growth failed: {cause}.");
                    set.failure = Some(Gap::new(GapCode::InvestigationFailed, message));
                    outcome.failures += 1;
                }
            }
        }
        let Some(investigation) = self.investigation(id) else {
            return;
        };
        investigation.flush();
        let is_over = investigation.phase == Phase::Over;
        if !investigation.holds_scan_turn() {
            self.tracing.scan_turn.take_if(|holder| *holder == id);
        }
        if is_over && !was_over {
            self.release(id);
        }
    }

    fn carry_out(&mut self, id: SetId, mut orders: Orders) {
        for (pid, file) in orders.shared_files.drain(..) {
            if self
                .roster
                .processes
                .get(pid)
                .is_some_and(|tracked| tracked.sets.contains(&id))
            {
                self.roster.on_shared_memory(pid, Some(file));
            }
        }
        let now = clock::now();
        let Some(investigation) = self
            .roster
            .sets
            .get(&id)
            .and_then(|set| set.investigation.as_ref())
        else {
            return;
        };
        for (pid, sampling) in orders.sampling.drain(..) {
            if let Some(tracked) = self.roster.processes.get_mut(pid)
                && tracked.sets.contains(&id)
                && tracked.is_open_to(investigation.terms.viewer)
                && let Ok(sampling) = bytemuck::try_pod_read_unaligned(&sampling)
            {
                tracked.demands.insert(id, sampling);
                tracked.publish_sampling(self.probes);
            }
        }
        for (pid, space, address) in orders.forget_blocks.drain(..) {
            self.probes.forget_block(pid, (space, address));
        }
        let Some(worker) = investigation.worker_pid() else {
            return;
        };
        let may_attach = investigation.phase == Phase::Running
            && (orders.window.is_some() || !orders.gpu_probes.is_empty())
            && !self
                .roster
                .sets
                .values()
                .any(|set| set.meter.is_rolling_up(now));
        let out_of_memory_probes = std::mem::take(&mut orders.out_of_memory_probes);
        self.tracing.watch_out_of_memory(
            id,
            worker,
            out_of_memory_probes,
            &mut self.roster.processes,
        );
        self.tracing
            .carry_out(id, worker, orders, &self.roster.processes, may_attach);
    }

    /// Takes back all that an investigation had.
    fn release(&mut self, id: SetId) {
        self.tracing.release(id);
        for tracked in self.roster.processes.all_mut() {
            if tracked.demands.remove(&id).is_some() {
                tracked.publish_sampling(self.probes);
            }
        }
        let processes = &self.roster.processes;
        self.probes.retain_blocks(|pid| {
            processes
                .get(pid)
                .is_some_and(|tracked| !tracked.demands.is_empty())
        });
    }
}
