//! The ledger of sampled pages: who first touched each, what it is part of, and when it went.

use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

use leakwatch_common::page_rank;

use super::lives::Life;
use crate::observation::{
    MapPurpose, Occupant, PAGE_SIZE, PageState, Pid, Place, Seconds, StackId, ThreadId,
};

/// One page in 16, until the job faults so often that this costs too much.
pub const FIRST_PAGE_THRESHOLD: u32 = 1 << 28;
/// arm64's largest.
const MAX_PAGE_BYTES: u64 = 64 << 10;
const MAX_MAPPINGS: usize = 70_000;
/// How far into a new mapping pages are looked for that came without a fault.
const MAX_SWEPT_BYTES: u64 = 64 << 30;
/// With the time for which a job can be preempted inside the call.
const LONGEST_REMAP: Seconds = 0.5;

#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// Where it began when it was made.
    pub start: u64,
    pub bytes: u64,
    pub purpose: MapPurpose,
    pub stack: Option<StackId>,
    pub thread: ThreadId,
    pub born: Seconds,
}

#[derive(Clone, Debug)]
pub struct Page {
    pub pid: Pid,
    pub thread: ThreadId,
    pub bytes: u64,
    pub rank: u32,
    /// For a page that was sampled by chance: how many times rarer that was than its rank says.
    pub rarity: Option<f64>,
    pub copied: bool,
    pub toucher: Option<StackId>,
    /// `None` if the mapping is older than the observation.
    pub mapping: Option<Mapping>,
    /// `None` until a check has found the page resident.
    pub place: Option<Place>,
    pub occupant: Option<Occupant>,
    pub born: Seconds,
    pub died: Option<Seconds>,
    /// Where a check looked for it in vain.
    pub missing_from: Option<u64>,
}

#[derive(Default)]
struct Space {
    /// By address, and whether it is a copy: a page that was copied on write exists twice.
    pages: BTreeMap<(u64, bool), Page>,
    /// By start, each with its end.
    mappings: BTreeMap<u64, (u64, Mapping)>,
    swept_until: Seconds,
}

impl Space {
    fn mapping_at(&self, address: u64) -> Option<Mapping> {
        self.mappings
            .range(..=address)
            .next_back()
            .filter(|(_, (end, _))| address < *end)
            .map(|(_, (_, mapping))| *mapping)
    }

    fn cut_mappings(&mut self, range: &Range<u64>) {
        while let Some((&start, &(end, mapping))) = self
            .mappings
            .range(..range.end)
            .next_back()
            .filter(|(_, (end, _))| *end > range.start)
        {
            self.mappings.remove(&start);
            if start < range.start {
                self.mappings.insert(start, (range.start, mapping));
            }
            if end > range.end {
                self.mappings.insert(range.end, (end, mapping));
            }
        }
    }

    /// A small first page does not count: malloc writes its header there.
    fn is_untouched(&self, range: Range<u64>, page_bytes: u64) -> bool {
        let mut pages = self.pages.range((range.start, false)..(range.end, false));
        pages.all(|((address, _), page)| *address == range.start && page.bytes == page_bytes)
    }

    fn take_pages(&mut self, range: &Range<u64>) -> Vec<((u64, bool), Page)> {
        self.pages
            .extract_if((range.start, false)..(range.end, false), |_, _| true)
            .collect()
    }
}

/// What a residency check should look at in one process.
pub struct Question {
    pub address: u64,
    /// Whether the page's place is still unknown.
    pub needs_place: bool,
    pub mapping_start: Option<u64>,
}

pub struct PageLedger {
    spaces: FxHashMap<Pid, Space>,
    finished: Vec<Page>,
    threshold: u32,
    seed: u32,
    /// Of the kernel's smallest page.
    page_bytes: u64,
    /// When each check began.
    pub checks: Vec<Seconds>,
}

impl PageLedger {
    pub fn new(seed: u32, threshold: u32, now: Seconds) -> Self {
        Self {
            spaces: FxHashMap::default(),
            finished: Vec::new(),
            threshold,
            seed,
            page_bytes: PAGE_SIZE,
            checks: vec![now],
        }
    }

    pub fn set_page_bytes(&mut self, bytes: u64) {
        self.page_bytes = bytes.clamp(PAGE_SIZE, MAX_PAGE_BYTES);
    }

    /// As the kernel ranks it: a larger page is that many times as likely to be sampled.
    fn ranker(&self, pid: Pid) -> impl Fn(u64) -> u32 + use<> {
        let (seed, parts) = (self.seed, (self.page_bytes / PAGE_SIZE) as u32);
        move |address| page_rank(seed, pid, address) / parts
    }

    pub fn all(&self) -> impl Iterator<Item = &Page> {
        self.spaces
            .values()
            .flat_map(|space| space.pages.values())
            .chain(&self.finished)
    }

