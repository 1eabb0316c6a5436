//! The table of watched processes.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use leakwatch_common::Sampling;

use super::survey::Description;
use crate::analysis::policy::jobs::{self, Enclosure};
use crate::analysis::watch;
use crate::clock;
use crate::observation::{Counters, Joiner, Pid, Role, Seconds, Uid, may_see};
use crate::probes::Probes;
use crate::target::{Process, Stat};
use crate::worker::protocol::LookRequest;

/// A process whose counters stand still is read less and less often, down to this.
const MAX_READING_INTERVAL: Seconds = 8.0;
/// By this age a worker has named itself.
const SETTLED_AGE: Seconds = 2.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(pub u64);

pub struct Tracked {
    pub process: Arc<Process>,
    pub stat: Stat,
    /// The nearest watched ancestor when it was first seen, so an orphan keeps its place.
    pub parent: Option<Pid>,
    pub program: String,
    pub enclosure: Option<Enclosure>,
    pub job_id: String,
    pub starts_jobs: bool,
    pub job: Option<SetId>,
    /// Its job, and every inspection that covers it.
    pub sets: Vec<SetId>,
    pub counters: Counters,
    pub calls: [u64; 4],
    /// Its bytes on each GPU that lists it.
    pub gpus: Vec<(String, Option<u64>)>,
    pub host_pid: Option<Pid>,
    pub uses_shared_memory: bool,
    pub oom_killed: bool,
    /// The user who may see its stacks.
    pub owner: Uid,
    pub role: Role,
    pub maps_gpu_driver: bool,
    /// When its role and mappings should next be read.
    pub describe_at: Seconds,
    /// How each investigation wants it sampled.
    pub demands: BTreeMap<SetId, Sampling>,
    /// The kernel's table was full.
    pub is_unsampled: bool,
    is_outdated: bool,
    pub out_of_memory_probe: Option<crate::probes::OutOfMemoryProbe>,
    read_at: Seconds,
    interval: Seconds,
}

impl Tracked {
    pub fn open(pid: Pid, parent: Option<Pid>) -> Option<Self> {
        let (process, stat) = Process::open(pid).ok()?;
        let mut tracked = Self {
            process: Arc::new(process),
            stat,
            parent,
            program: String::new(),
            enclosure: None,
            job_id: String::new(),
            starts_jobs: false,
            job: None,
            sets: Vec::new(),
            counters: Counters::default(),
            calls: [0; 4],
            gpus: Vec::new(),
            host_pid: None,
            uses_shared_memory: false,
            oom_killed: false,
            owner: 0,
            role: Role::default(),
            maps_gpu_driver: false,
            describe_at: 0.0,
            demands: BTreeMap::new(),
            is_unsampled: false,
            is_outdated: false,
            out_of_memory_probe: None,
            read_at: 0.0,
            interval: 1.0,
        };
        tracked.identify();
        Some(tracked)
    }

    /// Reads what an exec changes.
    pub fn identify(&mut self) {
        self.program = self
            .process
            .program()
            .unwrap_or_else(|_| self.stat.name.clone());
        self.owner = self.process.owner();
        self.describe_at = 0.0;
        self.out_of_memory_probe = None;
        self.enclosure =
            jobs::enclosure_of(self.process.cgroups().iter().map(|(_, path)| path.as_str()));
    }

    pub fn age(&self) -> Seconds {
        clock::unix_now() - self.stat.started_unix_seconds()
    }

    pub fn needs_description(&self) -> bool {
        clock::now() >= self.describe_at
    }

    pub fn describe(&mut self, description: &Description) {
        self.role = description.role;
        self.maps_gpu_driver = description.maps_gpu_driver;
        self.uses_shared_memory |= description.maps_shared_memory;
        self.describe_at = if self.age() < SETTLED_AGE {
            clock::now() + SETTLED_AGE
        } else {
            Seconds::INFINITY
        };
    }

    pub fn as_joiner(&self) -> Joiner {
        Joiner {
            pid: self.process.pid(),
            start_ticks: self.stat.start_ticks,
            name: self.stat.name.clone(),
            parent: self.parent.unwrap_or(0),
            is_fork: self.stat.is_fork,
            owner: self.owner,
            counters: self.counters,
        }
    }

    /// Tells the kernel to sample it as the most demanding investigation asks, or not at all.
    pub fn publish_sampling(&mut self, probes: &mut Probes) {
        let wanted = self
            .demands
            .values()
            .copied()
            .reduce(|one, other| Sampling {
                page_threshold: one.page_threshold.max(other.page_threshold),
                stack_chance: one.stack_chance.max(other.stack_chance),
                python: if one.python.thread_list == 0 {
                    other.python
                } else {
                    one.python
                },
            });
        if let Some(sampling) = wanted.filter(|sampling| sampling.python.thread_list != 0) {
            probes.set_interpreter(self.process.pid(), sampling.python);
        }
        self.is_unsampled = !probes.set_sampling(self.process.pid(), wanted) && wanted.is_some();
    }

    pub fn is_open_to(&self, viewer: Uid) -> bool {
        may_see(viewer, self.owner)
    }

