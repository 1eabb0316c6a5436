//! A worker's loop: files what the engine sends, and on each tick does what the planner asks for.

mod own_samples;

use std::collections::{BTreeMap, HashSet};
use std::io::{Read, Write};

use anyhow::{Result, bail};
use leakwatch_common::StackCapture;

use super::checks::{self, CpuShare, HeapWalks};
use super::faults::Faults;
use super::journal::Journal;
use super::naming::Naming;
use super::orders::{self, Verdict};
use super::own_code::OwnCode;
use super::protocol::{Orders, Preparation, Reply, Request, Standing, Status, Tick};
use super::sampled::SampledSet;
use super::scans::{self, Scans};
use super::watchpoints::Watchpoints;
use crate::analysis::evidence::pages::FIRST_PAGE_THRESHOLD;
use crate::analysis::investigation::READ_STALL;
use crate::analysis::investigation::planner::Planner;
use crate::health::{Health, Stage};
use crate::observation::*;
use crate::probes::events;
use crate::report::Report;
use crate::{clock, framing};

/// For tests: the worker of the job with this root pid panics once it is under way.
const PANIC_VARIABLE: &str = "LEAKWATCH_PANIC_ON";
/// So that a recording that is cut off has names.
const SAVE_INTERVAL: Seconds = 5.0;
/// Finer than the start-up's end is needed.
const IMPORT_INTERVAL: Seconds = 0.1;
/// A program has neither its libc nor its interpreter before it has been read this often.
const SETTLED_READINGS: usize = 5;

pub fn serve(
    preparation: Preparation,
    mut requests: impl Read,
    mut replies: impl Write,
) -> Result<()> {
    let mut sampled = SampledSet::default();
    for member in &preparation.members {
        sampled.join(member, preparation.viewer);
    }
    let sampling = sampled.changed_sampling(FIRST_PAGE_THRESHOLD, u32::MAX);
    let status = Status {
        orders: Orders {
            sampling,
            ..Orders::default()
        },
        ..Status::default()
    };
    replies.write_all(&framing::encode(&Reply::Status(Box::new(status)))?)?;
    let Request::Begin(setup) = framing::read(&mut requests)? else {
        bail!("the engine did not begin it")
    };
    let mut session = Session::new(preparation, sampled, setup)?;
    loop {
        let reply = match framing::read(&mut requests)? {
            Request::Record(record) => {
                session.file_record(record);
                continue;
            }
            Request::Activity(bytes) => {
                session.file_activity(&bytes);
                continue;
            }
            Request::Tick(tick) => Reply::Status(Box::new(session.tick(&tick))),
            Request::Report { is_last } => {
                let json = serde_json::to_vec(&session.report(is_last))?.into();
                if !is_last && session.journal.state().setup.is_awaited {
                    session.journal.note(Fact::Shown);
                }
                Reply::Report { json, is_last }
            }
            _ => bail!("the engine began it twice"),
        };
        replies.write_all(&framing::encode(&reply)?)?;
        if matches!(reply, Reply::Report { is_last: true, .. }) {
            return Ok(());
        }
    }
}

struct Session {
    journal: Journal,
    planner: Planner,
    viewer: Uid,
    sampled: SampledSet,
    /// Those that were opened before the observation began, until their joining is heard of.
    prepared: HashSet<(Pid, u64, String)>,
    naming: Naming,
    capture: Box<StackCapture>,
    /// A check is filed only once the events that came before it have been.
    pending_check: Option<Record>,
    heap_walks: HeapWalks,
    cpu_share: CpuShare,
    scans: Scans,
    watchpoints: Watchpoints,
    /// `None` where the engine sends the samples.
    faults: Option<Faults>,
    orders: orders::Orders,
    /// What each process had mapped when its GPU probes went on.
    gpu_libraries: BTreeMap<Pid, (Vec<usize>, bool)>,

    last_import: Seconds,
    saved: Seconds,
}