    pub fn is_crowded(&self) -> bool {
        self.finished.len() > 150_000
            || self
                .spaces
                .values()
                .map(|space| space.pages.len())
                .sum::<usize>()
                > 30_000
    }

    /// Keeps the samples that a lower threshold would have taken. Each then stands for more.
    pub fn thin(&mut self, threshold: u32) {
        if threshold < self.threshold {
            self.threshold = threshold;
            self.finished.retain(|page| page.rank < threshold);
            self.spaces
                .values_mut()
                .for_each(|space| space.pages.retain(|_, page| page.rank < threshold));
        }
    }

    pub fn threshold(&self) -> u32 {
        self.threshold
    }

    pub fn life(&self, page: &Page) -> Life {
        let one_in = 2_f64.powi(32) / f64::from(self.threshold);
        Life {
            born: page.born,
            died: page.died,
            weight: page.rarity.map_or(
                (page.bytes as f64).max(PAGE_SIZE as f64 * one_in),
                |rarity| page.bytes as f64 * one_in * rarity,
            ),
        }
    }

    fn finish(&mut self, pages: impl IntoIterator<Item = Page>, time: Seconds) {
        // Growth is judged at the checks, so a page that lived between two of them never mattered.
        let last_check = self.checks.last().copied().unwrap_or(0.0);
        let counted = pages.into_iter().filter(|page| page.born <= last_check);
        self.finished.extend(counted.map(|page| Page {
            died: Some(time),
            ..page
        }));
    }

    pub fn map(&mut self, pid: Pid, range: Range<u64>, mapping: Mapping) {
        // MAP_FIXED replaces whatever was there.
        self.unmap(pid, &range, mapping.born);
        let space = self.spaces.entry(pid).or_default();
        if !matches!(mapping.purpose, MapPurpose::Code | MapPurpose::File)
            && space.mappings.len() < MAX_MAPPINGS
        {
            space.mappings.insert(range.start, (range.end, mapping));
        }
    }

    pub fn unmap(&mut self, pid: Pid, range: &Range<u64>, time: Seconds) {
        let Some(space) = self.spaces.get_mut(&pid).filter(|_| !range.is_empty()) else {
            return;
        };
        space.cut_mappings(range);
        let gone = space.take_pages(range);
        self.finish(gone.into_iter().map(|(_, page)| page), time);
    }

    /// Pages move along and keep their history; those touched later belong to `mapping`.
    pub fn remap(&mut self, pid: Pid, from: Range<u64>, to: Range<u64>, mut mapping: Mapping) {
        let kept = from.start..from.end.min(from.start + (to.end - to.start));
        let missing = self.recall(pid, &kept, mapping.born - LONGEST_REMAP);
        let space = self.spaces.entry(pid).or_default();
        mapping.purpose = space
            .mapping_at(from.start)
            .map_or(mapping.purpose, |old| old.purpose);
        let moved = [missing, space.take_pages(&kept)].concat();
        self.unmap(pid, &from, mapping.born);
        self.map(pid, to.clone(), mapping);
        let space = self.spaces.entry(pid).or_default();
        for ((address, copied), mut page) in moved {
            page.mapping.iter_mut().for_each(|old| old.start = to.start);
            space
                .pages
                .insert((address - from.start + to.start, copied), page);
        }
    }

    /// `mremap` is heard of as it returns, and a check that came just before found the moved pages gone.
    fn recall(&mut self, pid: Pid, range: &Range<u64>, since: Seconds) -> Vec<((u64, bool), Page)> {
        let recent = self
            .finished
            .iter()
            .rposition(|page| page.died < Some(since))
            .map_or(0, |older| older + 1);
        let has_moved = |page: &mut Page| {
            page.pid == pid
                && page
                    .missing_from
                    .is_some_and(|address| range.contains(&address))
        };
        let revive = |page: Page| {
            Some((
                (page.missing_from?, page.copied),
                Page {
                    died: None,
                    missing_from: None,
                    ..page
                },
            ))
        };
        self.finished
            .extract_if(recent.., has_moved)
            .filter_map(revive)
            .collect()
    }

    pub fn mapping_at(&self, pid: Pid, address: u64) -> Option<Mapping> {
        self.spaces.get(&pid)?.mapping_at(address)
    }

    pub fn touch(&mut self, address: u64, page: Page) {
        if page.rank >= self.threshold {
            return;
        }
        let (space, time) = (self.spaces.entry(page.pid).or_default(), page.born);
        // A new page here means that the old one was released, unless the new one is its copy.
        let covered = (address, page.copied)..(address + page.bytes, false);
        let replaced: Vec<_> = space
            .pages
            .extract_if(covered, |_, _| true)
            .map(|(_, page)| page)
            .collect();
        space.pages.insert((address, page.copied), page);
        self.finish(replaced, time);
    }

