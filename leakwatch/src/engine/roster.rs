//! The watched processes and the sets that they belong to, kept in step with forks, execs and exits.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use super::process_set::ProcessSet;
use super::processes::{ProcessTable, SetId, Tracked};
use super::rules::Rules;
use crate::analysis::policy::governor::Pacer;
use crate::analysis::policy::job::Job;
use crate::analysis::policy::jobs::{self, Newcomer, Parent};
use crate::clock;
use crate::health::Stage;
use crate::observation::{Ending, Event, FileId, Lifecycle, Measurement, Pid, ROOT, Seconds};
use crate::probes::{Probes, events};
use crate::target::discovery;

/// Rescans catch what lost events hid, and processes that were moved into a cgroup.
const RESCAN_SHARE: f64 = 0.001;
const MIN_RESCAN_INTERVAL: Seconds = 2.0;
/// A flood must not keep the loop from its other work.
const MAX_DRAIN_SECONDS: Seconds = 0.2;
/// Twice what the kernel's ring holds.
const MAX_PENDING: usize = 50_000;

/// Which processes are watched.
#[derive(Clone, Debug)]
pub enum Scope {
    Host,
    /// With their descendants, and the cgroups below them.
    Only {
        pids: Vec<Pid>,
        cgroups: Vec<PathBuf>,
    },
}

/// How processes are grouped into jobs, where they are.
pub struct Grouping {
    pub rules: Rules,
    pub budget: f64,
    pub own_code: Vec<PathBuf>,
}

pub struct Roster {
    pub scope: Scope,
    pub processes: ProcessTable,
    pub sets: BTreeMap<SetId, ProcessSet>,
    pub jobs: HashMap<String, SetId>,
    /// Since they were last taken: each victim's job, by id and as a set.
    pub oom_kills: Vec<(String, Option<SetId>)>,
    /// All events until then have been handled.
    pub heard_until: Seconds,
    pub rescans: Pacer,
    pub(super) grouping: Option<Grouping>,
    last_set: SetId,
    /// Read from the ring, but later than the last activity that was routed.
    pending: VecDeque<Event<Lifecycle>>,
}

impl Roster {
    pub fn new(scope: Scope, grouping: Option<Grouping>, probes: &mut Probes) -> Self {
        let (processes, sets, jobs, oom_kills, heard_until, rescans, last_set, pending) =
            Default::default();
        let mut roster = Self {
            scope,
            processes,
            sets,
            jobs,
            oom_kills,
            heard_until,
            rescans,
            grouping,
            last_set,
            pending,
        };
        if let Scope::Only { pids, .. } = roster.scope.clone() {
            // From the moment that a process is watched the kernel adds its forks, so this settles.
            let mut known = HashSet::new();
            for _ in 0..4 {
                let mut found = discovery::with_descendants(&pids);
                found.retain(|pid| known.insert(*pid));
                if found.is_empty() {
                    break;
                }
                roster.adopt(found, probes);
            }
        }
        roster.rescan(probes);
        roster
    }

    /// Handles both rings in order of time. Returns whether it got to their ends.
    pub fn drain(&mut self, probes: &mut Probes) -> bool {
        Stage::Route.time(|| {
            let (mut fetched_at, mut bytes) = (self.fetch_lifecycle(probes), Vec::new());
            let started = fetched_at;
            while probes.next_activity(&mut bytes) {
                let Some(Event {
                    time,
                    pid,
                    what: is_gpus,
                    ..
                }) = events::envelope(&bytes)
                else {
                    continue;
                };
                if time > fetched_at {
                    fetched_at = self.fetch_lifecycle(probes);
                }
                self.apply_until(time, probes);
                self.for_viewers_of(pid, |set| {
                    set.uses_gpu |= is_gpus;
                    if let Some(investigation) = &mut set.investigation {
                        investigation.route(&bytes);
                    }
                });
                if clock::now() > started + MAX_DRAIN_SECONDS {
                    self.heard_until = time;
                    return false;
                }
            }
            self.apply_until(Seconds::INFINITY, probes);
            self.heard_until = started;
            true
        })
    }

