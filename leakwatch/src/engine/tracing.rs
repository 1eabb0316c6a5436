//! The probes that are attached for a while, and the host-wide turns for them: one malloc window at
//! a time, one set of GPU probes on each process, and one scan of a Python heap.

use std::collections::BTreeMap;

use super::processes::{ProcessTable, SetId};
use crate::observation::{Fact, Pid, Seconds};
use crate::probes::{GpuProbes, ProbeOrder, Refusal, Tracer, WindowRequest};
use crate::worker::protocol::Orders;

struct OpenGpuProbes {
    probes: GpuProbes,
    /// What each investigation lets them cost in all. The largest holds.
    allowances: BTreeMap<SetId, Seconds>,
    last_reading: Seconds,
    highest: u64,
    has_told_refusal: bool,
}

pub struct Tracing {
    tracer: Tracer,
    window: Option<(SetId, Pid)>,
    gpu_probes: BTreeMap<Pid, OpenGpuProbes>,
    /// A scan takes hundreds of MiB, so only this set may run one.
    pub scan_turn: Option<SetId>,
}

impl Tracing {
    pub fn new(tracer: Tracer) -> Self {
        Self {
            tracer,
            window: None,
            gpu_probes: BTreeMap::new(),
            scan_turn: None,
        }
    }

    /// No probes are being attached or detached.
    pub fn is_quiet(&self) -> bool {
        !self.tracer.is_busy()
            && self
                .gpu_probes
                .values()
                .all(|open| open.probes.reading().is_some())
    }

    pub fn is_idle(&self) -> bool {
        self.gpu_probes.is_empty() && !self.tracer.is_busy()
    }

    /// `None` until the cost of a trap has been measured.
    pub fn readiness(&mut self) -> Option<Result<(), String>> {
        Some(
            self.tracer
                .calibration()?
                .as_ref()
                .map(drop)
                .map_err(String::clone),
        )
    }

    /// If a window may open now: how long its traps would stay after it is told to close.
    pub fn window_tail(&self) -> Option<Seconds> {
        (!self.tracer.is_busy()).then(|| self.tracer.tail())
    }

    pub fn has_gpu_probes(&self, pid: Pid) -> bool {
        self.gpu_probes.contains_key(&pid)
    }

    /// Returns whether the set's window is still open.
    pub fn close_window_of(&self, id: SetId) -> bool {
        let is_open = self.window.is_some_and(|(owner, _)| owner == id);
        if is_open {
            self.tracer.close_early();
        }
        is_open
    }

    pub fn release(&mut self, id: SetId) {
        self.close_window_of(id);
        self.allow(id, &[]);
        self.scan_turn.take_if(|holder| *holder == id);
    }

    fn allow(&mut self, id: SetId, allowances: &[(Pid, Seconds)]) {
        for (pid, open) in &mut self.gpu_probes {
            open.allowances.remove(&id);
            open.allowances.extend(
                allowances
                    .iter()
                    .find(|(of, _)| of == pid)
                    .map(|(_, stall)| (id, *stall)),
            );
            open.probes
                .allow(open.allowances.values().copied().fold(-1.0, f64::max));
        }
    }