    /// For a page that stands for this many `faults`. It gets a rank, so that it can be thinned like any other.
    pub fn touch_by_chance(&mut self, address: u64, faults: f64, page: Page) {
        let chance = f64::from(self.threshold) / 2_f64.powi(32);
        let rank = (f64::from(page_rank(self.seed, page.pid, address)) * chance) as u32;
        self.touch(
            address,
            Page {
                rank,
                rarity: Some(faults * chance),
                ..page
            },
        );
    }

    pub fn end_process(&mut self, pid: Pid, time: Seconds) {
        let pages = self
            .spaces
            .remove(&pid)
            .map(|space| space.pages)
            .unwrap_or_default();
        self.finish(pages.into_values(), time);
    }

    /// Once a parent's last fork is gone, its copies are the only pages left and cost nothing extra.
    pub fn end_copies(&mut self, pid: Pid, time: Seconds) {
        let Some(space) = self.spaces.get_mut(&pid) else {
            return;
        };
        let copies: Vec<_> = space
            .pages
            .extract_if(.., |(_, copied), _| *copied)
            .map(|(_, page)| page)
            .collect();
        self.finish(copies, time);
    }

    /// Sorted. Also asks once about each new mapping's unfaulted pages: MAP_POPULATE and mlock make
    /// pages resident without a fault.
    pub fn questions(&self, pid: Pid) -> Vec<Question> {
        let Some(space) = self.spaces.get(&pid) else {
            return Vec::new();
        };
        let question = |address, needs_place, mapping: Option<Mapping>| Question {
            address,
            needs_place,
            mapping_start: mapping.map(|m| m.start),
        };
        let mut questions: Vec<_> = space
            .pages
            .iter()
            .map(|((address, _), page)| question(*address, page.place.is_none(), page.mapping))
            .collect();
        for (&start, &(end, mapping)) in &space.mappings {
            if mapping.purpose == MapPurpose::Memory
                && mapping.born > space.swept_until
                && space.is_untouched(start..end, self.page_bytes)
            {
                let pages =
                    (start..end.min(start + MAX_SWEPT_BYTES)).step_by(self.page_bytes as usize);
                let rank = self.ranker(pid);
                let chosen = pages.filter(|address| rank(*address) < self.threshold);
                questions.extend(
                    chosen
                        .take(30_000)
                        .map(|address| question(address, true, Some(mapping))),
                );
            }
        }
        questions.sort_by_key(|question| question.address);
        questions
    }

    pub fn answer(
        &mut self,
        pid: Pid,
        answers: impl Iterator<Item = (u64, PageState, Option<Place>)>,
        heard_until: Seconds,
        time: Seconds,
    ) {
        let rank = self.ranker(pid);
        let Some(space) = self.spaces.get_mut(&pid) else {
            return;
        };
        space.swept_until = heard_until;
        let mut gone = Vec::new();
        for (address, state, place) in answers {
            let is_known = [false, true]
                .iter()
                .any(|copied| space.pages.contains_key(&(address, *copied)));
            if let (false, PageState::Own, Some(mapping)) =
                (is_known, state, space.mapping_at(address))
            {
                space.pages.insert(
                    (address, false),
                    Page {
                        bytes: self.page_bytes,
                        mapping: Some(mapping),
                        ..Page::new(pid, mapping.thread, rank(address), mapping.born)
                    },
                );
            }
            for key in [(address, false), (address, true)] {
                let Some(page) = space.pages.get_mut(&key) else {
                    continue;
                };
                page.place = page.place.or(place);
                // Page cache is never growth, and shared memory is counted by its segment.
                match state {
                    PageState::FileOrShared => drop(space.pages.remove(&key)),
                    PageState::Absent => {
                        page.missing_from = Some(address);
                        gone.extend(space.pages.remove(&key));
                    }
                    PageState::Own | PageState::Inherited => {}
                }
            }
        }
        self.finish(gone, time);
    }

    pub fn rewind(&mut self, moment: Seconds) {
        self.checks.retain(|check| *check <= moment);
        self.finished.extend(
            std::mem::take(&mut self.spaces)
                .into_values()
                .flat_map(|space| space.pages.into_values()),
        );
        self.finished.retain(|page| page.born <= moment);
        self.finished
            .iter_mut()
            .for_each(|page| page.died = page.died.filter(|died| *died <= moment));
    }

    /// The process's pages that are resident and not copies, by address.
    pub fn resident(&self, pid: Pid) -> impl Iterator<Item = (u64, &Page)> {
        let pages = self
            .spaces
            .get(&pid)
            .into_iter()
            .flat_map(|space| &space.pages);
        pages
            .filter(|(_, page)| !page.copied)
            .map(|((address, _), page)| (*address, page))
    }