impl Session {
    fn new(preparation: Preparation, sampled: SampledSet, setup: Setup) -> Result<Self> {
        let budget = setup.budget;
        let (saved, mut journal) = (setup.time, Journal::begin(setup, preparation.is_recorded)?);
        journal.note_at(
            saved,
            Fact::Host {
                page_bytes: crate::target::page_bytes(),
                watchpoint_precedes_store: crate::arch::WATCHPOINT_PRECEDES_STORE,
            },
        );
        if preparation.warm_up > 0.0 {
            journal.note(Fact::WarmUp(preparation.warm_up));
        }
        Ok(Self {
            saved,
            journal,
            planner: Planner::default(),
            viewer: preparation.viewer,
            sampled,
            prepared: preparation
                .members
                .into_iter()
                .map(|member| (member.pid, member.start_ticks, member.name))
                .collect(),
            naming: Naming::new(OwnCode::declaring(preparation.own_code)),
            capture: Box::new(bytemuck::Zeroable::zeroed()),
            pending_check: None,
            heap_walks: HeapWalks::default(),
            cpu_share: CpuShare::default(),
            scans: Scans::default(),
            faults: preparation
                .watchpoint_program
                .is_none()
                .then(Faults::default),
            watchpoints: Watchpoints::new(preparation.watchpoint_program, budget),
            orders: orders::Orders::default(),
            gpu_libraries: BTreeMap::new(),

            last_import: 0.0,
        })
    }

    fn file_check_before(&mut self, time: Seconds) {
        if let Some(Record { time, fact }) = self.pending_check.take_if(|check| check.time <= time)
        {
            self.journal.note_at(time, fact);
        }
    }

    fn file_record(&mut self, record: Record) {
        self.file_own_samples(record.time);
        match &record.fact {
            Fact::Measured(Measurement::Join(joiner)) => self.join(joiner),
            Fact::Measured(Measurement::Leave { pid, .. }) => self.forget(*pid),
            _ => {}
        }
        self.journal.note_at(record.time, record.fact);
    }

    fn join(&mut self, joiner: &Joiner) {
        let is_prepared =
            self.prepared
                .remove(&(joiner.pid, joiner.start_ticks, joiner.name.clone()));
        if let Some(own) = self
            .sampled
            .by_pid
            .get_mut(&joiner.pid)
            .filter(|_| is_prepared)
        {
            // It may have loaded more while it was not yet sampled.
            return own.note_new_code();
        }
        self.forget(joiner.pid);
        if !self.sampled.join(joiner, self.viewer) {
            let message = "Processes of other users count towards the total, but were not sampled.";
            self.journal.note_gap(GapCode::OtherUsers, message);
        }
    }

    fn forget(&mut self, pid: Pid) {
        if let Some(Record {
            fact: Fact::Check { answers, .. },
            ..
        }) = &mut self.pending_check
        {
            answers.retain(|answers| answers.pid != pid);
        }
        self.sampled.by_pid.remove(&pid);
        self.heap_walks.forget(pid);
        self.scans.cancel(pid);
        self.watchpoints.forget(pid);
        self.faults.iter_mut().for_each(|faults| faults.forget(pid));
        self.gpu_libraries.remove(&pid);
        self.naming.forget(pid);
    }

    fn file_activity(&mut self, bytes: &[u8]) {
        if let Some((time, measurement)) =
            self.naming
                .flight(bytes, &mut self.capture, &mut self.sampled)
        {
            return self.journal.note_at(time, Fact::Measured(measurement));
        }
        if let Some(tick) = events::string_tick(bytes) {
            return self
                .watchpoints
                .note_string_tick(&tick, &mut self.journal, &self.sampled);
        }
        if let Some(event) = events::activity(bytes) {
            let has_stack = events::copy_stack(bytes, &mut self.capture);
            self.file_event(event, has_stack);
        }
    }

    /// Its stack, if it has one, is in `capture`.
    fn file_event(&mut self, event: Event<Activity>, has_stack: bool) -> Option<StackId> {
        let Event {
            time,
            pid,
            thread,
            mut what,
        } = event;
        let own = self.sampled.by_pid.get_mut(&pid)?;
        match &mut what {
            Activity::Map {
                purpose: MapPurpose::Code,
                ..
            } => own.note_new_code(),
            // Any other word holds the job's data.
            Activity::Store { word, length }
                if !self.journal.state().ledgers.stores.is_length(pid, *word) =>
            {
                *length = 0
            }
            _ => {}
        }
        self.file_check_before(time);
        let interned = has_stack.then(|| self.naming.intern(pid, &self.capture, &mut self.sampled));
        match interned {
            Some(Some((_, true))) if time - self.last_import >= IMPORT_INTERVAL => {
                self.last_import = time;
                self.journal.note_at(time, Fact::Importing { pid });
            }
            Some(None) if self.naming.is_full() => {
                self.journal.note_gap(
                    GapCode::StacksLost,
                    "The job has too many distinct stacks: later ones were not kept.",
                );
            }
            _ => {}
        }
        let stack = interned.flatten().map(|(stack, _)| stack);
        self.journal.note_at(
            time,
            Fact::Activity {
                pid,
                thread,
                what,
                stack,
            },
        );
        stack
    }

