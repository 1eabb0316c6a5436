//! Says what an investigation should look at next. Nothing here changes its report, except
//! through the records that the looking then makes.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::state::{Investigation, MAX_HEAPS_SCANNED, READ_STALL};
use crate::analysis::policy::governor::{EACH_CHORE, Pacer};
use crate::observation::GapCode;
use crate::observation::{HeapScan, MIB, Malloc, Pid, Python, Seconds, WatchTarget, WindowPlan};

const MAX_HEAPS_WALKED: usize = 4;
/// One for each GPU of a large host.
const MAX_GPU_PROBES: usize = 8;
/// GPU probes that stalled a process for less than this over this long found it idle.
const IDLE: (Seconds, Seconds) = (2.0, 0.001);
/// Of one of our own CPUs: while someone waits or until holders can be told, and otherwise.
const SCAN_CPU_SHARE: (f64, f64) = (0.3, 0.05);
/// Two scans find the candidates, and a third tells their growth from chance. Only some may include the libraries.
const EAGER_SCANS: u32 = 5;
const MIN_SCAN_INTERVAL: Seconds = 1.0;
/// A few steps of a slow training loop.
const FIRST_SCANS_INTERVAL: Seconds = 1.5;
/// A thread has four debug registers. One is left to a debugger.
const MAX_WATCHPOINTS: usize = 3;
/// A slot that is not written for this long may never be, as when a tensor is changed in place.
const SILENCE: Seconds = 2.0;
/// Times the budget: how long a watchpoint stays if it has seen a store. That is 1 s at 1%.
const BURST_SECONDS: Seconds = 100.0;
/// Lines seldom change, so a holder whose lines are known is watched again only this often.
const REWATCH_INTERVAL: Seconds = 30.0;

/// How often an investigated job is read: ever less often, which bounds what is kept of it.
pub fn reading_interval(observed: Seconds) -> Seconds {
    (observed / 1000.0).max(0.1)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    UsersOnly,
}

#[derive(Default)]
pub struct Planner {
    checks: Pacer,
    heap_walks: Pacer,
    walked: BTreeSet<Pid>,
    /// The processes that had the GPU probes, the latest last.
    gpu_turns: Vec<Pid>,
    random: fastrand::Rng,
}

/// Of the wall clock, for each recurring read. With no deadline, they leave more to windows.
fn reading_share(investigation: &Investigation) -> f64 {
    let haste = if investigation.setup.is_awaited {
        1.0
    } else {
        0.5
    };
    investigation.setup.budget * EACH_CHORE * haste / READ_STALL
}

/// In its second half, unlike a worker that has only started up.
fn rises(points: &[(Seconds, f64)]) -> bool {
    points
        .get(points.len() / 2)
        .zip(points.last())
        .is_some_and(|(middle, last)| last.1 - middle.1 >= MIB as f64 / 2.0)
}

fn largest_first(gains: impl IntoIterator<Item = (Pid, f64)>, least: f64) -> Vec<(Pid, f64)> {
    let mut gains: Vec<_> = gains
        .into_iter()
        .filter(|(_, bytes)| *bytes >= least)
        .collect();
    gains.sort_by(|a, b| b.1.total_cmp(&a.1));
    gains
}

impl Investigation {
    /// `None` where pages are sampled, which leaves out what was only copied.
    fn gains_by_counters(&self) -> Option<FxHashMap<Pid, f64>> {
        let gains = self
            .usage
            .accounting
            .members
            .iter()
            .filter_map(|(pid, member)| {
                let (_, first) = member.series.points().first()?;
                Some((
                    *pid,
                    member.last.anonymous.saturating_sub(first.anonymous) as f64,
                ))
            });
        self.has_gap(GapCode::NoPerfEvents).then(|| gains.collect())
    }
}

impl Planner {
    pub fn wants_check(&self, now: Seconds) -> bool {
        self.checks.is_due(now)
    }

    /// A random pause keeps checks and walks from falling into step with the job.
    pub fn checked(&mut self, investigation: &Investigation, started: Seconds, ended: Seconds) {
        let interval =
            reading_interval(started - investigation.setup.time) * (2.0 + self.random.f64());
        self.checks
            .done(started, ended, reading_share(investigation), interval);
    }

