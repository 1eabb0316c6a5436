//! The engine's jobs at one moment, for those who must not wait for it.

use super::Engine;
use super::subject::Subject;
use crate::clock;
use crate::observation::{Counters, Pid, Seconds};
use crate::probes::{Family, Status};

/// A process must have lasted this long to get series of its own.
const MIN_PROCESS_AGE: Seconds = 3.0;
const MAX_PROCESSES_PER_JOB: usize = 32;

#[derive(Default)]
pub struct Snapshot {
    pub taken: Seconds,
    pub jobs: Vec<JobView>,
    pub probes: Vec<(Family, Status)>,
    pub events_lost: u64,
}

pub struct JobView {
    pub job_id: String,
    pub memory_bytes: Option<u64>,
    /// The largest ones.
    pub processes: Vec<ProcessView>,
    pub processes_left_out: usize,
}

pub struct ProcessView {
    pub pid: Pid,
    pub name: String,
    pub counters: Counters,
    pub calls: [u64; 4],
}

impl Engine {
    pub fn snapshot(&self) -> Snapshot {
        let jobs = self.jobs.iter().flat_map(|jobs| jobs.values()).filter_map(|id| self.subjects.get(id));
        let counters = self.probes.counters();
        Snapshot {
            taken: clock::now(),
            jobs: jobs.map(|job| self.view(job)).filter(|view| !view.processes.is_empty()).collect(),
            probes: self.probes.statuses.clone().into_iter().collect(),
            events_lost: counters.lifecycle_lost
                + counters.samples_lost
                + counters.stacks_lost
                + counters.processes_lost,
        }
    }

    fn view(&self, job: &Subject) -> JobView {
        let (accounting, now) = (&job.meter.accounting, clock::unix_now());
        let mut lasting: Vec<_> = accounting.members.keys().filter_map(|pid| self.processes.get(*pid)).collect();
        lasting.retain(|tracked| now - tracked.stat.started_unix_seconds() >= MIN_PROCESS_AGE);
        lasting.sort_by_key(|tracked| std::cmp::Reverse(tracked.counters.anonymous + tracked.counters.shared));
        let process = |tracked: &&super::processes::Tracked| ProcessView {
            pid: tracked.process.pid(),
            name: tracked.stat.name.clone(),
            counters: tracked.counters,
            calls: tracked.calls,
        };
        JobView {
            job_id: job.job_id.clone(),
            memory_bytes: accounting.latest().map(|bytes| bytes.held()),
            processes: lasting.iter().take(MAX_PROCESSES_PER_JOB).map(process).collect(),
            processes_left_out: lasting.len().saturating_sub(MAX_PROCESSES_PER_JOB),
        }
    }
}
