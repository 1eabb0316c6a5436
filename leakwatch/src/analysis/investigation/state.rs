//! Files each record of an investigation where it belongs.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::blame::held::HeldSamples;
use crate::analysis::blame::holders::HolderLedger;
use crate::analysis::blame::start_up::Imports;
use crate::analysis::evidence::ledgers::{Ledgers, Profile};
use crate::analysis::evidence::names::NameLedger;
use crate::analysis::evidence::usage::Usage;
use crate::analysis::policy::governor::Governor;
use crate::observation::*;
use crate::report::Report;

/// Checks and heap walks are many short reads, each of which can delay only an mmap or brk that
/// the job makes at that moment. This share of their time is charged as a stall.
pub const READ_STALL: f64 = 0.1;
/// Each scan takes up to a few hundred MiB of ours, and its ledger stays.
pub const MAX_HEAPS_SCANNED: usize = 3;
/// Measured in KVM: the debug exception of one hit, before its stack is copied.
const WATCHPOINT_HIT_COST: Seconds = 4e-6;
/// So that a job cannot fill a report with gaps.
const MAX_GAPS: usize = 32;

/// A block that the kernel need follow no longer. A malloc block has no space.
pub type Forgotten = (Pid, Option<Space>, u64);

pub struct Investigation {
    pub setup: Setup,
    pub usage: Usage,
    pub ledgers: Ledgers,
    pub names: NameLedger,
    pub governor: Governor,
    pub holders: BTreeMap<Pid, HolderLedger>,
    pub software: BTreeMap<Pid, Software>,
    /// Of each process whose GPU probes are on, or were last.
    pub gpu_readings: BTreeMap<Pid, GpuProbeReading>,
    /// Whoever talks to the kernel empties this.
    pub forgotten: Vec<Forgotten>,
    pub(super) imports: Imports,
    pub(super) warm_up_ends: Option<Seconds>,
    pub(super) held: BTreeMap<(Pid, RowKey), HeldSamples>,
    /// Processes on which probes could not be put, and why.
    pub(super) untraceable: BTreeMap<Pid, String>,
    pub(super) gpu_untraceable: BTreeMap<Option<Pid>, String>,
    pub(super) failed_heap_walks: u32,
    pub(super) gaps: BTreeSet<Gap>,
    /// The latest report with an answer that the user was shown, since growth can stop while it is explained.
    pub(super) answered: Option<Report>,
    pub(super) has_stopped: bool,
    cpu_share: Option<f64>,
}

impl Investigation {
    pub fn new(setup: Setup) -> Self {
        let mut usage = Usage::new(setup.root, &setup.name, &setup.job_id);
        usage.accounting.restart(true);
        let deadline = setup.seconds.map(|seconds| setup.time + seconds);
        Self {
            usage,
            ledgers: Ledgers::new(setup.page_seed, setup.time),
            names: NameLedger::default(),
            governor: Governor::new(setup.budget, setup.time, deadline, setup.time.to_bits()),
            holders: BTreeMap::new(),
            software: BTreeMap::new(),
            gpu_readings: BTreeMap::new(),
            forgotten: Vec::new(),
            imports: Imports::new(setup.time, setup.age),
            warm_up_ends: None,
            held: BTreeMap::new(),
            untraceable: BTreeMap::new(),
            gpu_untraceable: BTreeMap::new(),
            failed_heap_walks: 0,
            gaps: BTreeSet::new(),
            answered: None,
            has_stopped: false,
            cpu_share: None,
            setup,
        }
    }

    pub fn deadline(&self) -> Option<Seconds> {
        self.setup.seconds.map(|seconds| self.setup.time + seconds)
    }

    pub fn would_take(&self, gap: &Gap) -> bool {
        self.gaps.len() < MAX_GAPS && !self.gaps.contains(gap)
    }