    pub fn wants_heap_walk(&self, now: Seconds) -> bool {
        self.heap_walks.is_due(now)
    }

    /// The root's from the start, and those of other processes once they grow.
    pub fn heaps_to_walk(&mut self, investigation: &Investigation) -> Vec<Pid> {
        self.walked
            .retain(|pid| investigation.software.contains_key(pid));
        let gainers = largest_first(
            investigation
                .gains_by_counters()
                .unwrap_or_else(|| investigation.ledgers.heap_gains()),
            MIB as f64,
        )
        .into_iter()
        .map(|(pid, _)| pid);
        for pid in [investigation.usage.root].into_iter().chain(gainers) {
            if self.walked.len() < MAX_HEAPS_WALKED
                && investigation.ledgers.malloc_of(pid) == Malloc::Glibc
            {
                self.walked.insert(pid);
            }
        }
        self.walked.iter().copied().collect()
    }

    pub fn walked(&mut self, investigation: &Investigation, started: Seconds, ended: Seconds) {
        let interval =
            reading_interval(started - investigation.setup.time) * (8.0 + 4.0 * self.random.f64());
        self.heap_walks
            .done(started, ended, reading_share(investigation) / 2.0, interval);
    }

    /// Chosen at random by how much its heap has grown; the root while none has.
    pub fn process_to_trace(&mut self, investigation: &Investigation) -> Option<Pid> {
        let ledgers = &investigation.ledgers;
        investigation
            .governor
            .plan_window(0.0)
            .filter(|_| !ledgers.blocks.is_crowded())?;
        let mut gains = ledgers.heap_gains();
        gains.entry(investigation.usage.root).or_insert(1.0);
        gains.retain(|pid, _| {
            let malloc = investigation
                .software
                .get(pid)
                .map(|software| software.malloc)
                .unwrap_or_default();
            malloc != Malloc::Untraceable && !investigation.untraceable.contains_key(pid)
        });
        let lots = gains
            .into_iter()
            .map(|(pid, gain)| (pid, self.random.f64().ln() / gain));
        lots.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(pid, _)| pid)
    }

    /// `tail` is how long the traps stay after a window is told to close.
    pub fn window(&self, investigation: &Investigation, tail: Seconds) -> Option<WindowPlan> {
        investigation.governor.plan_window(tail)
    }

    /// The Pythons that gained most, and the outermost one, which may hold what others made. A
    /// heap is scanned once for a start, and again only while the job grows.
    pub fn heap_to_scan(
        &self,
        investigation: &Investigation,
        now: Seconds,
    ) -> Option<(Pid, Extent)> {
        if investigation
            .imports
            .ended()
            .is_some_and(|ended| now < ended + MIN_SCAN_INTERVAL)
        {
            return None;
        }
        let (accounting, holders) = (&investigation.usage.accounting, &investigation.holders);
        let has_python = |pid: &Pid| {
            investigation
                .software
                .get(pid)
                .is_some_and(|found| found.python == Python::Running)
        };
        let gains = largest_first(
            investigation
                .gains_by_counters()
                .unwrap_or_else(|| investigation.ledgers.gains(|page| !page.copied)),
            2.0 * MIB as f64,
        );
        let floor = gains.first().map_or(0.0, |(_, most)| most / 4.0);
        let is_rising = |pid: &Pid| {
            accounting
                .members
                .get(pid)
                .is_some_and(|member| rises(&member.series.project(|now| now.anonymous as f64)))
        };
        let gainers = gains
            .into_iter()
            .filter(|(pid, bytes)| *bytes >= floor && is_rising(pid))
            .map(|(pid, _)| pid);
        let outermost = [investigation.usage.root]
            .into_iter()
            .chain(investigation.usage.pids())
            .find(has_python);
        let points = accounting
            .series
            .project(|reading| reading.bytes.held() as f64);
        // A job that keeps something once an epoch is level in between.
        let has_gained = points
            .first()
            .zip(points.last())
            .is_some_and(|(a, b)| b.1 - a.1 >= investigation.setup.min_growth as f64);
        let grows = rises(&points) || has_gained || investigation.ledgers.devices.has_blocks();
        let candidates = gainers
            .take(MAX_HEAPS_SCANNED - 1)
            .chain(outermost)
            .filter(has_python);
        let due = candidates
            .filter(|pid| holders.contains_key(pid) || holders.len() < MAX_HEAPS_SCANNED)
            .filter_map(|pid| Some((pid, scan_due(investigation, pid, grows, now)?)));
        due.min_by_key(|(pid, _)| holders.get(pid).map_or(0, |ledger| ledger.scans))
    }

    /// The words to watch now. A watchpoint that has had no hit stays, for a store that comes once an epoch.
    pub fn watchpoints(
        &self,
        investigation: &Investigation,
        now: Seconds,
    ) -> Vec<(Pid, WatchTarget)> {
        let (mut wanted, long_enough) = (Vec::new(), BURST_SECONDS * investigation.setup.budget);
        for (&pid, ledger) in investigation
            .holders
            .iter()
            .filter(|(pid, _)| investigation.software.contains_key(pid))
        {
            let (mut of_process, mut rows) = (Vec::new(), BTreeMap::new());
            for target in ledger.watch_targets() {
                let bursts: Vec<_> = investigation.ledgers.stores.of(pid, target.key).collect();
                let is_first = *rows.entry(target.key).or_insert(target) == target;
                let first_is_silent = bursts
                    .iter()
                    .all(|burst| burst.hits.is_empty() || burst.target == target)
                    && bursts
                        .first()
                        .is_some_and(|burst| now - burst.began > SILENCE);
                let answered: Vec<_> = bursts
                    .iter()
                    .filter(|burst| burst.has_answered(now, long_enough))
                    .collect();
                let is_due = answered.last().is_none_or(|last| {
                    last.cleared.is_some_and(|cleared| {
                        now - cleared
                            > if answered.len() < 2 {
                                SILENCE
                            } else {
                                REWATCH_INTERVAL
                            }
                    })
                });
                if (is_first || first_is_silent) && is_due {
                    of_process.push((pid, target));
                }
                // A report lists eight holders.
                if of_process.len() == MAX_WATCHPOINTS || rows.len() > 8 {
                    break;
                }
            }
            wanted.extend(of_process);
        }
        wanted
    }

    /// For each process whose GPU probes are `open`, the stall that they may cause in all.
    pub fn gpu_allowances(
        &self,
        investigation: &Investigation,
        open: &[Pid],
    ) -> Vec<(Pid, Seconds)> {
        let governor = &investigation.governor;
        let allowance = |pid: &Pid| {
            let Some(reading) = investigation.gpu_readings.get(pid) else {
                return (*pid, governor.gpu_probes_credit() / open.len() as f64);
            };
            // While there is room for only one, an idle process must not keep it.
            let is_idle = reading.time - reading.opened > IDLE.0 && reading.stall < IDLE.1;
            let must_yield = is_idle && governor.gpu_probes_ran_dry && self.gpu_turns.len() > 1;
            (
                *pid,
                if must_yield {
                    -1.0
                } else {
                    reading.stall + governor.gpu_probes_credit() / open.len() as f64
                },
            )
        };
        open.iter().map(allowance).collect()
    }

    /// With the allowance of each. Those that NVML lists, if it lists any. Else forks are passed
    /// over: they load data, and probing each epoch's anew would hold up the next fork.
    pub fn gpu_probes_to_open(
        &mut self,
        investigation: &Investigation,
        open: &[Pid],
    ) -> Vec<(Pid, Seconds)> {
        let Some(room) = investigation.governor.gpu_probes_allowed(MAX_GPU_PROBES) else {
            return Vec::new();
        };
        let usage = &investigation.usage;
        let may_use_gpu = |pid: &Pid| match &usage.gpu_users[..] {
            [] => usage
                .accounting
                .members
                .get(pid)
                .is_some_and(|member| !member.is_fork),
            listed => listed.contains(pid),
        };
        let with_library = investigation
            .software
            .iter()
            .filter(|(_, software)| software.has_gpu_library);
        let mut users: Vec<_> = with_library
            .map(|(pid, _)| *pid)
            .filter(may_use_gpu)
            .collect();
        users.retain(|pid| {
            !open.contains(pid) && !investigation.gpu_untraceable.contains_key(&Some(*pid))
        });
        // The one that was traced longest ago goes first, but not one that proved to have no use for a GPU.
        users.sort_by_key(|pid| {
            let turn = self.gpu_turns.iter().position(|earlier| earlier == pid);
            (
                turn.is_some() && !investigation.ledgers.devices.users.contains(pid),
                turn,
            )
        });
        users.truncate(room.saturating_sub(open.len()));
        self.gpu_turns.retain(|earlier| {
            !users.contains(earlier) && investigation.software.contains_key(earlier)
        });
        self.gpu_turns.extend(&users);
        users
            .into_iter()
            .map(|pid| {
                (
                    pid,
                    investigation.governor.gpu_probes_credit() / room as f64,
                )
            })
            .collect()
    }
}

