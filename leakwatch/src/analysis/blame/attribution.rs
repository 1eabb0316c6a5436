//! Divides a job's growth into contributions, each with one kind and one stack.

use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

use super::heap::HeapGrowth;
use crate::analysis::contribution::{Contribution, spread};
use crate::analysis::evidence::accounting::Accounting;
use crate::analysis::evidence::blocks::Survivor;
use crate::analysis::evidence::ledgers::Ledgers;
use crate::analysis::evidence::lives::{self, Life};
use crate::analysis::evidence::pages::Page;
use crate::analysis::evidence::segments::Record;
use crate::analysis::evidence::tasks::{Pile, Task};
use crate::analysis::site::{NamedStack, Names, site_of};
use crate::analysis::trend;
use crate::observation::{Malloc, MapPurpose, Pid, Place, Seconds, StackId};
use crate::report::{Evidence, Kind, SharedUse, Site};

/// A sampled page, with whom it is blamed on.
struct Blamed<'a> {
    page: &'a Page,
    evidence: Evidence,
    stack: Option<StackId>,
    block_bytes: Option<u64>,
}

pub struct Attribution<'a> {
    ledgers: &'a Ledgers,
    names: &'a Names,
    /// The start of the time that counts: what came before was warm-up.
    since: Seconds,
    start_up_ended: Seconds,
    pub survivors: Vec<Survivor>,
}

impl<'a> Attribution<'a> {
    pub fn new(
        ledgers: &'a Ledgers,
        names: &'a Names,
        since: Seconds,
        start_up_ended: Seconds,
    ) -> Self {
        let end = ledgers.pages.checks.last().copied().unwrap_or(since);
        Self {
            ledgers,
            names,
            since,
            start_up_ended,
            survivors: ledgers.blocks.survivors(names, start_up_ended, end),
        }
    }

