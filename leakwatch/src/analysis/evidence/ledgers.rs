//! All that one investigation has learnt, filed into its ledgers.

use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ops::Range;

use super::blocks::BlockLedger;
use super::heap_walks::HeapWalkLog;
use super::pages::FIRST_PAGE_THRESHOLD;
use super::pages::{Mapping, Page, PageLedger};
use super::segments::SegmentLedger;
use super::stores::StoreLedger;
use super::tasks::TaskLedger;
use crate::analysis::evidence::gpu::DeviceLedger;
use crate::observation::{
    Activity, DeviceActivity, Event, Malloc, MapPurpose, PageState, Pid, Place, Seconds, Space,
    StackId,
};

/// Beyond these, what is known of a process is dropped when it ends.
const MAX_HEAP_WALK_LOGS: usize = 32;
const MAX_PROFILES: usize = 10_000;

/// What attribution needs to know of a process, also after it has ended.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// Its parent, name and rank. Like workers share this, and one of them is traced for all.
    pub peer_group: (Option<Pid>, String, Option<u32>),
    pub malloc: Malloc,
    pub has_shared_pages: bool,
}

pub struct Ledgers {
    pub started: Seconds,
    pub pages: PageLedger,
    pub blocks: BlockLedger,
    pub devices: DeviceLedger,
    pub segments: SegmentLedger,
    pub stores: StoreLedger,
    pub threads: TaskLedger,
    pub processes: TaskLedger,
    pub heap_walks: FxHashMap<Pid, HeapWalkLog>,
    pub profiles: FxHashMap<Pid, Profile>,
}

impl Ledgers {
    pub fn new(page_seed: u32, now: Seconds) -> Self {
        Self {
            started: now,
            pages: PageLedger::new(page_seed, FIRST_PAGE_THRESHOLD, now),
            blocks: BlockLedger::default(),
            devices: DeviceLedger::default(),
            segments: SegmentLedger::default(),
            stores: StoreLedger::default(),
            threads: TaskLedger::default(),
            processes: TaskLedger::default(),
            heap_walks: FxHashMap::default(),
            profiles: FxHashMap::default(),
        }
    }

    pub fn observe(&mut self, event: &Event<Activity>, stack: Option<StackId>) {
        let Event {
            time, pid, thread, ..
        } = *event;
        let mapping = |range: &Range<u64>, purpose| Mapping {
            start: range.start,
            bytes: range.end - range.start,
            purpose,
            stack,
            thread,
            born: time,
        };
        match event.what.clone() {
            Activity::Map { range, purpose } => {
                if let MapPurpose::Shared(Some(file)) = purpose {
                    self.segments.note_mapping(file, pid, stack, time);
                }
                self.pages.map(pid, range.clone(), mapping(&range, purpose));
            }
            Activity::Unmap { range } => self.pages.unmap(pid, &range, time),
            Activity::Remap { from, to } => {
                self.pages
                    .remap(pid, from, to.clone(), mapping(&to, MapPurpose::Memory))
            }
            Activity::Page {
                range,
                rank,
                copied,
            } => match self.pages.mapping_at(pid, range.start) {
                Some(Mapping {
                    purpose: MapPurpose::Shared(Some(file)),
                    ..
                }) => self.segments.note_touch(file, pid, stack, time),
                Some(Mapping {
                    purpose: MapPurpose::Pinned,
                    ..
                }) => {}
                mapping => {
                    let bytes = range.end - range.start;
                    self.pages.touch(
                        range.start,
                        Page {
                            bytes,
                            copied,
                            toucher: stack,
                            mapping,
                            ..Page::new(pid, thread, rank, time)
                        },
                    );
                }
            },
            Activity::Fault { range, faults } => {
                let page = Page {
                    bytes: range.end - range.start,
                    toucher: stack,
                    ..Page::new(pid, thread, 0, time)
                };
                self.pages.touch_by_chance(range.start, faults, page);
            }
            Activity::FileWrite { file } => self.segments.note_touch(file, pid, stack, time),
            Activity::ThreadStart { thread } => self.threads.start(thread, pid, stack, time),
            Activity::ThreadEnd => self.threads.end(thread, time),
            Activity::ProcessStart { child } => self.processes.start(child, pid, stack, time),
            Activity::Allocate {
                address,
                size,
                weight,
            } => {
                if let Some(stack) = stack {
                    self.blocks
                        .allocate(pid, address, size, weight, stack, time);
                }
            }
            Activity::Free { address } => self.blocks.free(pid, address, time),
            Activity::Store { word, length } => self.stores.hit(pid, word, length, stack, time),
            Activity::Device(activity) => {
                match activity {
                    DeviceActivity::Allocate {
                        space: Space::Pinned,
                        address,
                        size,
                        ..
                    } => {
                        let range = address..address.saturating_add(size);
                        self.pages
                            .map(pid, range.clone(), mapping(&range, MapPurpose::Pinned));
                    }
                    DeviceActivity::Free {
                        space: Space::Pinned,
                        address,
                    } => {
                        let pinned = self
                            .pages
                            .mapping_at(pid, address)
                            .filter(|found| found.purpose == MapPurpose::Pinned);
                        pinned.into_iter().for_each(|found| {
                            self.pages.unmap(
                                pid,
                                &(address..address.saturating_add(found.bytes)),
                                time,
                            )
                        });
                    }
                    _ => {}
                }
                self.devices.observe(pid, activity, stack, time);
            }
        }
    }

