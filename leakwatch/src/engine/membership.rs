//! Keeps the process table, and who belongs to which process set, in step with forks, execs and exits.

use std::collections::HashSet;

use super::job::Job;
use super::process_set::{ProcessSet, SetId};
use super::processes::Tracked;
use super::{Engine, Scope};
use crate::analysis::policy::jobs::{self, Newcomer, Parent};
use crate::clock;
use crate::observation::{Event, Lifecycle, Pid, ROOT, Seconds};
use crate::report::Ending;
use crate::target::discovery;

/// Rescans catch what lost events hid, and processes that were moved into a cgroup.
const RESCAN_SHARE: f64 = 0.001;
const MIN_RESCAN_INTERVAL: Seconds = 2.0;

impl Engine {
    pub(super) fn adopt_named_pids(&mut self) {
        let Scope::Only { pids, .. } = self.scope.clone() else { return };
        // From the moment that a process is watched the kernel adds its forks, so this settles.
        let mut known = HashSet::new();
        for _ in 0..4 {
            let mut found = discovery::with_descendants(&pids);
            found.retain(|pid| known.insert(*pid));
            if found.is_empty() {
                break;
            }
            self.adopt(found);
        }
    }

    pub(super) fn rescan(&mut self) {
        let started = clock::now();
        let in_kernel: HashSet<Pid> = self.probes.watched_pids().into_iter().collect();
        let mut found = match &self.scope {
            Scope::Host => discovery::all_processes(),
            Scope::Only { cgroups, .. } => cgroups.iter().flat_map(|folder| discovery::in_cgroup(folder)).collect(),
        };
        // Whatever is in the ring is no loss.
        let is_drained = self.drain();
        let unheard_of: Vec<_> = self.processes.pids().filter(|pid| is_drained && !in_kernel.contains(pid)).collect();
        for pid in unheard_of {
            if self.processes.get(pid).is_some_and(|tracked| !tracked.process.is_alive()) {
                self.on_exit(pid, None, clock::now());
            }
        }
        self.processes.missed.retain(|pid, _| in_kernel.contains(pid));
        found.extend(in_kernel);
        self.adopt(found);
        self.rescans.done(started, clock::now(), RESCAN_SHARE, MIN_RESCAN_INTERVAL);
    }

    /// For processes whose fork was not seen.
    pub(super) fn adopt(&mut self, mut pids: Vec<Pid>) {
        pids.sort_unstable();
        pids.dedup();
        pids.retain(|pid| self.processes.get(*pid).is_none() && *pid != std::process::id());
        let mut newcomers: Vec<_> = pids.into_iter().filter_map(|pid| Tracked::open(pid, None)).collect();
        // Our own children add traps or time them, and are no jobs, unless they were asked for.
        let is_named = |pid| matches!(&self.scope, Scope::Only { pids, .. } if pids.contains(&pid));
        newcomers.retain(|tracked| tracked.stat.parent != std::process::id() || is_named(tracked.process.pid()));
        newcomers.sort_by_key(|tracked| tracked.stat.start_ticks);
        for mut tracked in newcomers {
            let pid = tracked.process.pid();
            if self.probes.watch(pid) && tracked.process.is_alive() {
                tracked.parent = Some(tracked.stat.parent).filter(|parent| self.processes.get(*parent).is_some());
                // It may hold segments that it has not touched.
                tracked.uses_shared_memory =
                    tracked.process.regions().is_ok_and(|all| all.iter().any(|r| r.shared && r.writable));
                self.admit(tracked);
            } else {
                self.probes.unwatch(pid);
            }
        }
    }

    fn admit(&mut self, mut tracked: Tracked) {
        let pid = tracked.process.pid();
        if let Some(parent) = tracked.parent.and_then(|parent| self.processes.get(parent)) {
            tracked.sets = parent.sets.iter().copied().filter(|id| Some(*id) != parent.job).collect();
            tracked.uses_shared_memory |= parent.uses_shared_memory;
            tracked.sampled =
                parent.sampled.as_ref().filter(|_| tracked.stat.is_fork).map(|sampled| Box::new(sampled.fork()));
        }
        self.processes.insert(tracked);
        self.assign_job(pid);
        self.enter_sets(pid);
    }

    fn enter_sets(&mut self, pid: Pid) {
        for id in self.processes.get(pid).map(|tracked| tracked.sets.clone()).unwrap_or_default() {
            if let Some(set) = self.sets.get_mut(&id) {
                set.meter.join(pid, &mut self.processes, &self.probes);
            }
        }
        self.sync_sampling(pid);
    }

