//! Hands each of NVML's readings to the processes and the process sets that it speaks of.

use std::collections::{BTreeMap, HashMap};

use super::Engine;
use super::process_set::SetId;
use crate::analysis::gpu::Share;
use crate::gpu::Reading;
use crate::observation::Pid;

impl Engine {
    pub(super) fn follow_gpus(&mut self) {
        let reading = self.gpus.latest();
        let time = reading.as_ref().map(|reading| reading.time);
        if std::mem::replace(&mut self.gpus_read_at, time) == time {
            return;
        }
        self.processes.all_mut().for_each(|tracked| tracked.gpus.clear());
        self.gpu_bytes_of_others.clear();
        let mut shares: HashMap<SetId, Vec<Share>> = HashMap::new();
        let ours = reading.as_deref().map(|reading| self.our_pids(reading)).unwrap_or_default();
        for device in reading.iter().flat_map(|reading| &reading.devices) {
            let Some(processes) = &device.processes else { continue };
            let of_others = self.gpu_bytes_of_others.entry(device.name.clone()).or_default();
            for (pid, &bytes) in processes {
                let Some(tracked) = ours.get(pid).and_then(|pid| self.processes.get_mut(*pid)) else {
                    *of_others += bytes.unwrap_or(0);
                    continue;
                };
                tracked.gpus.push((device.name.clone(), bytes));
                for id in &tracked.sets {
                    shares.entry(*id).or_default().push(Share {
                        gpu: device.name.clone(),
                        bytes,
                        capacity: device.memory,
                    });
                }
            }
        }
        let thresholds = self.monitor.as_ref().map(|monitor| monitor.policy.thresholds);
        for (id, set) in &mut self.sets {
            let shares = shares.remove(id).unwrap_or_default();
            let usage = if shares.is_empty() { set.gpu.as_mut() } else { Some(set.gpu.get_or_insert_default()) };
            let Some(usage) = usage else { continue };
            usage.note(time.unwrap_or(0.0), &shares);
            if let Some((job, thresholds)) = set.job.as_mut().zip(thresholds) {
                job.note_gpu(usage, &thresholds);
            }
        }
    }

    /// By NVML's number. Inside a PID namespace, older drivers give the host's numbers and newer
    /// ones the namespace's own; a host's number can equal that of an unrelated process in here.
    fn our_pids(&self, reading: &Reading) -> BTreeMap<Pid, Pid> {
        let listed: Vec<Pid> =
            reading.devices.iter().flat_map(|device| device.processes.iter().flatten()).map(|(pid, _)| *pid).collect();
        if !self.probes.is_in_namespace {
            return listed.into_iter().map(|pid| (pid, pid)).collect();
        }
        let on_host = self.processes.all().filter_map(|tracked| Some((tracked.host_pid?, tracked.process.pid())));
        let by_host: BTreeMap<_, _> = on_host.filter(|(host_pid, _)| listed.contains(host_pid)).collect();
        let maps_driver = |pid: &Pid| {
            let regions = self.processes.get(*pid).and_then(|tracked| tracked.process.regions().ok());
            regions.is_some_and(|all| {
                all.iter()
                    .any(|region| region.path().contains("/libcuda.so") || region.path().starts_with("/dev/nvidia"))
            })
        };
        if by_host.is_empty() {
            listed.into_iter().filter(maps_driver).map(|pid| (pid, pid)).collect()
        } else {
            by_host
        }
    }
}