    fn counted<'m>(&self, moments: &'m [Seconds]) -> &'m [Seconds] {
        &moments[moments
            .partition_point(|moment| *moment <= self.since)
            .saturating_sub(1)..]
    }

    fn net_rate(&self, lives: impl Iterator<Item = Life>) -> f64 {
        let observed_from = self.ledgers.started.max(self.start_up_ended);
        lives::net_rate(
            &lives.collect::<Vec<_>>(),
            self.counted(&self.ledgers.pages.checks),
            observed_from,
        )
    }

    pub fn contributions(&self, accounting: &Accounting) -> Vec<Contribution> {
        let (checks, started) = (
            self.counted(&self.ledgers.pages.checks),
            self.ledgers.started,
        );
        let thread_piles = self.ledgers.threads.piles(self.names, checks, started);
        let process_piles = self.ledgers.processes.piles(self.names, checks, started);
        let piled_pids = with_descendants(
            process_piles
                .iter()
                .flat_map(|pile| &pile.alive)
                .map(|task| task.id)
                .collect(),
            accounting,
        );
        let pile_of_thread: FxHashMap<_, _> = thread_piles
            .iter()
            .enumerate()
            .flat_map(|(index, pile)| pile.alive.iter().map(move |task| (task.id, index)))
            .collect();
        let places = self.places_by_stack();

        let mut by_pile: Vec<Vec<&Page>> = vec![Vec::new(); thread_piles.len()];
        let mut by_heap: FxHashMap<_, Vec<&Page>> = FxHashMap::default();
        let mut by_site: FxHashMap<(Kind, Option<&Site>), Vec<Blamed>> = FxHashMap::default();
        for page in self
            .ledgers
            .pages
            .all()
            .filter(|page| !piled_pids.contains(&page.pid) && !self.is_start_up(page))
        {
            let Some(place) = page
                .place
                .or_else(|| places.get(&(page.toucher?, page.copied)).copied())
            else {
                continue;
            };
            let is_stack = page
                .mapping
                .is_some_and(|mapping| mapping.purpose == MapPurpose::ThreadStack);
            let started_here = |pile: &Pile| pile.alive.iter().any(|task| task.starter == page.pid);
            let pile = pile_of_thread.get(&page.thread).copied().or_else(|| {
                thread_piles
                    .iter()
                    .position(started_here)
                    .filter(|_| is_stack)
            });
            if page.copied && process_piles.iter().any(started_here) {
                // The parent's copies exist because the pile holds the originals, and count there.
            } else if let Some(index) = pile {
                by_pile[index].push(page);
            } else if !page.copied && self.is_mallocs(page, place) && !is_stack {
                by_heap
                    .entry(
                        self.ledgers
                            .profiles
                            .get(&page.pid)
                            .map(|profile| &profile.peer_group),
                    )
                    .or_default()
                    .push(page);
            } else {
                let (kind, blamed) = self.blame(page, if is_stack { Place::Stack } else { place });
                by_site
                    .entry((kind, site_of(self.names, blamed.stack)))
                    .or_default()
                    .push(blamed);
            }
        }

        let mut contributions: Vec<_> = by_site
            .iter()
            .flat_map(|((kind, _), blamed)| self.site_contributions(*kind, blamed))
            .collect();
        contributions.extend(
            by_heap
                .into_values()
                .flat_map(|pages| self.heap_contributions(pages)),
        );
        for (pile, pages) in thread_piles.iter().zip(by_pile) {
            let rate = self.net_rate(pages.iter().map(|page| self.ledgers.pages.life(page)));
            contributions.extend(pile_contributions(
                Kind::Threads,
                Evidence::FirstTouch,
                pile,
                rate,
                |task| task.starter,
            ));
        }
        contributions.extend(self.process_contributions(&process_piles, &piled_pids, accounting));
        contributions.extend(self.shared_contributions());
        self.add_pinned(&mut contributions);
        contributions
    }

    /// The driver backs pinned memory with shared mappings, which must not count a second time.
    fn add_pinned(&self, contributions: &mut Vec<Contribution>) {
        let pinned = self
            .ledgers
            .devices
            .contributions(Kind::Pinned, self.names, self.since);
        let is_drivers = |contribution: &&mut Contribution| {
            let stack = contribution.stack.and_then(|stack| self.names.get(&stack));
            contribution.kind == Kind::SharedMemory
                && stack.is_none_or(|stack| stack.passes_through("libcuda.so"))
        };
        let backing: f64 = contributions
            .iter_mut()
            .filter(is_drivers)
            .map(|contribution| contribution.rate)
            .sum();
        let left = (1.0
            - pinned
                .iter()
                .map(|contribution| contribution.rate)
                .sum::<f64>()
                / backing)
            .max(0.0);
        contributions
            .iter_mut()
            .filter(is_drivers)
            .for_each(|contribution| contribution.scale(left));
        contributions.extend(pinned);
    }

    fn is_start_up(&self, page: &Page) -> bool {
        page.born < self.start_up_ended
    }

    /// A page that went before a check reached it lay where its stack's other pages do.
    fn places_by_stack(&self) -> FxHashMap<(StackId, bool), Place> {
        self.ledgers
            .pages
            .all()
            .filter_map(|page| Some(((page.toucher?, page.copied), page.place?)))
            .collect()
    }

    fn is_allocators_pool(&self, page: &Page) -> bool {
        match page
            .mapping
            .and_then(|mapping| self.names.get(&mapping.stack?))
        {
            // musl has no unwind tables, so a search may have skipped its malloc.
            Some(mapper)
                if mapper.searched && self.ledgers.malloc_of(page.pid) != Malloc::Glibc =>
            {
                true
            }
            Some(mapper) => mapper.passes_through_allocator() || mapper.may_use_bundled_allocator(),
            None => {
                self.ledgers.malloc_of(page.pid) != Malloc::Glibc
                    || page
                        .toucher
                        .and_then(|toucher| self.names.get(&toucher))
                        .is_some_and(NamedStack::may_use_bundled_allocator)
            }
        }
    }

    /// Whether the page is in the heap of the malloc that windows trace.
    fn is_mallocs(&self, page: &Page, place: Place) -> bool {
        let is_other_malloc = self.ledgers.malloc_of(page.pid) == Malloc::Other;
        place == Place::Heap
            || (place == Place::Anonymous && is_other_malloc && self.is_allocators_pool(page))
    }

    fn blame(&self, page: &'a Page, place: Place) -> (Kind, Blamed<'a>) {
        let profile = self.ledgers.profiles.get(&page.pid);
        let mapper = page.mapping.and_then(|mapping| mapping.stack);
        let touched = |block_bytes| Blamed {
            page,
            evidence: Evidence::FirstTouch,
            stack: page.toucher.or(mapper),
            block_bytes,
        };
        let mapped = |block_bytes| match mapper {
            Some(_) => Blamed {
                page,
                evidence: Evidence::Mapping,
                stack: mapper,
                block_bytes,
            },
            None => touched(block_bytes),
        };
        match place {
            _ if page.copied && profile.is_some_and(|profile| profile.has_shared_pages) => {
                (Kind::CopyOnWrite, touched(None))
            }
            Place::LargeBlock { bytes } => (Kind::Heap, mapped(Some(bytes))),
            Place::PythonObjects { bytes } => (Kind::PythonObjects, touched(Some(bytes))),
            Place::Anonymous if self.is_allocators_pool(page) => (Kind::Heap, touched(None)),
            Place::Anonymous => (
                Kind::Mmap,
                mapped(page.mapping.map(|mapping| mapping.bytes)),
            ),
            Place::Heap | Place::Stack | Place::Segment(_) => (Kind::Unknown, touched(None)),
        }
    }

    fn site_contributions(&self, kind: Kind, all: &[Blamed]) -> Vec<Contribution> {
        let life = |blamed: &Blamed| self.ledgers.pages.life(blamed.page);
        let rate = self.net_rate(all.iter().map(life));
        let alive: Vec<_> = all
            .iter()
            .filter(|blamed| blamed.page.died.is_none())
            .collect();
        // A buffer that is replaced by a larger one gains bytes but no blocks.
        let blocks_per_byte = alive
            .last()
            .and_then(|blamed| blamed.block_bytes)
            .map(|typical| {
                let as_typical =
                    |blamed: &Blamed| typical as f64 / blamed.block_bytes.unwrap_or(typical) as f64;
                let lives = all.iter().map(|blamed| Life {
                    weight: life(blamed).weight * as_typical(blamed),
                    ..life(blamed)
                });
                self.net_rate(lives).max(0.0) / typical as f64 / rate
            });
        let contribution = |(blamed, rate): (&&Blamed, f64)| Contribution {
            blocks_per_second: blocks_per_byte.map(|per_byte| per_byte * rate),
            block_bytes: blamed.block_bytes,
            // A block with a mapping to itself is all that its pages ever held.
            may_be_reused: blamed.evidence == Evidence::FirstTouch
                && (kind == Kind::PythonObjects
                    || (kind == Kind::Heap && blamed.block_bytes.is_none())),
            ..Contribution::new(kind, blamed.evidence, blamed.page.pid, blamed.stack, rate)
        };
        spread(rate, &alive, |blamed| life(blamed).weight)
            .map(contribution)
            .collect()
    }

    fn heap_contributions(&self, mut pages: Vec<&Page>) -> Vec<Contribution> {
        let rate = self.net_rate(pages.iter().map(|page| self.ledgers.pages.life(page)));
        pages.retain(|page| page.died.is_none() && page.born >= self.since);
        let pids: Vec<_> = pages
            .iter()
            .map(|page| page.pid)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let survivors = self
            .survivors
            .iter()
            .filter(|survivor| pids.contains(&survivor.pid))
            .collect();
        HeapGrowth {
            ledgers: self.ledgers,
            rate,
            pids,
            pages,
            survivors,
        }
        .apportion(self.names)
    }

    /// What piled-up processes add is the job's growth less that of all its other processes.
    fn process_contributions(
        &self,
        piles: &[Pile],
        piled_pids: &BTreeSet<Pid>,
        accounting: &Accounting,
    ) -> Vec<Contribution> {
        let rate_since = |mut points: Vec<trend::Point>| {
            points.retain(|point| point.0 >= self.since);
            trend::net_rate(&points).unwrap_or(0.0)
        };
        let others = accounting
            .members
            .iter()
            .filter(|(pid, _)| !piled_pids.contains(pid));
        let of_others: f64 = others
            .map(|(_, member)| {
                rate_since(member.series.project(|c| (c.anonymous + c.swap) as f64)).max(0.0)
            })
            .sum();
        let rate = rate_since(
            accounting
                .series
                .project(|reading| (reading.bytes.anonymous + reading.bytes.swap) as f64),
        ) - of_others;
        let resident = |task: &Task| {
            accounting
                .members
                .get(&task.id)
                .and_then(|member| member.series.points().last())
                .map_or(1.0, |(_, c)| c.anonymous as f64)
        };
        let shares = spread(rate, piles, |pile| pile.alive.iter().map(resident).sum());
        shares
            .flat_map(|(pile, rate)| {
                pile_contributions(Kind::Processes, Evidence::Counters, pile, rate, |task| {
                    task.id
                })
            })
            .collect()
    }

    fn shared_contributions(&self) -> Vec<Contribution> {
        let segments = &self.ledgers.segments;
        let creator = |record: &Record| record.creator.and_then(|(_, stack)| stack);
        // A segment too small to be sampled was filled as its siblings were.
        let siblings: FxHashMap<_, _> = segments
            .grown()
            .filter_map(|record| Some((creator(record)?, record.toucher?)))
            .collect();
        let toucher = |record: &Record| {
            record
                .toucher
                .or_else(|| siblings.get(&creator(record)?).copied())
        };
        let mut by_site: FxHashMap<Option<&Site>, Vec<&Record>> = FxHashMap::default();
        for record in segments.grown() {
            by_site
                .entry(site_of(self.names, toucher(record).or(creator(record))))
                .or_default()
                .push(record);
        }
        let mut contributions = Vec::new();
        for mut records in by_site.into_values() {
            let lives: Vec<_> = records
                .iter()
                .flat_map(|record| &record.lives)
                .copied()
                .collect();
            let rate = lives::net_rate(
                &lives,
                self.counted(&segments.readings),
                self.ledgers.started,
            );
            records.retain(|record| record.lives.iter().all(|life| life.died.is_none()));
            let shared = Some(self.shared_use(&records).into());
            for (record, rate) in spread(rate, &records, |record| {
                record
                    .lives
                    .iter()
                    .map(|life| life.weight)
                    .sum::<f64>()
                    .max(0.0)
            }) {
                let Some(segment) = &record.latest else {
                    continue;
                };
                let Some(pid) = record
                    .creator
                    .map(|(pid, _)| pid)
                    .or(segment.holders.first().copied())
                else {
                    continue;
                };
                let evidence = match (toucher(record), creator(record)) {
                    (Some(_), _) => Evidence::FirstTouch,
                    (None, Some(_)) => Evidence::Mapping,
                    (None, None) => Evidence::Counters,
                };
                let contribution = Contribution::new(
                    Kind::SharedMemory,
                    evidence,
                    pid,
                    toucher(record).or(creator(record)),
                    rate,
                );
                contributions.push(Contribution {
                    samples: record.samples,
                    block_bytes: Some(segment.bytes),
                    shared: shared.clone(),
                    ..contribution
                });
            }
        }
        contributions
    }

    fn shared_use(&self, records: &[&Record]) -> SharedUse {
        let segments = || records.iter().filter_map(|record| record.latest.as_ref());
        let creators = || records.iter().filter_map(|record| record.creator);
        let mut orphaned: Vec<_> = segments()
            .filter(|segment| segment.holders.is_empty())
            .filter_map(|s| s.path.clone())
            .collect();
        orphaned.sort();
        SharedUse {
            creator: creators()
                .find_map(|(_, stack)| site_of(self.names, stack))
                .cloned(),
            creator_pids: Vec::from_iter(creators().map(|(pid, _)| pid).collect::<BTreeSet<_>>()),
            holder_pids: Vec::from_iter(
                segments()
                    .flat_map(|segment| segment.holders.clone())
                    .collect::<BTreeSet<_>>(),
            ),
            segments: segments().count() as u64,
            descriptors: segments()
                .map(|segment| u64::from(segment.descriptors))
                .sum(),
            orphaned: orphaned.len() as u64,
            orphaned_paths: orphaned.into_iter().take(3).collect(),
        }
    }
}

fn pile_contributions(
    kind: Kind,
    evidence: Evidence,
    pile: &Pile,
    rate: f64,
    pid: impl Fn(&Task) -> Pid,
) -> impl Iterator<Item = Contribution> {
    let started_per_second = Some(pile.per_second);
    spread(rate, &pile.alive, |_| 1.0).map(move |(task, rate)| Contribution {
        started_per_second,
        ..Contribution::new(kind, evidence, pid(task), task.stack, rate)
    })
}

fn with_descendants(mut pids: BTreeSet<Pid>, accounting: &Accounting) -> BTreeSet<Pid> {
    for (pid, member) in &accounting.members {
        let mut ancestors = std::iter::successors(member.parent, |parent| {
            accounting.members.get(parent)?.parent
        })
        .take(64);
        if ancestors.any(|ancestor| pids.contains(&ancestor)) {
            pids.insert(*pid);
        }
    }
    pids
}