    pub fn toucher(&self, pid: Pid, address: u64) -> Option<StackId> {
        self.spaces.get(&pid)?.pages.get(&(address, false))?.toucher
    }

    /// The middle of each sampled page of the heap, sorted.
    pub fn heap_addresses(&self, pid: Pid) -> Vec<u64> {
        let pages = self
            .spaces
            .get(&pid)
            .into_iter()
            .flat_map(|space| &space.pages);
        pages
            .filter(|(_, page)| page.place == Some(Place::Heap) && !page.copied)
            .map(|((address, _), _)| address + PAGE_SIZE / 2)
            .collect()
    }

    pub fn note_occupants(&mut self, pid: Pid, occupants: &BTreeMap<u64, Occupant>) {
        for ((address, _), page) in self
            .spaces
            .get_mut(&pid)
            .into_iter()
            .flat_map(|space| &mut space.pages)
        {
            page.occupant = occupants
                .get(&(address + PAGE_SIZE / 2))
                .copied()
                .or(page.occupant);
        }
    }
}

impl Page {
    pub fn new(pid: Pid, thread: ThreadId, rank: u32, born: Seconds) -> Self {
        Self {
            pid,
            thread,
            bytes: PAGE_SIZE,
            rank,
            rarity: None,
            copied: false,
            toucher: None,
            mapping: None,
            place: None,
            occupant: None,
            born,
            died: None,
            missing_from: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PID: Pid = 1;

    fn pages(range: Range<u64>) -> Range<u64> {
        range.start * PAGE_SIZE..range.end * PAGE_SIZE
    }

    fn mapping(stack: u32) -> Mapping {
        Mapping {
            start: 0,
            bytes: 0,
            purpose: MapPurpose::Memory,
            stack: Some(StackId(stack)),
            thread: 1,
            born: 0.0,
        }
    }

    /// Pages 10 to 20 of one mapping, all touched.
    fn ledger() -> PageLedger {
        let mut ledger = PageLedger::new(0, u32::MAX, 1.0);
        ledger.map(PID, pages(10..20), mapping(1));
        (10..20).for_each(|page| ledger.touch(page * PAGE_SIZE, Page::new(PID, 1, 0, 0.0)));
        ledger
    }

    fn alive(ledger: &PageLedger) -> Vec<u64> {
        ledger.spaces[&PID]
            .pages
            .keys()
            .map(|(address, _)| address / PAGE_SIZE)
            .collect()
    }

    fn owners(ledger: &PageLedger) -> Vec<u32> {
        (10..20)
            .map(|page| {
                ledger
                    .mapping_at(PID, page * PAGE_SIZE)
                    .and_then(|m| m.stack)
                    .map_or(0, |id| id.0)
            })
            .collect()
    }

    #[test]
    fn pages_that_a_check_misses_while_they_are_moved_live_on() {
        let mut ledger = ledger();
        let absent = (10..20).map(|page| (page * PAGE_SIZE, PageState::Absent, None));
        ledger.answer(PID, absent, 1.0, 1.0);
        ledger.remap(
            PID,
            pages(10..13),
            pages(30..40),
            Mapping {
                born: 1.1,
                ..mapping(2)
            },
        );
        assert_eq!(alive(&ledger), [30, 31, 32]);
        assert_eq!(ledger.all().filter(|page| page.died.is_some()).count(), 7);
    }

    #[test]
    fn partial_unmaps_and_fixed_maps_cut_out_only_their_range() {
        let mut ledger = ledger();
        ledger.unmap(PID, &pages(12..14), 2.0);
        ledger.map(PID, pages(15..18), mapping(2));
        assert_eq!(alive(&ledger), [10, 11, 14, 18, 19]);
        assert_eq!(owners(&ledger), [1, 1, 0, 0, 1, 2, 2, 2, 1, 1]);
    }

    #[test]
    fn a_remap_moves_the_pages_that_fit() {
        let mut ledger = ledger();
        ledger.remap(PID, pages(10..20), pages(50..53), mapping(2));
        assert_eq!(alive(&ledger), [50, 51, 52]);
        assert_eq!(ledger.all().filter(|page| page.died.is_some()).count(), 7);
    }

    #[test]
    fn a_huge_page_counts_once_at_its_size_and_a_small_one_for_those_not_sampled() {
        let mut ledger = PageLedger::new(0, 1 << 28, 0.0);
        ledger.touch(0, Page::new(PID, 1, 0, 1.0));
        ledger.touch(
            2 << 20,
            Page {
                bytes: 2 << 20,
                ..Page::new(PID, 1, 0, 1.0)
            },
        );
        assert_eq!(
            ledger
                .all()
                .map(|page| ledger.life(page).weight)
                .collect::<Vec<_>>(),
            [65_536.0, 2_097_152.0]
        );
    }
}