    /// Each set of the process that is investigated for someone who may see it.
    pub fn for_viewers_of(&mut self, pid: Pid, mut visit: impl FnMut(&mut ProcessSet)) {
        let Some(tracked) = self.processes.get(pid) else {
            return;
        };
        for id in &tracked.sets {
            let is_viewer = |set: &&mut ProcessSet| {
                set.investigation
                    .as_ref()
                    .is_some_and(|found| tracked.is_open_to(found.terms.viewer))
            };
            if let Some(set) = self.sets.get_mut(id).filter(is_viewer) {
                visit(set);
            }
        }
    }

    fn fetch_lifecycle(&mut self, probes: &mut Probes) -> Seconds {
        let now = clock::now();
        let room = MAX_PENDING.saturating_sub(self.pending.len());
        self.pending
            .extend(std::iter::from_fn(|| probes.next_lifecycle()).take(room));
        now
    }

    fn apply_until(&mut self, time: Seconds, probes: &mut Probes) {
        while let Some(Event {
            time, pid, what, ..
        }) = self.pending.pop_front_if(|event| event.time <= time)
        {
            match what {
                Lifecycle::Fork { child } => self.on_fork(pid, child, time, probes),
                Lifecycle::Exec => self.on_exec(pid, time, probes),
                Lifecycle::Exit { wait_status } => self.on_exit(pid, wait_status, time, probes),
                Lifecycle::OomKill => self.on_oom_kill(pid, time),
                Lifecycle::Flight(record) => self.on_flight(&record),
                Lifecycle::SharedMemory { file } => self.on_shared_memory(pid, file),
            }
        }
    }

    pub(super) fn on_shared_memory(&mut self, pid: Pid, file: Option<FileId>) {
        if let Some(tracked) = self.processes.get_mut(pid) {
            tracked.uses_shared_memory = true;
        }
        for id in self
            .processes
            .nearest(pid)
            .iter()
            .flat_map(|tracked| &tracked.sets)
        {
            if let Some((set, file)) = self.sets.get_mut(id).zip(file) {
                set.meter.note_shared_file(file);
            }
        }
    }

    pub fn rescan(&mut self, probes: &mut Probes) {
        let started = clock::now();
        let in_kernel: HashSet<Pid> = probes.watched_pids().into_iter().collect();
        let mut found = match &self.scope {
            Scope::Host => discovery::all_processes(),
            Scope::Only { cgroups, .. } => cgroups
                .iter()
                .flat_map(|folder| discovery::in_cgroup(folder))
                .collect(),
        };
        // Whatever is in the ring is no loss.
        let is_drained = self.drain(probes);
        let unheard_of: Vec<_> = self
            .processes
            .pids()
            .filter(|pid| is_drained && !in_kernel.contains(pid))
            .collect();
        for pid in unheard_of {
            if self
                .processes
                .get(pid)
                .is_some_and(|tracked| !tracked.process.is_alive())
            {
                self.on_exit(pid, None, clock::now(), probes);
            }
        }
        self.processes
            .missed
            .retain(|pid, _| in_kernel.contains(pid));
        found.extend(in_kernel);
        self.adopt(found, probes);
        self.rescans
            .done(started, clock::now(), RESCAN_SHARE, MIN_RESCAN_INTERVAL);
    }

    /// For processes whose fork was not seen.
    pub fn adopt(&mut self, mut pids: Vec<Pid>, probes: &mut Probes) {
        pids.sort_unstable();
        pids.dedup();
        pids.retain(|pid| self.processes.get(*pid).is_none() && *pid != std::process::id());
        let mut newcomers: Vec<_> = pids
            .into_iter()
            .filter_map(|pid| Tracked::open(pid, None))
            .collect();
        // Our own children investigate, add traps or time them, and are no jobs, unless they were asked for.
        let is_named = |pid| matches!(&self.scope, Scope::Only { pids, .. } if pids.contains(&pid));
        newcomers.retain(|tracked| {
            tracked.stat.parent != std::process::id() || is_named(tracked.process.pid())
        });
        newcomers.sort_by_key(|tracked| tracked.stat.start_ticks);
        for mut tracked in newcomers {
            let pid = tracked.process.pid();
            if probes.watch(pid) && tracked.process.is_alive() {
                tracked.parent = Some(tracked.stat.parent)
                    .filter(|parent| self.processes.get(*parent).is_some());
                self.admit(tracked, clock::now(), probes);
            } else {
                probes.unwatch(pid);
            }
        }
    }

