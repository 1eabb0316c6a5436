//! Divides the growth of glibc's heaps among stacks.
//!
//! The stack that first touched a heap page is often a temporary's, whose hole another block later
//! filled. So heap walks say which sizes of block (or free space) the growth went to, and windows say
//! who keeps blocks of each size. First touch is left with what windows did not see.

use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

use crate::analysis::contribution::{Contribution, Fragmentation, spread};
use crate::analysis::evidence::blocks::Survivor;
use crate::analysis::evidence::ledgers::Ledgers;
use crate::analysis::evidence::pages::Page;
use crate::analysis::site::{Names, site_of};
use crate::observation::{Occupant, Pid, Seconds};
use crate::report::{Evidence, HeapUse, Kind, Site};

/// Below this share of the growth, free space is the ordinary slack between live blocks, and no
/// line is blamed for it.
const SLACK: f64 = 0.3;
/// Up to this share, the kept blocks are as large as the holes beside them. Keeping them is then the
/// fault, and the holes are blamed on their lines, not on the temporaries that left them.
const FRAGMENTED: f64 = 0.67;
/// How many times their own estimate windows may claim of a size. This keeps one false survivor
/// from taking the blame for a leak that they missed.
const TRUST: f64 = 3.0;
const HEAP_WALK_NOISE: f64 = 0.03;
const TRUST_WITHOUT_HEAP_WALK: f64 = 1.5;

/// The heap growth of one process, or of like workers together.
pub struct HeapGrowth<'a> {
    pub ledgers: &'a Ledgers,
    pub rate: f64,
    pub pids: Vec<Pid>,
    /// The sampled pages that are still resident.
    pub pages: Vec<&'a Page>,
    pub survivors: Vec<&'a Survivor>,
}