fn scan_due(investigation: &Investigation, pid: Pid, grows: bool, now: Seconds) -> Option<Extent> {
    let (began, deadline) = (investigation.setup.time, investigation.deadline());
    let own = investigation
        .holders
        .get(&pid)
        .filter(|ledger| ledger.scans > 0);
    let is_eager = own.is_none_or(|ledger| ledger.scans < EAGER_SCANS);
    let cpu_share = if deadline.is_some() || is_eager {
        SCAN_CPU_SHARE.0
    } else {
        SCAN_CPU_SHARE.1
    };
    let reading_share = reading_share(investigation)
        * if is_eager && deadline.is_none() {
            3.0
        } else {
            1.0
        };
    let is_paid_for = |scan: &HeapScan| {
        now >= scan.started
            + (scan.reading_seconds / reading_share).max(scan.cpu_seconds / cpu_share)
    };
    let is_rested = investigation
        .holders
        .values()
        .all(|ledger| is_paid_for(&ledger.latest_whole));
    // PyTorch's own objects are a million. On a busy host, one whole scan of them can outlast an observation.
    let has_torch = investigation
        .software
        .get(&pid)
        .is_some_and(|software| software.has_gpu_library);
    let Some(ledger) = own else {
        return if has_torch {
            Some(Extent::UsersOnly)
        } else {
            is_rested.then_some(Extent::Whole)
        };
    };
    if ledger.whole_scans == 0 && grows && now >= ledger.latest.started + FIRST_SCANS_INTERVAL {
        let may_be_whole = ledger.scans >= 2 && is_rested;
        return (may_be_whole || ledger.scans < 2).then_some(if may_be_whole {
            Extent::Whole
        } else {
            Extent::UsersOnly
        });
    }
    let left = deadline.map_or(f64::INFINITY, |deadline| deadline - now);
    let interval = deadline
        .map_or((now - began) / 4.0, |deadline| (deadline - began) / 7.0)
        .max(MIN_SCAN_INTERVAL);
    let is_time = now >= ledger.latest.started + interval;
    if !grows || ledger.whole_scans == 0 {
        return None;
    }
    // A second scan is worth more than keeping to the pace, and a watchpoint needs some time after it.
    let spare = left - 1.3 * ledger.latest_whole.seconds;
    let is_last_chance = ledger.scans == 1
        && deadline.is_some_and(|deadline| spare < 1.0 + (deadline - began) / 3.0);
    if !ledger.is_slow_to_scan() {
        return (spare > 0.0 && ((is_rested && is_time) || is_last_chance))
            .then_some(Extent::Whole);
    }
    let follows_quick = ledger.latest.is_users_only;
    if is_time && follows_quick && is_rested && spare > 0.0 {
        return Some(Extent::Whole);
    }
    let is_quick_due = if follows_quick {
        is_paid_for(&ledger.latest) && left > 1.3 * ledger.latest.seconds
    } else {
        left > 0.5
    };
    (is_time && is_quick_due).then_some(Extent::UsersOnly)
}
