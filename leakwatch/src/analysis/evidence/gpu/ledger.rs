//! The ledger of sampled GPU and pinned blocks, and of when the probes were there to see them.

mod rate;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use self::rate::Sample;
use super::GpuSeries;
use crate::analysis::contribution::{Contribution, spread};
use crate::analysis::evidence::accounting::TEARDOWN;
use crate::analysis::evidence::lives::{self, Life};
use crate::analysis::series::{self, Series};
use crate::analysis::site::{Names, site_of};
use crate::analysis::trend::Point;
use crate::observation::{DeviceActivity, GpuProbeReading, Pid, Seconds, Space, StackId};
use crate::report::{Evidence, Kind};

const MAX_FINISHED: usize = 100_000;
const MAX_PERIODS: usize = 4000;
const TOTALS_POINTS: usize = 600;
const TOTALS_INTERVAL: Seconds = 0.1;
/// At which a level of blocks is judged.
const MOMENTS: usize = 300;

#[derive(Clone)]
struct Block {
    pid: Pid,
    space: Space,
    stack: Option<StackId>,
    size: u64,
    life: Life,
    /// A handle's memory stays until it is both released and mapped nowhere.
    references: u32,
}

/// A stretch in which every call of one process was seen.
struct Period {
    pid: Pid,
    session: u64,
    time: Range<Seconds>,
    stall: Seconds,
}

#[derive(Default)]
pub struct DeviceLedger {
    alive: BTreeMap<(Pid, Space, u64), Block>,
    finished: Vec<Block>,
    /// Blocks that lived for less than this were dropped: they hardly move the floor.
    shortest_life: Seconds,
    mapped_handles: BTreeMap<(Pid, u64), u64>,
    periods: Vec<Period>,
    /// Of the process whose tensors have taken the most: when, and how much.
    pub highest: Option<(Pid, Seconds, u64)>,
    /// The processes that were seen to use a GPU.
    pub users: BTreeSet<Pid>,
    /// Allocated and reserved bytes, by process and device.
    totals: BTreeMap<(Pid, u32), Series<(u64, u64)>>,
}

impl DeviceLedger {
    pub fn observe(
        &mut self,
        pid: Pid,
        activity: DeviceActivity,
        stack: Option<StackId>,
        time: Seconds,
    ) {
        self.users.insert(pid);
        match activity {
            DeviceActivity::Allocate {
                space,
                address,
                size,
                weight,
            } => {
                let block = Block {
                    pid,
                    space,
                    stack,
                    size,
                    life: Life {
                        born: time,
                        died: None,
                        weight: weight as f64,
                    },
                    references: 1,
                };
                if space != Space::Cache {
                    // Later calls do not say which kind of handle they are given.
                    let space = if space == Space::HostHandle {
                        Space::Handle
                    } else {
                        space
                    };
                    if let Some(old) = self.alive.insert((pid, space, address), block) {
                        self.finish(old, Some(time));
                    }
                } else if self.finished.len() < MAX_FINISHED / 2 {
                    self.finish(block, None);
                }
            }
            DeviceActivity::Free { space, address } => self.release((pid, space, address), time),
            DeviceActivity::Map { address, handle } => {
                if let Some(block) = self.alive.get_mut(&(pid, Space::Handle, handle)) {
                    block.references += u32::from(
                        self.mapped_handles.insert((pid, address), handle) != Some(handle),
                    );
                }
            }
            DeviceActivity::Unmap { range } => {
                let handles: Vec<_> = self
                    .mapped_handles
                    .extract_if((pid, range.start)..(pid, range.end), |_, _| true)
                    .collect();
                handles
                    .into_iter()
                    .for_each(|(_, handle)| self.release((pid, Space::Handle, handle), time));
            }
        }
    }

    fn release(&mut self, key: (Pid, Space, u64), time: Seconds) {
        let Some(block) = self.alive.get_mut(&key) else {
            return;
        };
        block.references -= 1;
        if block.references == 0
            && let Some(block) = self.alive.remove(&key)
        {
            self.finish(block, Some(time));
        }
    }

    fn finish(&mut self, mut block: Block, died: Option<Seconds>) {
        block.life.died = died;
        let top = self.highest.map_or(Seconds::NAN, |(_, time, _)| time);
        let matters = |block: &Block, shortest| {
            block.life.born <= top && block.life.died > Some(top)
                || block
                    .life
                    .died
                    .is_none_or(|died| died - block.life.born >= shortest)
        };
        if self.finished.len() >= MAX_FINISHED {
            self.shortest_life = (2.0 * self.shortest_life).max(0.01);
            self.finished
                .retain(|block| matters(block, self.shortest_life));
        }
        self.finished
            .extend(matters(&block, self.shortest_life).then_some(block));
    }