    fn admit(&mut self, mut tracked: Tracked, time: Seconds, probes: &mut Probes) {
        let pid = tracked.process.pid();
        if let Some(parent) = tracked.parent.and_then(|parent| self.processes.get(parent)) {
            tracked.sets = parent
                .sets
                .iter()
                .copied()
                .filter(|id| Some(*id) != parent.job)
                .collect();
            tracked.uses_shared_memory |= parent.uses_shared_memory;
            tracked.demands.clone_from(&parent.demands);
        }
        self.processes.insert(tracked);
        self.assign_job(pid);
        self.enter_sets(pid, time, probes);
    }

    /// Until its workers have spoken, it is sampled as its parent or its last program was.
    fn enter_sets(&mut self, pid: Pid, time: Seconds, probes: &mut Probes) {
        let ids = self
            .processes
            .get(pid)
            .map(|tracked| tracked.sets.clone())
            .unwrap_or_default();
        for id in &ids {
            if let Some(set) = self.sets.get_mut(id) {
                set.join(pid, time, &mut self.processes, probes);
            }
        }
        let Some(tracked) = self.processes.get_mut(pid) else {
            return;
        };
        let (owner, is_fork) = (tracked.owner, tracked.stat.is_fork);
        tracked.demands.retain(|id, sampling| {
            if !is_fork {
                sampling.python = bytemuck::Zeroable::zeroed();
            }
            let investigation = self.sets.get(id).and_then(|set| set.investigation.as_ref());
            ids.contains(id)
                && investigation
                    .is_some_and(|found| crate::observation::may_see(found.terms.viewer, owner))
        });
        tracked.publish_sampling(probes);
    }

    fn assign_job(&mut self, pid: Pid) {
        let Some((tracked, parent)) = self.processes.get_with_parent(pid) else {
            return;
        };
        let is_launcher = jobs::is_launcher(&tracked.program, &tracked.stat.name);
        let inherited = parent
            .as_ref()
            .map(|parent| (parent.job_id.clone(), parent.job.is_some()));
        // An editor's terminal and a batch system's step are no part of the program that started them.
        let breaks_away = |parent: &Tracked| {
            (is_launcher && tracked.stat.leads_terminal)
                || (parent.owner == ROOT && tracked.owner != ROOT && !tracked.stat.is_fork)
        };
        let parent = parent.map(|parent| Parent {
            job_id: &parent.job_id,
            starts_jobs: parent.starts_jobs || breaks_away(parent),
            enclosure: parent.enclosure.as_ref(),
        });
        let parents_job = parent.as_ref().map(|parent| parent.job_id);
        let (program, start_ticks, enclosure) = (
            &*tracked.program,
            tracked.stat.start_ticks,
            tracked.enclosure.as_ref(),
        );
        let job_id = jobs::job_id(&Newcomer {
            pid,
            program,
            is_launcher,
            start_ticks,
            enclosure,
            parent,
        });
        tracked.starts_jobs = is_launcher && parents_job != Some(&job_id);
        let stays = std::mem::replace(&mut tracked.job_id, job_id) == tracked.job_id;
        let Some(grouping) = &self.grouping else {
            return;
        };
        let inherited = inherited
            .filter(|(id, _)| *id == tracked.job_id)
            .map(|(_, is_followed)| is_followed);
        let is_followed = grouping.rules.admit(tracked, inherited);
        if stays && is_followed == tracked.job.is_some() {
            return;
        }
        if let Some(old) = tracked.job.take() {
            tracked.sets.retain(|id| *id != old);
            self.sets
                .entry(old)
                .and_modify(|set| set.leave(pid, None, clock::now()));
        }
        if !is_followed {
            return;
        }
        let id = *self.jobs.entry(tracked.job_id.clone()).or_insert_with(|| {
            self.last_set.0 += 1;
            let job = Job::new(tracked.owner, clock::now() - tracked.age(), clock::now());
            self.sets.insert(
                self.last_set,
                ProcessSet::new(tracked, Some(job), grouping.budget),
            );
            self.last_set
        });
        tracked.job = Some(id);
        tracked.sets.push(id);
    }

    pub fn add_tree(&mut self, root: Pid, budget: f64, probes: &Probes) -> Option<SetId> {
        let mut set = ProcessSet::new(self.processes.get(root)?, None, budget);
        self.last_set.0 += 1;
        for pid in self.processes.tree(root) {
            self.processes.get_mut(pid)?.sets.push(self.last_set);
            set.join(pid, clock::now(), &mut self.processes, probes);
        }
        self.sets.insert(self.last_set, set);
        Some(self.last_set)
    }