    pub(super) fn file(&mut self, Record { time, fact }: Record) {
        if let Some(cpu_share) = self
            .cpu_share
            .filter(|_| time > self.governor.now() + 0.005)
        {
            self.governor.advance_to(time, cpu_share);
        }
        match fact {
            Fact::Measured(measurement) => self.note_measurement(time, &measurement),
            Fact::Activity {
                pid,
                thread,
                what,
                stack,
            } => self.note_activity(
                &Event {
                    time,
                    pid,
                    thread,
                    what,
                },
                stack,
            ),
            Fact::Frame(_) | Fact::Stack { .. } | Fact::Source { .. } | Fact::ModulePath { .. } => {
                self.names.file(fact)
            }
            Fact::Importing { pid } => {
                let is_fork = self
                    .usage
                    .accounting
                    .members
                    .get(&pid)
                    .is_none_or(|member| member.is_fork);
                if !is_fork && self.imports.note(pid, time) {
                    self.holders.clear();
                }
            }
            Fact::Software { pid, software } => {
                self.software.insert(pid, software);
                self.update_profiles();
            }
            Fact::PageThreshold(threshold) => self.ledgers.pages.thin(threshold),
            Fact::Check {
                heard_until,
                answers,
            } => self.note_check(time, heard_until, answers),
            Fact::HeapWalk {
                pid,
                walk: Some(walk),
            } => {
                self.ledgers.pages.note_occupants(pid, &walk.at);
                self.ledgers
                    .heap_walks
                    .entry(pid)
                    .or_default()
                    .push(time, walk);
            }
            Fact::HeapWalk { walk: None, .. } => self.failed_heap_walks += 1,
            Fact::Scan { pid, scan } => self.note_scan(pid, *scan),
            Fact::Lengths { pid, lengths } => self.note_lengths(pid, lengths, time),
            Fact::Window(outcome) => {
                self.governor.window_closed(&outcome);
                self.ledgers.blocks.windows.push(*outcome);
            }
            Fact::WindowRefused { pid, cause } => _ = self.untraceable.insert(pid, cause),
            Fact::GpuProbes(reading) => {
                let stall = self.ledgers.devices.note_reading(&reading, self.setup.time);
                self.governor.charge_gpu_probes(stall);
                self.gpu_readings.insert(reading.pid, reading);
            }
            Fact::GpuProbesClosed => self.governor.gpu_probes_closed(),
            Fact::GpuProbesRefused { pid, cause } => _ = self.gpu_untraceable.insert(pid, cause),
            Fact::WatchpointSet {
                pid,
                target,
                length,
            } => self.ledgers.stores.begin(pid, target, length, time),
            Fact::WatchpointCleared {
                pid,
                word,
                is_intact,
            } => self.ledgers.stores.clear(pid, word, is_intact, time),
            Fact::Stall(seconds) => self.governor.charge(seconds),
            Fact::CpuShare(share) => self.cpu_share = Some(share),
            Fact::Gap(gap) => self.gaps.extend(self.would_take(&gap).then_some(gap)),

            Fact::GpuHighest {
                pid,
                time,
                allocated,
            } => {
                let highest = &mut self.ledgers.devices.highest;
                if time >= self.setup.time && highest.is_none_or(|(.., most)| allocated > most) {
                    *highest = Some((pid, time, allocated));
                }
            }
            Fact::WarmUp(seconds) => self.warm_up_ends = Some(self.setup.time + seconds),
            Fact::Host {
                page_bytes,
                watchpoint_precedes_store,
            } => {
                self.ledgers.pages.set_page_bytes(page_bytes);
                self.ledgers.stores.hits_precede_stores = watchpoint_precedes_store;
            }
            Fact::WatchedLength { pid, word, length } => {
                self.ledgers.stores.note_length(pid, word, length, time)
            }
            Fact::Stop => self.stop(),
            Fact::Shown | Fact::End => {}
        }
    }

    fn note_measurement(&mut self, time: Seconds, measurement: &Measurement) {
        let members = &self.usage.accounting.members;
        let mut forked_from = None;
        match measurement {
            Measurement::Join(joiner) if members.contains_key(&joiner.pid) => {
                self.end_address_space(joiner.pid, time)
            }
            Measurement::Join(joiner) => self.imports.join(joiner.pid, joiner.parent, time),
            Measurement::Leave { pid, .. } => {
                forked_from = members
                    .get(pid)
                    .filter(|member| member.is_fork)
                    .and_then(|member| member.parent);
                self.end_address_space(*pid, time);
                self.ledgers.processes.end(*pid, time);
            }
            Measurement::Segments(segments) => self.ledgers.segments.note_reading(segments, time),
            Measurement::Blocked(seconds) => self.governor.charge_blocking(*seconds),
            _ => {}
        }
        self.usage.apply(time, measurement);
        if let Some(parent) =
            forked_from.filter(|parent| !self.usage.accounting.sharers().contains(parent))
        {
            self.ledgers.pages.end_copies(parent, time);
        }
    }

