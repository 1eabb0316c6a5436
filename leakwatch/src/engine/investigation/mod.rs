//! Samples and traces one process set, and checks which samples stay.

mod checks;
mod scans;
mod software;

use std::collections::{BTreeMap, HashMap};

use self::scans::Scans;
use self::software::Software;
use super::meter::{Measured, Pace};
use super::processes::{ProcessTable, Tracked};
use crate::analysis::blame::conclusion;
use crate::analysis::blame::holders;
use crate::analysis::evidence::accounting::Accounting;
use crate::analysis::evidence::ledgers::{Ledgers, Malloc};
use crate::analysis::gpu::GpuSeries;
use crate::analysis::policy::governor::{self, EACH_CHORE, Governor, Pacer};
use crate::analysis::trend::Trend;
use crate::clock;
use crate::observation::{Activity, Event, Pid, Scheduling, Seconds, Space, Uid, WindowOutcome};
use crate::probes::Probes;
use crate::python::PythonStack;
use crate::report::{Report, Verdict};
use crate::stacks::{StackTable, Symbolizer, Unwound};
use crate::target::glibc::HeapWalker;
use crate::target::{Filesystem, Memory};

/// Checks and heap walks are many short reads, each of which can delay only an mmap or brk that the
/// job makes at that moment. This share of their time is charged as a stall.
const READ_STALL: f64 = 0.1;
/// For stress tests, which want as many windows as can be had.
const WINDOW_SCALE_VARIABLE: &str = "LEAKWATCH_WINDOW_SCALE";

pub struct Investigation {
    /// Who will read the report: other users' processes are measured, but not sampled.
    pub viewer: Uid,
    pub ledgers: Ledgers,
    pub governor: Governor,
    pub software: Software,
    /// Processes on which windows could not be opened, and why.
    pub untraceable: BTreeMap<Pid, String>,
    pub gpu_untraceable: BTreeMap<Pid, String>,
    /// Those that had the device probes, the latest last.
    pub gpu_turns: Vec<Pid>,
    pub losses_before: leakwatch_common::Counters,
    pub unrecorded_stacks: u64,
    pub failed_heap_walks: u32,
    pub scans: Scans,
    stacks: StackTable,
    deadline: Option<Seconds>,
    filesystem: Option<Filesystem>,
    viewed_through: (Pid, Uid),
    walkers: HashMap<Pid, HeapWalker>,
    checks: Pacer,
    heap_walks: Pacer,
    /// The process whose share of the CPU is followed, with its last scheduler times.
    scheduling: (Pid, Option<Scheduling>),
    cpu_share: Option<f64>,
}