impl HeapGrowth<'_> {
    pub fn apportion(&self, names: &Names) -> Vec<Contribution> {
        let Some((shares, heap)) = self.shares() else {
            return self.apportion_blocks(
                self.rate,
                &self.survivors,
                &self.pages,
                TRUST_WITHOUT_HEAP_WALK,
            );
        };
        let mut contributions = Vec::new();
        for (occupant, share) in shares {
            let mut pages: Vec<_> = self
                .pages
                .iter()
                .copied()
                .filter(|page| page.occupant == Some(occupant))
                .collect();
            if pages.is_empty() {
                pages.clone_from(&self.pages);
            }
            match occupant {
                Occupant::Block(class) => {
                    let survivors: Vec<_> = self
                        .survivors
                        .iter()
                        .copied()
                        .filter(|survivor| survivor.class == class)
                        .collect();
                    // Temporaries that a heap walk happens to catch make up such a share.
                    if survivors.is_empty() && share < HEAP_WALK_NOISE && !self.survivors.is_empty()
                    {
                        continue;
                    }
                    let sized = |contribution: Contribution| Contribution {
                        block_bytes: contribution.block_bytes.or(Some(class.0)),
                        ..contribution
                    };
                    contributions.extend(
                        self.apportion_blocks(self.rate * share, &survivors, &pages, TRUST)
                            .into_iter()
                            .map(sized),
                    );
                }
                Occupant::Free if share < SLACK => {
                    contributions.extend(self.pids.first().map(|pid| Contribution {
                        samples: 0,
                        fragmentation: Some(Fragmentation {
                            heap,
                            pinned_by: None,
                            temporary_bytes: None,
                        }),
                        ..Contribution::new(
                            Kind::Fragmentation,
                            Evidence::Counters,
                            *pid,
                            None,
                            self.rate * share,
                        )
                    }))
                }
                Occupant::Free if share < FRAGMENTED => {
                    let fragmentation = Some(Fragmentation {
                        heap,
                        pinned_by: None,
                        temporary_bytes: None,
                    });
                    let gaps = spread(self.rate * share, &contributions, |kept: &Contribution| {
                        kept.rate
                    })
                    .map(|(kept, rate)| Contribution {
                        fragmentation: fragmentation.clone(),
                        ..Contribution::new(
                            Kind::Fragmentation,
                            Evidence::Counters,
                            kept.pid,
                            kept.stack,
                            rate,
                        )
                    });
                    contributions.extend(gaps.collect::<Vec<_>>());
                }
                Occupant::Free => {
                    let fragmentation = Some(self.fragmentation(heap, names));
                    let holes = self.by_first_touch(Kind::Fragmentation, self.rate * share, &pages);
                    contributions.extend(holes.map(|contribution| Contribution {
                        fragmentation: fragmentation.clone(),
                        ..contribution
                    }));
                }
            }
        }
        contributions
    }

    /// Each occupant's share of the growth, if the heap walks saw enough of it.
    fn shares(&self) -> Option<(Vec<(Occupant, f64)>, HeapUse)> {
        let logs: Vec<_> = self
            .pids
            .iter()
            .filter_map(|pid| self.ledgers.heap_walks.get(pid))
            .collect();
        let mut rates: BTreeMap<Occupant, f64> = BTreeMap::new();
        for (occupant, rate) in logs.iter().filter_map(|log| log.rates()).flatten() {
            *rates.entry(occupant).or_default() += rate;
        }
        let total: f64 = rates.values().sum();
        if total <= 0.25 * self.rate * logs.len().max(1) as f64 / self.pids.len() as f64 {
            return None;
        }
        let free_rate = rates.remove(&Occupant::Free).unwrap_or(0.0);
        let free = (free_rate / total).clamp(0.0, 1.0);
        rates.retain(|_, rate| *rate > total / 1000.0);
        let live: f64 = rates.values().sum();
        let mut shares: Vec<_> = rates
            .into_iter()
            .map(|(occupant, rate)| (occupant, (1.0 - free) * rate / live))
            .collect();
        shares.extend((free > 0.0).then_some((Occupant::Free, free)));

        let latest = || logs.iter().filter_map(|log| log.latest()).flatten();
        let heap = HeapUse {
            live_bytes: latest()
                .filter(|(occupant, _)| **occupant != Occupant::Free)
                .map(|(_, tally)| tally.resident_bytes)
                .sum(),
            resident_bytes: latest().map(|(_, tally)| tally.resident_bytes).sum(),
            live_bytes_per_second: (total - free_rate) as i64,
            resident_bytes_per_second: total as i64,
        };
        Some((shares, heap))
    }

    /// The share of the growth that happened while windows recorded. A window slows the job, so its
    /// length is used only if it saw too little growth to go by.
    fn coverage(&self) -> f64 {
        let windows = || {
            self.ledgers
                .blocks
                .windows
                .iter()
                .filter(|window| self.pids.contains(&window.pid))
        };
        let is_inside = |page: &&&Page| {
            windows()
                .any(|w| w.pid == page.pid && (w.opened..w.recorded_until).contains(&page.born))
        };
        match self.pages.iter().filter(is_inside).count() {
            inside @ 8.. => inside as f64 / self.pages.len() as f64,
            _ => {
                let work = windows().map(|w| {
                    (w.recorded_until - w.opened - w.recording_stall)
                        .max((w.recorded_until - w.opened) / 50.0)
                });
                work.sum::<f64>() / (self.seconds() * self.pids.len() as f64)
            }
        }
    }

    fn seconds(&self) -> Seconds {
        self.ledgers
            .pages
            .checks
            .last()
            .map_or(0.0, |end| end - self.ledgers.started)
    }

    fn apportion_blocks(
        &self,
        rate: f64,
        survivors: &[&Survivor],
        pages: &[&Page],
        trust: f64,
    ) -> Vec<Contribution> {
        let seen: f64 = survivors.iter().map(|survivor| survivor.bytes).sum();
        let claimed = if seen > 0.0 {
            rate.min(trust * seen / self.coverage() / self.seconds())
        } else {
            0.0
        };
        let traced =
            spread(claimed, survivors, |survivor| survivor.bytes).map(|(survivor, rate)| {
                Contribution {
                    blocks_per_second: Some(rate * survivor.blocks / survivor.bytes),
                    block_bytes: Some(survivor.requested_bytes),
                    ..Contribution::new(
                        Kind::Heap,
                        Evidence::Malloc,
                        survivor.pid,
                        Some(survivor.stack),
                        rate,
                    )
                }
            });
        traced
            .chain(self.by_first_touch(Kind::Heap, rate - claimed, pages))
            .collect()
    }

    fn by_first_touch(
        &self,
        kind: Kind,
        rate: f64,
        pages: &[&Page],
    ) -> impl Iterator<Item = Contribution> {
        let shares = spread(rate, pages, |page| self.ledgers.pages.life(page).weight);
        shares.map(move |(page, rate)| {
            Contribution::new(kind, Evidence::FirstTouch, page.pid, page.toucher, rate)
        })
    }

    fn fragmentation(&self, heap: HeapUse, names: &Names) -> Fragmentation {
        let mut by_site: FxHashMap<&Site, (f64, f64)> = FxHashMap::default();
        for survivor in &self.survivors {
            if let Some(site) = site_of(names, Some(survivor.stack)) {
                let (pinned, blocks) = by_site.entry(site).or_default();
                (*pinned, *blocks) = (*pinned + survivor.trapped_bytes, *blocks + survivor.blocks);
            }
        }
        let pinned_by = by_site
            .into_iter()
            .max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        Fragmentation {
            heap,
            pinned_by: pinned_by.map(|(site, _)| site.clone()),
            temporary_bytes: self.ledgers.blocks.typical_temporary(),
        }
    }
}
