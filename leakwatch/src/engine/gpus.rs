//! Divides each of NVML's readings among the processes and the sets that it speaks of.

use std::collections::{BTreeMap, HashMap};

use super::processes::{ProcessTable, SetId};
use crate::gpu::{GpuMonitor, Reading};
use crate::observation::{GpuShare, Pid, Seconds};

pub struct Gpus {
    pub monitor: GpuMonitor,
    /// For each GPU, what processes that are not watched have on it.
    pub bytes_of_others: BTreeMap<String, u64>,
    read_at: Option<Seconds>,
}

impl Gpus {
    pub fn new(monitor: GpuMonitor) -> Self {
        Self {
            monitor,
            bytes_of_others: BTreeMap::new(),
            read_at: None,
        }
    }

    /// `None` if there is no news.
    pub fn shares(
        &mut self,
        processes: &mut ProcessTable,
        is_in_namespace: bool,
    ) -> Option<(Seconds, HashMap<SetId, Vec<GpuShare>>)> {
        let reading = self.monitor.latest();
        let time = reading.as_ref().map(|reading| reading.time);
        if std::mem::replace(&mut self.read_at, time) == time {
            return None;
        }
        for tracked in processes.all_mut() {
            tracked.gpus.clear();
        }
        self.bytes_of_others.clear();
        let mut shares: HashMap<SetId, Vec<GpuShare>> = HashMap::new();
        let ours = reading
            .as_deref()
            .map(|reading| our_pids(reading, processes, is_in_namespace))
            .unwrap_or_default();
        for device in reading.iter().flat_map(|reading| &reading.devices) {
            let Some(listed) = &device.processes else {
                continue;
            };
            let of_others = self.bytes_of_others.entry(device.name.clone()).or_default();
            for (pid, &bytes) in listed {
                let Some(tracked) = ours.get(pid).and_then(|pid| processes.get_mut(*pid)) else {
                    *of_others += bytes.unwrap_or(0);
                    continue;
                };
                tracked.gpus.push((device.name.clone(), bytes));
                let share = GpuShare {
                    pid: tracked.process.pid(),
                    gpu: device.name.clone(),
                    bytes,
                    capacity: device.memory,
                };
                for id in &tracked.sets {
                    shares.entry(*id).or_default().push(share.clone());
                }
            }
        }
        Some((time.unwrap_or(0.0), shares))
    }
}

/// By NVML's number. Inside a PID namespace, older drivers give the host's numbers and newer
/// ones the namespace's own; a host's number can equal that of an unrelated process in here.
fn our_pids(
    reading: &Reading,
    processes: &mut ProcessTable,
    is_in_namespace: bool,
) -> BTreeMap<Pid, Pid> {
    let listed: Vec<Pid> = reading
        .devices
        .iter()
        .flat_map(|device| device.processes.iter().flatten())
        .map(|(pid, _)| *pid)
        .collect();
    if !is_in_namespace {
        return listed.into_iter().map(|pid| (pid, pid)).collect();
    }
    let on_host = processes
        .all()
        .filter_map(|tracked| Some((tracked.host_pid?, tracked.process.pid())));
    let by_host: BTreeMap<_, _> = on_host
        .filter(|(host_pid, _)| listed.contains(host_pid))
        .collect();
    if !by_host.is_empty() {
        return by_host;
    }
    let mut maps_driver = |pid: &Pid| {
        let Some(tracked) = processes.get_mut(*pid) else {
            return false;
        };
        if !tracked.maps_gpu_driver {
            // It may have loaded the driver since its mappings were read.
            tracked.describe_at = 0.0;
        }
        tracked.maps_gpu_driver
    };
    listed
        .into_iter()
        .filter(|pid| maps_driver(pid))
        .map(|pid| (pid, pid))
        .collect()
}
