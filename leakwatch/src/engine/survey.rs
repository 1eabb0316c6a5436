//! The reads of a job's /proc files that take its address space's lock. They run in the background.

use std::sync::Arc;

use crate::clock;
use crate::health::Stage;
use crate::observation::{Counters, Pid, Role, Rollup, Seconds, Segment};
use crate::target::Process;
use crate::target::shared::SharedMemory;

/// So that a window waits no longer than this for the rollups of a job with many processes.
const MAX_ROLLUP_SLICE: Seconds = 0.1;

pub struct Surveyed {
    pub process: Arc<Process>,
    pub uses_shared_memory: bool,
    pub needs_description: bool,
}

pub struct Description {
    pub role: Role,
    /// It may hold segments that it has not touched.
    pub maps_shared_memory: bool,
    pub maps_gpu_driver: bool,
}

pub struct Survey {
    pub shared: SharedMemory,
    pub segments: Vec<Segment>,
    pub descriptions: Vec<(Pid, Description)>,
    pub seconds: Seconds,
}

fn describe(process: &Process) -> Option<Description> {
    let regions = process.regions().ok()?;
    let is_driver = |path: &str| path.contains("/libcuda.so") || path.starts_with("/dev/nvidia");
    Some(Description {
        role: process.role().ok()?,
        maps_shared_memory: regions
            .iter()
            .any(|region| region.shared && region.writable),
        maps_gpu_driver: regions.iter().any(|region| is_driver(region.path())),
    })
}

pub fn survey(mut shared: SharedMemory, mut members: Vec<Surveyed>) -> Survey {
    let mut descriptions = Vec::new();
    for member in members.iter_mut().filter(|member| member.needs_description) {
        if let Some(description) = describe(&member.process) {
            member.uses_shared_memory |= description.maps_shared_memory;
            descriptions.push((member.process.pid(), description));
        }
    }
    let started = clock::now();
    let users = || {
        members
            .iter()
            .filter(|member| member.uses_shared_memory)
            .map(|member| &*member.process)
    };
    let segments = match users().next().is_some() || shared.has_named_files() {
        true => Stage::SharedMemory
            .time(|| shared.segments(members.iter().map(|member| &*member.process), users())),
        false => Vec::new(),
    };
    Survey {
        shared,
        segments,
        descriptions,
        seconds: clock::now() - started,
    }
}

pub struct Rollups {
    pub started: Seconds,
    pub seconds: Seconds,
    /// `None` for a process that has ended.
    pub results: Vec<(Pid, Option<(Counters, Rollup)>)>,
}

pub fn roll_up(processes: Vec<Arc<Process>>) -> Rollups {
    let started = clock::now();
    let in_time = processes
        .iter()
        .enumerate()
        .take_while(|(index, _)| *index == 0 || clock::now() - started < MAX_ROLLUP_SLICE);
    let read = |process: &Process| {
        let rollup = Stage::Rollup.time(|| process.rollup()).ok()?;
        Some((process.counters().ok()?, rollup))
    };
    let results = in_time
        .map(|(_, process)| (process.pid(), read(process)))
        .collect();
    Rollups {
        started,
        seconds: clock::now() - started,
        results,
    }
}