    fn end_address_space(&mut self, pid: Pid, time: Seconds) {
        self.software.remove(&pid);
        self.gpu_readings.remove(&pid);
        // What was learnt stays if it can be reported, and there is room for others.
        if self
            .holders
            .get(&pid)
            .is_some_and(|ledger| ledger.scans < 2)
            || self.holders.len() == MAX_HEAPS_SCANNED
        {
            self.holders.remove(&pid);
        }
        let blocks = self.ledgers.end_address_space(pid, time);
        self.forgotten.extend(
            blocks
                .into_iter()
                .map(|(space, address)| (pid, space, address)),
        );
    }

    fn note_activity(&mut self, event: &Event<Activity>, stack: Option<StackId>) {
        match event.what {
            Activity::Page { rank, .. } => self.governor.charge_page_sample(rank),
            Activity::FileWrite { .. } => self.governor.charge_page_sample(0),
            Activity::Store { .. } => self.governor.charge(WATCHPOINT_HIT_COST + STACK_COST),
            // These are paid for with their window, their probes or their reader's time.
            Activity::Fault { .. }
            | Activity::Allocate { .. }
            | Activity::Free { .. }
            | Activity::Device(_) => {}
            _ => self.governor.charge_event(stack.is_some()),
        }
        self.ledgers.observe(event, stack);
    }

    fn update_profiles(&mut self) {
        let sharers = self.usage.accounting.sharers();
        for (pid, software) in &self.software {
            let Some(member) = self.usage.accounting.members.get(pid) else {
                continue;
            };
            let profile = self.ledgers.profiles.entry(*pid).or_default();
            *profile = Profile {
                peer_group: (member.parent, member.name.clone(), member.role.rank),
                malloc: software.malloc,
                has_shared_pages: profile.has_shared_pages || sharers.binary_search(pid).is_ok(),
            };
        }
    }

    fn note_check(&mut self, time: Seconds, heard_until: Seconds, answers: Vec<Answers>) {
        self.update_profiles();
        self.ledgers.pages.checks.push(time);
        for Answers { pid, pages, blocks } in answers {
            self.ledgers.note_residency(pid, pages, heard_until, time);
            for (address, state) in blocks {
                if !self.ledgers.blocks.answer(pid, address, state, time) {
                    self.forgotten.push((pid, None, address));
                }
            }
        }
        if self.ledgers.pages.is_crowded() {
            self.governor.sample_fewer_pages();
        }
    }

    fn note_scan(&mut self, pid: Pid, scan: HeapScan) {
        self.governor
            .charge_blocking(scan.reading_seconds * READ_STALL);
        if self
            .imports
            .ended()
            .is_some_and(|ended| scan.started < ended)
        {
            return;
        }
        let (started, ledger) = (scan.started, self.holders.entry(pid).or_default());
        ledger.note_scan(scan);
        let targets = ledger.watch_targets();
        self.ledgers.stores.distrust_moved_slots(pid, &targets);
        for key in targets
            .iter()
            .take(16)
            .map(|target| target.key)
            .collect::<BTreeSet<_>>()
        {
            let held = self.held.entry((pid, key)).or_default();
            let pages = self
                .ledgers
                .pages
                .resident(pid)
                .filter(|(_, page)| page.born < started);
            held.note_pages(
                pages
                    .filter(|(at, _)| ledger.holds(key, *at))
                    .filter_map(|(_, page)| page.toucher),
            );
            let blocks = self.ledgers.blocks.confirmed_in(pid, started);
            for (_, bytes, stack) in blocks.filter(|(at, ..)| ledger.holds(key, *at)) {
                held.note_block(stack, bytes);
            }
        }
    }

    fn note_lengths(&mut self, pid: Pid, lengths: Vec<(u64, Option<u64>)>, time: Seconds) {
        let Some(ledger) = self.holders.get_mut(&pid) else {
            return;
        };
        let by_address = BTreeMap::from_iter(lengths);
        let probed = ledger.probed();
        let in_order: Vec<_> = probed
            .iter()
            .map(|id| by_address.get(&id.address).copied().flatten())
            .collect();
        ledger.note_lengths(&in_order, time);
    }

    /// A job that has ended released its memory on the way out, which would hide all its growth.
    fn stop(&mut self) {
        self.has_stopped = true;
        let Some(moment) = self.usage.rewind_teardown() else {
            return;
        };
        self.ledgers.rewind(moment);
        self.ledgers.stores.rewind(moment);
        for ledger in self.holders.values_mut() {
            ledger.rewind(moment);
        }
    }
}
