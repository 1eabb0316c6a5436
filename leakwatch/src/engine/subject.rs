//! A set of processes that is measured and reported on as one: a job, or an inspected tree.

use super::gaps;
use super::investigation::Investigation;
use super::meter::{Meter, Pace};
use super::processes::{ProcessTable, Tracked};
use crate::analysis::conclusion::Circumstances;
use crate::clock;
use crate::observation::{Ceiling, Pid, Seconds};
use crate::probes::Probes;
use crate::report::{Ending, Report};
use crate::target::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubjectId(pub u64);

const WATCHING: Pace = Pace { budget: 0.01, interval: 1.0, is_thorough: false };

pub struct Subject {
    pub root: Pid,
    pub name: String,
    pub job_id: String,
    pub meter: Meter,
    pub investigation: Option<Box<Investigation>>,
    /// The root's, or that of a process that the OOM killer chose.
    pub ending: Option<Ending>,
    /// What the subject held when its root ended.
    held_at_ending: u64,
    /// As last seen, for when the processes are gone.
    ceilings: Vec<Ceiling>,
}

impl Subject {
    fn new(root: &Tracked, points: usize) -> Self {
        Self {
            root: root.process.pid(),
            name: root.stat.name.clone(),
            job_id: root.job_id.clone(),
            meter: Meter::new(points, root.stat.started_unix_seconds()),
            investigation: None,
            ending: None,
            held_at_ending: 0,
            ceilings: Vec::new(),
        }
    }

    pub fn job(root: &Tracked) -> Self {
        Self::new(root, 128)
    }

    pub fn tree(root: &Tracked) -> Self {
        Self { ceilings: limits::ceilings(&root.process), ..Self::new(root, 1200) }
    }

    pub fn remove_member(&mut self, pid: Pid, ending: Option<Ending>, time: Seconds) {
        let accounting = &self.meter.accounting;
        if pid == self.root && ending.is_some() {
            (self.ending, self.held_at_ending) = (ending, accounting.latest().map_or(0, |bytes| bytes.held()));
        }
        let parent = accounting.members.get(&pid).filter(|member| member.is_fork).and_then(|member| member.parent);
        self.meter.leave(pid, time);
        let Some(investigation) = &mut self.investigation else { return };
        investigation.dossier.processes.end(pid, time);
        let members = &self.meter.accounting.members;
        let shares_pages = |pid: &Pid| {
            members.get(pid).is_some_and(|m| m.is_fork) || members.values().any(|m| m.is_fork && m.parent == Some(*pid))
        };
        if let Some(parent) = parent.filter(|parent| !shares_pages(parent)) {
            investigation.dossier.pages.end_copies(parent, time);
        }
    }

    /// A root that leaves most of the memory behind was only the job's launcher.
    pub fn has_ended(&self) -> bool {
        let accounting = &self.meter.accounting;
        let only_stragglers = || accounting.latest().is_some_and(|bytes| bytes.held() < self.held_at_ending / 2);
        accounting.members.is_empty() || (self.ending.is_some() && self.investigation.is_some() && only_stragglers())
    }

    pub fn is_due(&self, now: Seconds) -> bool {
        self.investigation.is_some() || self.meter.is_due(now) || self.meter.accounting.members.is_empty()
    }

    pub fn awaits_quiet(&self, now: Seconds) -> bool {
        self.meter.wants_rollups(now)
            || self.investigation.as_ref().is_some_and(|investigation| investigation.wants_census(now))
    }

    pub fn attend(&mut self, processes: &mut ProcessTable, probes: &mut Probes, may_stall: bool, is_last: bool) {
        if self.has_ended() {
            return;
        }
        let pace = self.investigation.as_ref().map_or(WATCHING, |investigation| investigation.pace());
        let measured = (is_last || self.meter.is_due(clock::now()))
            .then(|| self.meter.measure(processes, probes, pace, may_stall && !is_last));
        if let Some(investigation) = &mut self.investigation {
            measured.into_iter().for_each(|measured| investigation.note_measured(measured));
            investigation.attend(self.root, &self.meter.accounting, processes, probes, may_stall, is_last);
        }
    }

    pub fn rewind_teardown(&mut self) {
        if self.has_ended()
            && let Some(moment) = self.meter.accounting.rewind_teardown()
            && let Some(investigation) = &mut self.investigation
        {
            investigation.dossier.rewind(moment);
        }
    }

    /// Limits are read for the largest process: it is the one that will hit them.
    pub fn current_ceilings(&self, processes: &ProcessTable) -> Vec<Ceiling> {
        let members = self.meter.accounting.members.keys().filter_map(|pid| processes.get(*pid));
        let largest = members.max_by_key(|tracked| tracked.counters.anonymous);
        largest.map_or_else(|| self.ceilings.clone(), |tracked| limits::ceilings(&tracked.process))
    }

    pub fn report(&self, processes: &ProcessTable, probes: &Probes, min_growth: u64) -> Report {
        let accounting = &self.meter.accounting;
        let circumstances = Circumstances {
            pid: self.root,
            name: accounting.members.get(&self.root).map_or(&self.name, |root| &root.name),
            job_id: &self.job_id,
            accounting,
            ceilings: &self.current_ceilings(processes),
            min_growth,
            unix_offset: clock::unix_offset(),
            ended: self.ending,
        };
        let trend = circumstances.trend();
        let mut report = circumstances.report(trend.as_ref());
        if let Some(investigation) = &self.investigation {
            investigation.complete(&mut report, trend.as_ref(), accounting);
        }
        report.gaps.extend(gaps::of_subject(self, probes));
        report
    }
}