    /// Returns the blocks that need no more following.
    pub fn end_process(&mut self, pid: Pid, time: Seconds) -> Vec<(Space, u64)> {
        self.mapped_handles.retain(|(owner, _), _| *owner != pid);
        let (keys, blocks): (Vec<_>, Vec<_>) = self
            .alive
            .extract_if(.., |(owner, ..), _| *owner == pid)
            .unzip();
        blocks
            .into_iter()
            .for_each(|block| self.finish(block, Some(time)));
        keys.into_iter()
            .map(|(_, space, address)| (space, address))
            .collect()
    }

    /// Returns the stall that is new since the last reading.
    pub fn note_reading(&mut self, reading: &GpuProbeReading, observed_from: Seconds) -> Seconds {
        for &(device, allocated, reserved) in &reading.totals {
            self.users.insert(reading.pid);
            let series = self
                .totals
                .entry((reading.pid, device))
                .or_insert_with(|| Series::new(TOTALS_POINTS));
            if series
                .points()
                .last()
                .is_none_or(|(time, _)| reading.time - time >= TOTALS_INTERVAL)
            {
                series.push(reading.time, (allocated, reserved), |(allocated, _)| {
                    *allocated as f64
                });
            }
        }
        if let Some(period) = self
            .periods
            .iter_mut()
            .rfind(|period| period.session == reading.session)
        {
            period.time.end = reading.time;
            return reading.stall - std::mem::replace(&mut period.stall, reading.stall);
        }
        if self.periods.len() == MAX_PERIODS {
            self.periods.remove(0);
        }
        let time = reading.opened.max(observed_from)..reading.time;
        self.periods.push(Period {
            pid: reading.pid,
            session: reading.session,
            time,
            stall: reading.stall,
        });
        if reading.opened < observed_from {
            0.0
        } else {
            reading.stall
        }
    }

    /// To `moment`, or to before the tensors were freed on the way out, which the host's memory does not show.
    pub fn rewind(&mut self, moment: Seconds) {
        let before_teardown =
            |totals: &Series<(u64, u64)>| totals.last_top(TEARDOWN, |(allocated, _)| *allocated);
        // An earlier top is that of a process that left before, or of an earlier period.
        let tops = self
            .totals
            .values()
            .filter_map(before_teardown)
            .filter(|top| moment - top <= TEARDOWN);
        // What was freed before the peak must stay freed.
        let peak = self
            .highest
            .map_or(Seconds::NEG_INFINITY, |(_, time, _)| time);
        let moment = tops.fold(moment, f64::min).max(peak).min(moment);
        self.periods
            .iter_mut()
            .for_each(|period| period.time.end = period.time.end.min(moment));
        self.totals
            .values_mut()
            .for_each(|series| series.truncate(moment));
        self.finished
            .iter_mut()
            .for_each(|block| block.life.died = block.life.died.filter(|died| *died <= moment));
    }

    fn all(&self) -> impl Iterator<Item = &Block> {
        self.alive.values().chain(&self.finished)
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.all().filter_map(|block| block.stack)
    }

    pub fn has_blocks(&self) -> bool {
        !self.alive.is_empty()
    }

    pub fn has_torch_totals(&self, pid: Pid) -> bool {
        self.totals
            .range((pid, 0)..=(pid, u32::MAX))
            .next()
            .is_some()
    }

    /// The least share of the time that a user of a GPU was traced for.
    pub fn coverage(&self, seconds: Seconds) -> f64 {
        let traced = |pid: &Pid| {
            self.periods_of(*pid, 0.0)
                .map(|(time, _)| time.end - time.start)
                .sum::<f64>()
                / seconds
        };
        self.users.iter().map(traced).fold(1.0, f64::min)
    }

    /// With the share of each in which the job was not stalled.
    fn periods_of(&self, pid: Pid, since: Seconds) -> impl Iterator<Item = (Range<Seconds>, f64)> {
        let periods = self.periods.iter().filter(move |period| {
            period.pid == pid && period.time.end > period.time.start.max(since)
        });
        periods.map(move |Period { time, stall, .. }| {
            (
                time.start.max(since)..time.end,
                (1.0 - stall / (time.end - time.start)).max(0.1),
            )
        })
    }

    fn level(&self, wanted: impl Fn(&Block) -> bool) -> Vec<Point> {
        let lives: Vec<_> = self
            .all()
            .filter(|block| wanted(block))
            .map(|block| block.life)
            .collect();
        let start = self
            .periods
            .first()
            .filter(|_| !lives.is_empty())
            .map(|period| period.time.start);
        let end = self
            .periods
            .iter()
            .map(|period| period.time.end)
            .reduce(f64::max);
        start
            .zip(end)
            .map(|(start, end)| lives::levels(&lives, &moments(&(start..end))))
            .unwrap_or_default()
    }