    /// Takes the answers to [`PageLedger::questions`].
    pub fn note_residency(
        &mut self,
        pid: Pid,
        answers: Vec<(u64, PageState, Option<Place>)>,
        heard_until: Seconds,
        time: Seconds,
    ) {
        for (address, _, place) in &answers {
            if let Some(Place::Segment(file)) = place {
                self.segments
                    .note_touch(*file, pid, self.pages.toucher(pid, *address), time);
            }
        }
        self.pages
            .answer(pid, answers.into_iter(), heard_until, time);
    }

    /// For an exit or an exec. Returns the blocks that were followed in it.
    pub fn end_address_space(&mut self, pid: Pid, time: Seconds) -> Vec<(Option<Space>, u64)> {
        self.pages.end_process(pid, time);
        self.stores.end_process(pid, time);
        self.threads.end_all_started_by(pid, time);
        if self.heap_walks.len() > MAX_HEAP_WALK_LOGS {
            self.heap_walks.remove(&pid);
        }
        if self.profiles.len() > MAX_PROFILES {
            self.profiles.remove(&pid);
        }
        let on_devices = self
            .devices
            .end_process(pid, time)
            .into_iter()
            .map(|(space, address)| (Some(space), address));
        self.blocks
            .end_process(pid)
            .into_iter()
            .map(|address| (None, address))
            .chain(on_devices)
            .collect()
    }

    /// Makes it as if the observation had ended at `moment`. Nothing can be added afterwards.
    pub fn rewind(&mut self, moment: Seconds) {
        self.pages.rewind(moment);
        self.blocks.rewind(moment);
        self.devices.rewind(moment);
        self.segments.rewind(moment);
        self.threads.rewind(moment);
        self.processes.rewind(moment);
        self.heap_walks
            .values_mut()
            .for_each(|log| log.rewind(moment));
    }

    pub fn malloc_of(&self, pid: Pid) -> Malloc {
        self.profiles
            .get(&pid)
            .map(|profile| profile.malloc)
            .unwrap_or_default()
    }

    /// Bytes of heap that each process has gained and still has.
    pub fn heap_gains(&self) -> FxHashMap<Pid, f64> {
        let is_heap = |page: &Page| match page.place {
            Some(Place::Anonymous) => self.malloc_of(page.pid) == Malloc::Other,
            place => place == Some(Place::Heap),
        };
        self.gains(|page| !page.copied && is_heap(page))
    }

    pub fn gains(&self, counts: impl Fn(&Page) -> bool) -> FxHashMap<Pid, f64> {
        let mut gains = FxHashMap::default();
        for page in self
            .pages
            .all()
            .filter(|page| page.died.is_none() && counts(page))
        {
            *gains.entry(page.pid).or_default() += self.pages.life(page).weight;
        }
        gains
    }

    pub fn stacks_to_name(&self) -> BTreeSet<StackId> {
        let pages = self
            .pages
            .all()
            .flat_map(|page| [page.toucher, page.mapping.and_then(|mapping| mapping.stack)])
            .flatten();
        pages
            .chain(self.blocks.stacks())
            .chain(self.devices.stacks())
            .chain(self.segments.stacks())
            .chain(self.stores.stacks())
            .chain(self.threads.stacks())
            .chain(self.processes.stacks())
            .collect()
    }
}