    fn tick(&mut self, tick: &Tick) -> Status {
        self.sample_by_ourselves(tick);
        self.file_check_before(tick.heard_until);
        let governor = &self.journal.state().governor;
        let mut orders = Orders {
            sampling: self
                .sampled
                .changed_sampling(governor.page_threshold, governor.stack_chance),
            ..Orders::default()
        };
        self.scans.collect(&mut self.journal);
        self.note_software();
        self.look(tick);
        let now = clock::now();
        let to_scan = (!tick.is_last && self.scans.is_ready(now))
            .then(|| self.planner.heap_to_scan(self.journal.state(), now));
        if let Some(scan) = to_scan.flatten().filter(|_| tick.may_scan) {
            self.scans.begin(
                scan,
                self.journal.state(),
                &self.sampled,
                &self.naming.own_code,
            );
        }
        if self.journal.is_recorded() && now - self.saved >= SAVE_INTERVAL {
            self.report(false);
            self.journal.flush();
            self.saved = clock::now();
        }
        // Last, so that the engine attaches right after the job's code was compared.
        if let Some(tail) = tick
            .window_tail
            .filter(|_| !self.planner.wants_heap_walk(now))
        {
            orders.window = self.order_window(tail);
        }
        if let Some(probed) = &tick.gpu_probed {
            self.order_gpu_probes(probed, &mut orders);
            orders.out_of_memory_probes = self.orders.for_out_of_memory(probed, &self.sampled);
        }
        orders.shared_files.extend(
            self.faults
                .iter_mut()
                .flat_map(|faults| faults.shared_files.drain(..)),
        );
        orders.forget_blocks = self.journal.take_forgotten();
        let governor = &self.journal.state().governor;
        let standing = Standing {
            awaits_quiet: self.planner.wants_heap_walk(now),
            wants_scan: to_scan.flatten().is_some(),
            is_scanning: self.scans.is_running(),
            overhead_ratio: governor.overhead().estimated_ratio,
            is_deep_in_debt: governor.is_deep_in_debt(),
            seconds_to_repay: governor.seconds_to_repay(),
        };
        Status {
            orders,
            standing,
            health: Health::take(),
        }
    }

    /// The reads that recur: checks, lengths, watchpoints and heap walks.
    fn look(&mut self, tick: &Tick) {
        let (started, ran_before) = (clock::now(), clock::thread_time());
        let is_checking =
            tick.is_last || (self.planner.wants_check(started) && self.pending_check.is_none());
        if is_checking {
            self.file_check_before(Seconds::INFINITY);
            self.panic_if_told_to();
            if let Some(share) = self.cpu_share.read(self.journal.state(), &self.sampled) {
                self.journal.note(Fact::CpuShare(share));
            }
            let of_process =
                |pid: &Pid| checks::answers(self.journal.state(), &self.sampled, *pid, started);
            let answers =
                Stage::Check.time(|| self.sampled.by_pid.keys().filter_map(of_process).collect());
            self.pending_check = Some(Record {
                time: started,
                fact: Fact::Check {
                    heard_until: tick.heard_until,
                    answers,
                },
            });
            scans::read_lengths(&mut self.journal, &self.sampled);
            let wanted =
                if tick.is_last || self.faults.as_ref().is_some_and(|faults| faults.is_refused) {
                    Vec::new()
                } else {
                    self.planner.watchpoints(self.journal.state(), started)
                };
            self.watchpoints.tend(
                &wanted,
                &mut self.journal,
                &self.sampled,
                self.faults.as_ref(),
            );
            self.planner
                .checked(self.journal.state(), started, clock::now());
        }
        let started = clock::now();
        let is_walking = tick.is_last || (tick.may_walk && self.planner.wants_heap_walk(started));
        if is_walking {
            for pid in self.planner.heaps_to_walk(self.journal.state()) {
                if let Some(fact) = Stage::HeapWalk.time(|| {
                    self.heap_walks
                        .walk(self.journal.state(), &self.sampled, pid)
                }) {
                    self.journal.note(fact);
                }
            }
            self.planner
                .walked(self.journal.state(), started, clock::now());
        }
        if is_checking || is_walking {
            self.journal.note(Fact::Measured(Measurement::Blocked(
                (clock::thread_time() - ran_before) * READ_STALL,
            )));
        }
    }

