//! Forks, execs and exits, as far as /proc shows them. A process that lives between two polls is missed.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::kernel_layout;
use crate::analysis::policy::governor::Pacer;
use crate::clock;
use crate::observation::{Event, Lifecycle, Pid, Seconds, may_see};
use crate::target::{Process, Stat, discovery, own_user};

/// The share of a CPU that polling may take, and how often it is done at most.
const PACE: (f64, Seconds) = (0.02, 0.02);

pub struct Poller {
    pub is_in_namespace: bool,
    watched: BTreeMap<Pid, (Process, Stat)>,
    /// All pids at the last poll. Only of a new one is anything read, and then only who its parent is.
    listed: HashSet<Pid>,
    events: VecDeque<Event<Lifecycle>>,
    polls: Pacer,
}

impl Default for Poller {
    fn default() -> Self {
        Self {
            is_in_namespace: kernel_layout::nested_pid_namespace().is_some(),
            watched: BTreeMap::new(),
            listed: discovery::all_processes().into_iter().collect(),
            events: VecDeque::new(),
            polls: Pacer::default(),
        }
    }
}

impl Poller {
    pub fn watch(&mut self, pid: Pid) -> bool {
        self.has(pid)
            || Process::open(pid)
                .map(|opened| self.watched.insert(pid, opened))
                .is_ok()
    }

    pub fn unwatch(&mut self, pid: Pid) {
        self.watched.remove(&pid);
    }

    pub fn has(&self, pid: Pid) -> bool {
        self.watched.contains_key(&pid)
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.watched.keys().copied().collect()
    }

    pub fn next_event(&mut self) -> Option<Event<Lifecycle>> {
        let now = clock::now();
        if self.events.is_empty() && self.polls.is_due(now) {
            let ran = clock::thread_time();
            self.poll_forks(now);
            self.poll_watched(now);
            self.polls
                .done(now, now + clock::thread_time() - ran, PACE.0, PACE.1);
        }
        self.events.pop_front()
    }

    fn poll_forks(&mut self, time: Seconds) {
        let listed: HashSet<Pid> = discovery::all_processes().into_iter().collect();
        let born = listed
            .difference(&self.listed)
            .filter_map(|pid| Some((*pid, discovery::stat_of(*pid)?)));
        let mut born: Vec<_> = born.collect();
        born.sort_by_key(|(pid, stat)| (stat.start_ticks, *pid));
        for (child, stat) in born {
            // A job that watches itself has us among its children.
            if self.has(stat.parent)
                && !self.has(child)
                && child != std::process::id()
                && self.watch(child)
            {
                self.events
                    .push_back(event(time, stat.parent, Lifecycle::Fork { child }));
            }
        }
        self.listed = listed;
    }

    fn poll_watched(&mut self, time: Seconds) {
        self.watched
            .retain(|&pid, (process, before)| match process.stat() {
                Ok(now) if !now.has_ended => {
                    // One that is exiting has no stack any more.
                    if now.is_fork != before.is_fork
                        || (now.stack_start != 0 && now.stack_start != before.stack_start)
                    {
                        self.events.push_back(event(time, pid, Lifecycle::Exec));
                        *before = now;
                    }
                    true
                }
                ended => {
                    // It shows only until the parent has taken it, and to others it shows as 0.
                    let is_ours = process.user().is_some_and(|user| may_see(own_user(), user));
                    let wait_status = ended
                        .ok()
                        .filter(|_| is_ours)
                        .and_then(|stat| stat.wait_status);
                    self.events
                        .push_back(event(time, pid, Lifecycle::Exit { wait_status }));
                    false
                }
            });
    }
}

fn event(time: Seconds, pid: Pid, what: Lifecycle) -> Event<Lifecycle> {
    Event {
        time,
        pid,
        thread: pid,
        what,
    }
}