    pub fn pinned_level(&self) -> Vec<Point> {
        self.level(|block| kind_of(block.space) == Kind::Pinned)
    }

    pub fn series(&self) -> GpuSeries {
        let sum = |part: fn(&(u64, u64)) -> u64| {
            series::sum(
                &self
                    .totals
                    .values()
                    .map(|series| series.project(|totals| part(totals) as f64))
                    .collect::<Vec<_>>(),
            )
        };
        let driver = self.level(|block| {
            kind_of(block.space) == Kind::Driver && !self.has_torch_totals(block.pid)
        });
        GpuSeries {
            used: Vec::new(),
            allocated: sum(|totals| totals.0),
            reserved: sum(|totals| totals.1),
            driver,
        }
    }

    pub fn contributions(&self, kind: Kind, names: &Names, since: Seconds) -> Vec<Contribution> {
        // What PyTorch's cache takes from the driver counts as its tensors and its cache.
        let is_torchs = |block: &Block| {
            let is_made_by_torch = block
                .stack
                .and_then(|stack| names.get(&stack))
                .is_none_or(|stack| stack.passes_through("libc10"));
            kind == Kind::Driver && self.has_torch_totals(block.pid) && is_made_by_torch
        };
        let mut groups: BTreeMap<_, Vec<&Block>> = BTreeMap::new();
        for block in self
            .all()
            .filter(|block| kind_of(block.space) == kind && !is_torchs(block))
        {
            groups
                .entry((block.pid, site_of(names, block.stack)))
                .or_default()
                .push(block);
        }
        let mut contributions = Vec::new();
        for ((pid, _), mut blocks) in groups {
            let rate = self.net_rate(pid, &blocks, since);
            blocks.retain(|block| block.life.died.is_none());
            contributions.extend(spread(rate, &blocks, |block| block.life.weight).map(
                |(block, rate)| Contribution {
                    block_bytes: Some(block.size),
                    ..Contribution::new(kind, Evidence::GpuAllocator, pid, block.stack, rate)
                },
            ));
        }
        contributions
    }

    /// The bytes of the tensors that were live at the highest total, each in place of a rate. Those from before the
    /// probes were last attached are left out: their frees may have been missed.
    pub fn live_at_highest(&self) -> Vec<Contribution> {
        let Some((pid, top, _)) = self.highest else {
            return Vec::new();
        };
        let period = self
            .periods
            .iter()
            .rfind(|period| period.pid == pid && period.time.start <= top);
        let made = period.map_or(Seconds::NEG_INFINITY, |period| period.time.start)..=top;
        let is_live = |block: &&Block| {
            (block.pid, block.space) == (pid, Space::Tensor)
                && made.contains(&block.life.born)
                && block.life.died.is_none_or(|died| died > top)
        };
        let contribution = |block: &Block| Contribution {
            block_bytes: Some(block.size),
            ..Contribution::new(
                Kind::Tensors,
                Evidence::GpuAllocator,
                pid,
                block.stack,
                block.life.weight,
            )
        };
        self.all().filter(is_live).map(contribution).collect()
    }

    fn net_rate(&self, pid: Pid, blocks: &[&Block], since: Seconds) -> f64 {
        let samples = blocks
            .iter()
            .map(|block| Sample {
                life: block.life,
                size: block.size as f64,
            })
            .collect();
        rate::net_rate(samples, &self.periods_of(pid, since).collect::<Vec<_>>())
    }

    /// Divides `rate` among the requests that made the cache grow.
    pub fn cache_contributions(&self, rate: f64, since: Seconds) -> Vec<Contribution> {
        let requests: Vec<_> = self
            .all()
            .filter(|block| block.space == Space::Cache && block.life.born >= since)
            .collect();
        let contribution = |(block, rate): (&&Block, f64)| {
            Contribution::new(
                Kind::Cache,
                Evidence::GpuAllocator,
                block.pid,
                block.stack,
                rate,
            )
        };
        spread(rate, &requests, |block| block.life.weight)
            .map(contribution)
            .collect()
    }
}

fn kind_of(space: Space) -> Kind {
    match space {
        Space::Tensor => Kind::Tensors,
        Space::Cache => Kind::Cache,
        Space::Driver | Space::Handle => Kind::Driver,
        Space::Pinned | Space::HostHandle => Kind::Pinned,
    }
}

fn moments(time: &Range<Seconds>) -> Vec<Seconds> {
    (0..=MOMENTS)
        .rev()
        .map(|left| time.end - (time.end - time.start) * left as f64 / MOMENTS as f64)
        .collect()
}