    fn panic_if_told_to(&self) {
        let state = self.journal.state();
        let is_told =
            std::env::var(PANIC_VARIABLE).is_ok_and(|pid| pid == state.setup.root.to_string());
        assert!(
            !is_told || state.ledgers.pages.checks.len() < 5,
            "{PANIC_VARIABLE} names this job"
        );
    }

    fn note_software(&mut self) {
        for (&pid, own) in &self.sampled.by_pid {
            let (software, state) = (own.software(), self.journal.state());
            let member = state.usage.accounting.members.get(&pid);
            let is_settled =
                member.is_some_and(|member| member.series.points().len() >= SETTLED_READINGS);
            if member.is_some() && state.software.get(&pid) != Some(&software) {
                self.journal.note(Fact::Software { pid, software });
            }

            for gap in own.gaps().into_iter().filter(|_| is_settled) {
                self.journal.note_gap(gap.code, gap.message);
            }
        }
        let members = self.journal.state().usage.accounting.members.iter();
        self.naming.follow(
            &self.sampled,
            members.map(|(pid, member)| (*pid, member.last.anonymous)),
        );
    }

    fn order_window(
        &mut self,
        tail: Seconds,
    ) -> Option<(Pid, crate::probes::ProbeOrder, WindowPlan)> {
        let plan = self.planner.window(self.journal.state(), tail)?;
        let pid = self.planner.process_to_trace(self.journal.state())?;
        match self.orders.for_malloc(self.sampled.by_pid.get(&pid)?) {
            Verdict::Safe(order) => return Some((pid, order, plan)),
            Verdict::Unsafe(cause) => self.journal.note(Fact::WindowRefused { pid, cause }),
            Verdict::NotYet => {}
        }
        None
    }

    fn order_gpu_probes(&mut self, probed: &[Pid], orders: &mut Orders) {
        self.gpu_libraries.retain(|pid, _| probed.contains(pid));
        orders.gpu_allowances = self.planner.gpu_allowances(self.journal.state(), probed);
        orders.gpu_allowances.retain(|(pid, _)| {
            let mapped = self.sampled.by_pid.get(pid).map(orders::gpu_libraries_of);
            mapped.is_some_and(|mapped| {
                *self
                    .gpu_libraries
                    .entry(*pid)
                    .or_insert_with(|| mapped.clone())
                    == mapped
            })
        });
        for (pid, allowance) in self
            .planner
            .gpu_probes_to_open(self.journal.state(), probed)
        {
            let Some(own) = self.sampled.by_pid.get(&pid) else {
                continue;
            };
            let (mut safe, mut causes, mut is_ready) = (Vec::new(), Vec::new(), true);
            for verdict in self.orders.for_gpu(own) {
                match verdict {
                    Verdict::Safe(order) => safe.push(order),
                    Verdict::Unsafe(cause) => causes.push(cause),
                    Verdict::NotYet => is_ready = false,
                }
            }
            if !is_ready {
                continue;
            }
            if !causes.is_empty() {
                self.journal.note(Fact::GpuProbesRefused {
                    pid: safe.is_empty().then_some(pid),
                    cause: listed(causes),
                });
            }
            if !safe.is_empty() {
                self.gpu_libraries
                    .insert(pid, orders::gpu_libraries_of(own));
                orders.gpu_probes.push((pid, safe));
                orders.gpu_allowances.push((pid, allowance));
            }
        }
    }

    fn report(&mut self, is_last: bool) -> Report {
        if is_last {
            self.file_check_before(Seconds::INFINITY);
            self.scans.collect(&mut self.journal);
            self.journal.note(Fact::Stop);
        }
        let state = self.journal.state();
        let mut wanted = state.ledgers.stacks_to_name();
        wanted.extend(state.usage.stacks_to_name());
        for fact in self.naming.name_stacks(&wanted, &state.names.stacks) {
            self.journal.note(fact);
        }
        // The first pass says which lines are shown, and so need their text.
        let draft = Stage::Analysis.time(|| self.journal.state().report());
        for fact in self.naming.read_sources(draft.lines(), &self.sampled) {
            self.journal.note(fact);
        }
        if self
            .naming
            .own_code
            .filesystem
            .as_ref()
            .is_some_and(|filesystem| filesystem.has_hung())
        {
            self.journal.note_gap(
                GapCode::ReadHangs,
                "A filesystem of the job does not answer, so source lines are missing.",
            );
        }
        if is_last {
            self.journal.end();
        }
        let report = Stage::Analysis.time(|| self.journal.state().report());
        crate::health::release_freed_memory();
        report
    }
}