    /// An order that the host has no room for is dropped, and the worker asks again.
    pub fn carry_out(
        &mut self,
        id: SetId,
        worker: Pid,
        orders: Orders,
        processes: &ProcessTable,
        may_attach: bool,
    ) {
        let process = |pid| {
            processes
                .get(pid)
                .filter(|tracked| tracked.sets.contains(&id))
                .map(|tracked| tracked.process.clone())
        };
        if let Some((pid, order, plan)) = orders
            .window
            .filter(|_| may_attach && !self.tracer.is_busy())
            && let (Some(process), Ok(probes)) = (process(pid), order.accept(worker))
        {
            self.window = Some((id, pid));
            self.tracer.open(WindowRequest {
                process,
                probes,
                plan,
            });
        }
        for (pid, libraries) in orders.gpu_probes.into_iter().filter(|_| may_attach) {
            let allowance = orders
                .gpu_allowances
                .iter()
                .find(|(of, _)| *of == pid)
                .map_or(0.0, |(_, stall)| *stall);
            let accept = |order: ProbeOrder| order.accept(worker);
            if !self.gpu_probes.contains_key(&pid)
                && let (Some(process), Some(prober)) =
                    (process(pid), self.tracer.gpu_prober.clone())
                && let Some(Ok(calibration)) = self.tracer.calibration()
                && let Ok(libraries) = libraries.into_iter().map(accept).collect()
                && let Ok(probes) = prober.open(process, libraries, *calibration, allowance)
            {
                let open = OpenGpuProbes {
                    probes,
                    allowances: BTreeMap::new(),
                    last_reading: 0.0,
                    highest: 0,
                    has_told_refusal: false,
                };
                self.gpu_probes.insert(pid, open);
            }
        }
        self.allow(id, &orders.gpu_allowances);
    }

    /// One for each process, which then serves all its sets.
    pub fn watch_out_of_memory(
        &self,
        id: SetId,
        worker: Pid,
        orders: Vec<(Pid, ProbeOrder)>,
        processes: &mut ProcessTable,
    ) {
        for (pid, order) in orders {
            if let Some(tracked) = processes.get_mut(pid).filter(|tracked| {
                tracked.sets.contains(&id) && tracked.out_of_memory_probe.is_none()
            }) && let (Some(prober), Ok(library)) =
                (&self.tracer.gpu_prober, order.accept(worker))
            {
                tracked.out_of_memory_probe = prober
                    .watch_out_of_memory(tracked.process.clone(), library)
                    .ok();
            }
        }
    }

    /// What has happened, with the process that it happened to and the set that asked for it, if one did.
    pub fn collect(&mut self) -> Vec<(Pid, Option<SetId>, Fact)> {
        /// As fine as the totals of the GPU's allocator are kept.
        const READING_INTERVAL: Seconds = 0.05;
        let mut facts = Vec::new();
        if let Some(result) = self.tracer.poll()
            && let Some((owner, pid)) = self.window.take()
        {
            match result {
                Ok(outcome) => facts.push((pid, Some(owner), Fact::Window(Box::new(outcome)))),
                Err(Refusal::Ended) => {}
                Err(refusal) => facts.push((
                    pid,
                    Some(owner),
                    Fact::WindowRefused {
                        pid,
                        cause: refusal.to_string(),
                    },
                )),
            }
        }
        self.gpu_probes.retain(|&pid, open| {
            let outcome = open.probes.outcome();
            let is_news =
                |time: Seconds| outcome.is_some() || time - open.last_reading >= READING_INTERVAL;
            if let Some(reading) = open
                .probes
                .reading()
                .filter(|reading| is_news(reading.time))
            {
                open.last_reading = reading.time;
                facts.push((pid, None, Fact::GpuProbes(reading)));
                let (time, allocated) = open.probes.highest();
                if std::mem::replace(&mut open.highest, allocated) < allocated {
                    facts.push((
                        pid,
                        None,
                        Fact::GpuHighest {
                            pid,
                            time,
                            allocated,
                        },
                    ));
                }
            }
            if let Some(refusal) = open
                .probes
                .blind_to_driver()
                .filter(|_| !open.has_told_refusal)
            {
                open.has_told_refusal = true;
                facts.push((
                    pid,
                    None,
                    Fact::GpuProbesRefused {
                        pid: None,
                        cause: refusal.to_string(),
                    },
                ));
            }
            match &outcome {
                Some(Ok(())) => facts.push((pid, None, Fact::GpuProbesClosed)),
                Some(Err(Refusal::Ended)) | None => {}
                Some(Err(refusal)) => facts.push((
                    pid,
                    None,
                    Fact::GpuProbesRefused {
                        pid: Some(pid),
                        cause: refusal.to_string(),
                    },
                )),
            }
            outcome.is_none()
        });
        facts
    }
}