    fn assign_job(&mut self, pid: Pid) {
        let Some((tracked, parent)) = self.processes.get_with_parent(pid) else { return };
        let is_launcher = jobs::is_launcher(&tracked.program, &tracked.stat.name);
        let inherited = parent.as_ref().map(|parent| (parent.job_id.clone(), parent.job.is_some()));
        // An editor's terminal and a batch system's step are no part of the program that started them.
        let breaks_away = |parent: &Tracked| {
            (is_launcher && tracked.stat.leads_terminal)
                || (parent.owner == ROOT && tracked.owner != ROOT && !tracked.stat.is_fork)
        };
        let parent = parent.map(|p| Parent {
            job_id: &p.job_id,
            starts_jobs: p.starts_jobs || breaks_away(p),
            enclosure: p.enclosure.as_ref(),
        });
        let parents_job = parent.as_ref().map(|parent| parent.job_id);
        let (program, start_ticks, enclosure) =
            (&*tracked.program, tracked.stat.start_ticks, tracked.enclosure.as_ref());
        let job_id = jobs::job_id(&Newcomer { pid, program, is_launcher, start_ticks, enclosure, parent });
        tracked.starts_jobs = is_launcher && parents_job != Some(&job_id);
        let stays = std::mem::replace(&mut tracked.job_id, job_id) == tracked.job_id;
        let Some(monitor) = &mut self.monitor else { return };
        let inherited = inherited.filter(|(id, _)| *id == tracked.job_id).map(|(_, is_followed)| is_followed);
        let is_followed = monitor.policy.rules.admit(tracked, inherited);
        if stays && is_followed == tracked.job.is_some() {
            return;
        }
        if let Some(old) = tracked.job.take() {
            tracked.sets.retain(|id| *id != old);
            self.sets.entry(old).and_modify(|set| set.remove_member(pid, None, clock::now()));
        }
        if !is_followed {
            return;
        }
        let id = *monitor.jobs.entry(tracked.job_id.clone()).or_insert_with(|| {
            self.last_set.0 += 1;
            self.sets.insert(self.last_set, ProcessSet::new(tracked, Some(Job::new(tracked, monitor.policy.budget))));
            self.last_set
        });
        tracked.job = Some(id);
        tracked.sets.push(id);
    }

    /// For a process that has outlived its job.
    pub(super) fn find_new_job(&mut self, pid: Pid) {
        self.assign_job(pid);
        self.enter_sets(pid);
    }

    pub(super) fn add_tree_set(&mut self, root: Pid) -> SetId {
        self.last_set.0 += 1;
        let id = self.last_set;
        let Some(mut set) = self.processes.get(root).map(|root| ProcessSet::new(root, None)) else { return id };
        for pid in self.processes.tree(root) {
            self.processes.get_mut(pid).into_iter().for_each(|tracked| tracked.sets.push(id));
            set.meter.join(pid, &mut self.processes, &self.probes);
        }
        self.sets.insert(id, set);
        id
    }

    pub(super) fn apply(&mut self, event: Event<Lifecycle>) {
        let Event { time, pid, .. } = event;
        match event.what {
            Lifecycle::Fork { child } => self.on_fork(pid, child),
            Lifecycle::Exec => self.on_exec(pid, time),
            Lifecycle::Exit { wait_status } => self.on_exit(pid, Some(wait_status), time),
            Lifecycle::OomKill => self.on_oom_kill(pid),
            Lifecycle::SharedMemory { file } => {
                self.processes.get_mut(pid).into_iter().for_each(|tracked| tracked.uses_shared_memory = true);
                for id in self.processes.nearest(pid).iter().flat_map(|tracked| &tracked.sets) {
                    self.sets.entry(*id).and_modify(|set| set.meter.note_shared_file(file));
                }
            }
        }
    }

    fn on_fork(&mut self, parent: Pid, child: Pid) {
        let Some(parent) = self.processes.nearest(parent).map(|tracked| tracked.process.pid()) else { return };
        if self.processes.get(child).is_some_and(|known| known.process.is_alive()) {
            return;
        }
        self.on_exit(child, None, clock::now());
        // The kernel's own table says whether the pid is still that of the child.
        match self.probes.watched(child).and_then(|_| Tracked::open(child, Some(parent))) {
            Some(tracked) => self.admit(tracked),
            None => drop(self.processes.missed.insert(child, parent)),
        }
    }

    fn on_exec(&mut self, pid: Pid, time: Seconds) {
        self.end_address_space(pid, time);
        let has_parent = self.processes.get_with_parent(pid).is_some_and(|(_, parent)| parent.is_some());
        let Some(tracked) = self.processes.get_mut(pid) else { return };
        let Ok(stat) = tracked.process.stat() else { return };
        (tracked.stat, tracked.sampled) = (stat, None);
        tracked.identify();
        // An orphan stays in the job that made it.
        if has_parent || tracked.parent.is_none() {
            self.assign_job(pid);
        }
        self.enter_sets(pid);
    }

    fn end_address_space(&mut self, pid: Pid, time: Seconds) {
        for id in self.processes.get(pid).iter().flat_map(|tracked| &tracked.sets) {
            let investigation = self.sets.get_mut(id).and_then(|set| set.investigation.as_mut());
            for block in investigation.map(|found| found.end_address_space(pid, time)).unwrap_or_default() {
                self.probes.forget_block(pid, block);
            }
        }
    }

    fn on_exit(&mut self, pid: Pid, wait_status: Option<i32>, time: Seconds) {
        use std::os::unix::process::ExitStatusExt;
        self.end_address_space(pid, time);
        let status = wait_status.map(std::process::ExitStatus::from_raw);
        let ending = Ending {
            unix_seconds: time + clock::unix_offset(),
            exit_code: status.and_then(|status| status.code()),
            signal: status.and_then(|status| status.signal()),
            oom_killed: self.processes.get(pid).is_some_and(|tracked| tracked.oom_killed),
        };
        for id in self.processes.nearest(pid).iter().flat_map(|tracked| &tracked.sets) {
            self.sets.entry(*id).and_modify(|set| set.remove_member(pid, Some(ending), time));
        }
        // We may have written the entry just after the kernel removed it.
        if self.processes.remove(pid).is_some_and(|tracked| tracked.sampled.is_some())
            && self.probes.watched(pid).is_none()
        {
            self.probes.set_sampling(pid, None);
        }
    }
}