    /// A process that outlives its job gets a new one.
    pub fn remove_set(&mut self, id: SetId, probes: &mut Probes) -> Option<ProcessSet> {
        let set = self.sets.remove(&id)?;
        if set.job.is_some() {
            self.jobs.remove(&set.usage.job_id);
        }
        for pid in set.usage.pids() {
            let Some(tracked) = self.processes.get_mut(pid) else {
                continue;
            };
            tracked.sets.retain(|other| *other != id);
            if tracked.job.take_if(|job| *job == id).is_none() {
                continue;
            }
            self.assign_job(pid);
            if let Some(heir) = self
                .processes
                .get(pid)
                .and_then(|tracked| self.sets.get_mut(&tracked.job?))
            {
                heir.join(pid, clock::now(), &mut self.processes, probes);
            }
        }
        Some(set)
    }

    fn on_fork(&mut self, parent: Pid, child: Pid, time: Seconds, probes: &mut Probes) {
        let Some(parent) = self
            .processes
            .nearest(parent)
            .map(|tracked| tracked.process.pid())
        else {
            return;
        };
        if self
            .processes
            .get(child)
            .is_some_and(|known| known.process.is_alive())
        {
            return;
        }
        self.on_exit(child, None, time, probes);
        // The kernel's own table says whether the pid is still that of the child.
        match probes
            .watched(child)
            .and_then(|_| Tracked::open(child, Some(parent)))
        {
            Some(tracked) => self.admit(tracked, time, probes),
            None => _ = self.processes.missed.insert(child, parent),
        }
    }

    fn on_exec(&mut self, pid: Pid, time: Seconds, probes: &mut Probes) {
        let has_parent = self
            .processes
            .get_with_parent(pid)
            .is_some_and(|(_, parent)| parent.is_some());
        let Some(tracked) = self.processes.get_mut(pid) else {
            return;
        };
        let Ok(stat) = tracked.process.stat() else {
            return;
        };
        tracked.stat = stat;
        tracked.identify();
        // An orphan stays in the job that made it.
        if has_parent || tracked.parent.is_none() {
            self.assign_job(pid);
        }
        self.enter_sets(pid, time, probes);
    }

    fn on_exit(&mut self, pid: Pid, wait_status: Option<i32>, time: Seconds, probes: &mut Probes) {
        let status = wait_status.map(std::process::ExitStatus::from_raw);
        let ending = Ending {
            unix_seconds: time + clock::unix_offset(),
            exit_code: status.and_then(|status| status.code()),
            signal: status.and_then(|status| status.signal()),
            oom_killed: self
                .processes
                .get(pid)
                .is_some_and(|tracked| tracked.oom_killed),
        };
        for id in self
            .processes
            .nearest(pid)
            .iter()
            .flat_map(|tracked| &tracked.sets)
        {
            self.sets
                .entry(*id)
                .and_modify(|set| set.leave(pid, Some(ending), time));
        }
        // We may have written the entry just after the kernel removed it.
        if self
            .processes
            .remove(pid)
            .is_some_and(|tracked| !tracked.demands.is_empty())
            && probes.watched(pid).is_none()
        {
            probes.set_sampling(pid, None);
        }
    }

    fn on_oom_kill(&mut self, pid: Pid, time: Seconds) {
        let Some(tracked) = self.processes.get_mut(pid) else {
            return;
        };
        // The kernel marks each of a victim's threads.
        if std::mem::replace(&mut tracked.oom_killed, true) || self.grouping.is_none() {
            return;
        }
        let (job, name) = (tracked.job, tracked.stat.name.clone());
        self.oom_kills.push((tracked.job_id.clone(), job));
        let culprit = job.and_then(|id| self.culprit(self.sets.get(&id)?, time));
        if let Some(victim) = job.and_then(|id| self.sets.get_mut(&id)?.job.as_mut()) {
            victim.culprit = culprit;
        }
        // A pod's or a batch script's first process outlives the training, whose end is the one that matters.
        if let Some(set) = job.and_then(|id| self.sets.get_mut(&id))
            && self
                .processes
                .largest(set.usage.pids())
                .is_some_and(|largest| largest.process.pid() == pid)
        {
            set.note(time, Measurement::Root { pid, name });
        }
    }
}