    /// The flight recorder has seen it move, so its counters must not be passed on as they are.
    pub fn outdate(&mut self) {
        self.is_outdated = true;
    }

    pub fn reading_interval(&self) -> Seconds {
        self.interval
    }

    pub fn is_reading_due(&self, now: Seconds) -> bool {
        self.is_outdated || now - self.read_at >= self.interval * 0.9
    }

    /// `None` once the process has given up its memory.
    pub fn read(&mut self, probes: &Probes) -> Option<Counters> {
        self.is_outdated = false;
        let elapsed = clock::now() - std::mem::replace(&mut self.read_at, clock::now());
        let (counters, kernel) = (
            self.process.counters().ok()?,
            probes.watched(self.process.pid())?,
        );
        let counters = Counters {
            copied: kernel.copied_bytes,
            ..counters
        };
        let held = |counters: &Counters| counters.anonymous + counters.shared + counters.swap;
        let speed = held(&counters).abs_diff(held(&self.counters)) as f64 / elapsed.max(0.1);
        let slower = (self.interval * 1.5).min(MAX_READING_INTERVAL);
        self.interval = if counters == self.counters {
            slower
        } else {
            slower.min(watch::reading_interval(speed))
        };
        self.uses_shared_memory |= counters.shared > 0;
        self.host_pid = Some(kernel.host_pid as Pid).filter(|pid| *pid != 0);
        (self.counters, self.calls) = (counters, kernel.calls);
        Some(counters)
    }
}

#[derive(Default)]
pub struct ProcessTable {
    tracked: HashMap<Pid, Tracked>,
    /// Processes that ended before they could be opened, with their nearest watched ancestors.
    pub missed: HashMap<Pid, Pid>,
}

impl ProcessTable {
    pub fn get(&self, pid: Pid) -> Option<&Tracked> {
        self.tracked.get(&pid)
    }

    pub fn get_mut(&mut self, pid: Pid) -> Option<&mut Tracked> {
        self.tracked.get_mut(&pid)
    }

    pub fn get_with_parent(&mut self, pid: Pid) -> Option<(&mut Tracked, Option<&mut Tracked>)> {
        let parent = self
            .get(pid)?
            .parent
            .filter(|parent| *parent != pid)
            .unwrap_or(0);
        let [tracked, parent] = self.tracked.get_disjoint_mut([&pid, &parent]);
        Some((tracked?, parent))
    }

    /// The process itself, or whoever stands in for one that was missed.
    pub fn nearest(&self, pid: Pid) -> Option<&Tracked> {
        self.get(pid).or_else(|| self.get(*self.missed.get(&pid)?))
    }

    pub fn insert(&mut self, tracked: Tracked) {
        self.tracked.insert(tracked.process.pid(), tracked);
    }

    pub fn remove(&mut self, pid: Pid) -> Option<Tracked> {
        self.missed.remove(&pid);
        self.tracked.remove(&pid)
    }

    pub fn all(&self) -> impl Iterator<Item = &Tracked> {
        self.tracked.values()
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Tracked> {
        self.tracked.values_mut()
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.tracked.keys().copied()
    }

    /// `root` first, and parents before their children.
    pub fn tree(&self, root: Pid) -> Vec<Pid> {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for (pid, tracked) in &self.tracked {
            // A parent's pid may have passed to a younger process.
            let parent = tracked.parent.filter(|parent| {
                self.get(*parent)
                    .is_some_and(|p| p.stat.start_ticks <= tracked.stat.start_ticks)
            });
            children.entry(parent.unwrap_or(0)).or_default().push(*pid);
        }
        let (mut found, mut next) = (vec![root], 0);
        while let Some(parent) = found.get(next) {
            let below = children.remove(parent).unwrap_or_default();
            found.extend(below);
            next += 1;
        }
        found
    }

    /// Parents come before their children.
    pub fn joiners(&self, pids: impl Iterator<Item = Pid>) -> Vec<Joiner> {
        let mut joiners: Vec<_> = pids
            .filter_map(|pid| self.get(pid))
            .map(Tracked::as_joiner)
            .collect();
        joiners.sort_by_key(|joiner| (joiner.start_ticks, joiner.pid));
        joiners
    }

    /// For a look at `root` and those of `pids`.
    pub fn look_request(
        &self,
        root: Pid,
        pids: Vec<Pid>,
        viewer: Uid,
        own_code: Vec<PathBuf>,
    ) -> LookRequest {
        let on_gpus = |pid: &Pid| {
            Some((
                *pid,
                self.get(*pid)?
                    .gpus
                    .iter()
                    .filter_map(|(_, bytes)| *bytes)
                    .reduce(u64::saturating_add)?,
            ))
        };
        let mut members = self.joiners(pids.iter().copied());
        members.sort_by_key(|member| member.pid != root);
        LookRequest {
            viewer,
            members,
            own_code,
            gpu_bytes: pids.iter().filter_map(on_gpus).collect(),
        }
    }

    pub fn largest(&self, pids: impl Iterator<Item = Pid>) -> Option<&Tracked> {
        pids.filter_map(|pid| self.get(pid))
            .max_by_key(|tracked| tracked.counters.anonymous)
    }
}