impl Investigation {
    pub fn new(probes: &Probes, viewer: Uid, budget: f64, seconds: Option<Seconds>) -> Self {
        let now = clock::now();
        let deadline = seconds.map(|seconds| now + seconds);
        let mut governor = Governor::new(budget, now, deadline, fastrand::u64(..));
        governor.window_scale =
            std::env::var(WINDOW_SCALE_VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(1.0);
        Self {
            viewer,
            ledgers: Ledgers::new(probes.page_seed, now),
            governor,
            software: Software::default(),
            untraceable: BTreeMap::new(),
            gpu_untraceable: BTreeMap::new(),
            gpu_turns: Vec::new(),
            losses_before: probes.counters(),
            unrecorded_stacks: 0,
            failed_heap_walks: 0,
            scans: Scans::default(),
            stacks: StackTable::default(),
            deadline,
            filesystem: None,
            viewed_through: (0, 0),
            walkers: HashMap::new(),
            checks: Pacer::default(),
            heap_walks: Pacer::default(),
            scheduling: (0, None),
            cpu_share: None,
        }
    }

    pub fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| clock::now() >= deadline)
    }

    /// Readings get sparser as the observation gets longer, which bounds what is kept of them.
    pub fn pace(&self) -> Pace {
        let interval = ((clock::now() - self.ledgers.started) / 1000.0).max(0.1);
        Pace { budget: self.governor.budget(), interval, is_thorough: true }
    }

    pub fn observe(&mut self, event: &Event<Activity>, stack: Option<&(Unwound, PythonStack)>) {
        match event.what {
            Activity::Page { rank, .. } => self.governor.charge_page_sample(rank),
            Activity::FileWrite { .. } => self.governor.charge_page_sample(0),
            // Paid for with their window or GPU probes.
            Activity::Allocate { .. } | Activity::Free { .. } | Activity::Device(_) => {}
            _ => self.governor.charge_event(stack.is_some()),
        }
        self.ledgers.pages.thin(self.governor.page_threshold);
        let id = stack.and_then(|(native, python)| self.stacks.intern(native, python));
        self.unrecorded_stacks += u64::from(stack.is_some() && id.is_none());
        self.ledgers.observe(event, id);
    }

    pub fn note_measured(&mut self, measured: Measured) {
        self.governor.charge_blocking(measured.stall);
        measured.segments.into_iter().for_each(|segments| self.ledgers.segments.note_reading(&segments, clock::now()));
    }

    pub fn window_closed(&mut self, outcome: &WindowOutcome) {
        self.governor.window_closed(outcome);
        self.ledgers.blocks.windows.push(outcome.clone());
    }

    pub fn end_address_space(&mut self, pid: Pid, time: Seconds) -> Vec<(Option<Space>, u64)> {
        self.walkers.remove(&pid);
        self.scans.end_process(pid);
        self.software.unread_interpreters.remove(&pid);
        self.ledgers.end_address_space(pid, time)
    }

    pub fn wants_heap_walk(&self, now: Seconds) -> bool {
        self.heap_walks.is_due(now)
    }

    pub fn attend(
        &mut self,
        root: Pid,
        accounting: &Accounting,
        processes: &ProcessTable,
        probes: &mut Probes,
        may_stall: bool,
        is_last: bool,
    ) {
        // With no deadline, chores can wait, and leave more of a small budget to windows.
        let haste = if self.deadline.is_some() { 1.0 } else { 0.5 };
        let (share, interval) = (self.governor.budget() * EACH_CHORE * haste / READ_STALL, self.pace().interval);
        if let Some(reading) = self.scans.collect(share, self.deadline.is_some()) {
            self.governor.charge_blocking(reading * READ_STALL);
        }
        let (started, ran_before) = (clock::now(), clock::thread_time());
        if is_last || self.checks.is_due(started) {
            self.follow_cpu_share(root, processes);
            self.note_software(accounting, processes);
            self.check(processes, probes);
            self.attend_scans(root, accounting, processes, is_last);
            self.checks.done(started, clock::now(), share, interval * (2.0 + fastrand::f64()));
        }
        let started = clock::now();
        if is_last || (may_stall && self.wants_heap_walk(started)) {
            self.take_heap_walks(root, processes);
            self.heap_walks.done(started, clock::now(), share / 2.0, interval * (8.0 + 4.0 * fastrand::f64()));
        }
        self.governor.charge_blocking((clock::thread_time() - ran_before) * READ_STALL);
        if let Some(cpu_share) = self.cpu_share {
            self.governor.advance_to(clock::now(), cpu_share);
        }
    }

    fn follow_cpu_share(&mut self, root: Pid, processes: &ProcessTable) {
        let pid = self
            .ledgers
            .blocks
            .windows
            .last()
            .map(|window| window.pid)
            .filter(|pid| processes.get(*pid).is_some())
            .unwrap_or(root);
        let times = processes.get(pid).and_then(|tracked| tracked.process.scheduling().ok());
        match (std::mem::replace(&mut self.scheduling, (pid, times)), times) {
            ((last_pid, Some(earlier)), Some(later)) if last_pid == pid => {
                let share = governor::cpu_share(&earlier, &later);
                self.cpu_share = Some(self.cpu_share.map_or(share, |earlier| (earlier + share) / 2.0));
            }
            (_, None) => self.cpu_share = self.cpu_share.or(Some(1.0)),
            _ => {}
        }
    }

    /// Chosen at random by how much its heap has grown; the root while none has.
    pub fn process_to_trace<'a>(&self, root: Pid, processes: &'a ProcessTable) -> Option<&'a Tracked> {
        let mut gains = self.ledgers.heap_gains();
        gains.entry(root).or_insert(1.0);
        let is_traceable =
            |pid: &Pid| !self.untraceable.contains_key(pid) && self.ledgers.malloc_of(*pid) != Malloc::Untraceable;
        let lots = gains
            .into_iter()
            .filter(|(pid, _)| is_traceable(pid))
            .map(|(pid, gain)| (pid, fastrand::f64().ln() / gain));
        let drawn = lots.filter_map(|(pid, lot)| Some((processes.get(pid)?, lot))).max_by(|a, b| a.1.total_cmp(&b.1));
        drawn
            .map(|(tracked, _)| tracked)
            .filter(|tracked| tracked.is_open_to(self.viewer) && !self.ledgers.blocks.is_crowded())
    }

    /// Adds the findings, with their names and source lines.
    pub fn complete(
        &self,
        report: &mut Report,
        trend: Option<&Trend>,
        on_gpu: (Option<&Trend>, &GpuSeries),
        accounting: &Accounting,
    ) {
        report.overhead = Some(self.governor.overhead());
        let may_grow = |trend: &&Trend| trend.reason.verdict() != Verdict::Steady && trend.rate > 0.0;
        let (trend, gpu_trend) = (trend.filter(may_grow), on_gpu.0.filter(may_grow));
        if trend.is_none() && gpu_trend.is_none() {
            return;
        }
        let mut symbolizer =
            Symbolizer::new(self.filesystem.clone(), self.software.interpreter_prefixes.iter().cloned().collect());
        let names = self.stacks.name(self.ledgers.stacks_to_name(), &mut symbolizer);
        drop(symbolizer);
        trend.into_iter().for_each(|trend| conclusion::add_findings(report, trend, accounting, &self.ledgers, &names));
        if let Some(((gpu, trend), end)) = report.gpu.as_mut().zip(gpu_trend).zip(self.ledgers.pages.checks.last()) {
            conclusion::add_gpu_findings(gpu, trend, on_gpu.1, &self.ledgers, &names, *end);
        }
        holders::add_holders(report, &self.scans.ledgers);
        for finding in report.findings.iter_mut().chain(report.gpu.iter_mut().flat_map(|gpu| &mut gpu.findings)) {
            // They were listed with root's rights, and may be the other user's.
            finding
                .shared
                .iter_mut()
                .filter(|_| self.software.has_other_users)
                .for_each(|shared| shared.orphaned_paths.clear());
            let line =
                |site: &crate::report::Site| self.filesystem.as_ref()?.source_line(site.file.as_ref()?, site.line?);
            finding.source = finding.site.as_ref().and_then(line);
        }
    }
}

fn with_memory(processes: &ProcessTable, pid: Pid, viewer: Uid) -> Option<(&Tracked, &Memory)> {
    let tracked = processes.get(pid).filter(|tracked| tracked.is_open_to(viewer))?;
    Some((tracked, tracked.sampled.as_ref()?.memory.as_ref()?))
}
