//! Looks at which sampled pages and blocks are still there, and walks the heaps.

use super::{Investigation, with_memory};
use crate::analysis::evidence::ledgers::Malloc;
use crate::clock;
use crate::engine::processes::{ProcessTable, Tracked};
use crate::observation::{MIB, PageState, Pid, Seconds};
use crate::probes::Probes;
use crate::target::places::Surveyor;
use crate::target::{Memory, glibc};

const MAX_HEAPS_WALKED: usize = 4;

impl Investigation {
    pub(super) fn check(&mut self, processes: &ProcessTable, probes: &mut Probes) {
        let now = clock::now();
        self.ledgers.pages.checks.push(now);
        for pid in self.ledgers.profiles.keys().copied().collect::<Vec<_>>() {
            let Some((tracked, memory)) = with_memory(processes, pid, self.viewer) else { continue };
            memory.note_swap(tracked.counters.swap > 0);
            let block_state =
                if self.ledgers.malloc_of(pid) == Malloc::Glibc { glibc::block_state } else { Memory::block_residency };
            let blocks = self.ledgers.blocks.questions(pid, now).into_iter();
            let blocks: Vec<_> = blocks.map(|(address, size)| (address, block_state(memory, address, size))).collect();
            // A process that is just ending answers nothing, which is not the same as "gone".
            if self.check_pages(tracked, memory, now).is_none() || tracked.process.counters().is_err() {
                continue;
            }
            for (address, state) in blocks {
                if !self.ledgers.blocks.answer(pid, address, state, now) {
                    probes.forget_block(pid, (None, address));
                }
            }
        }
        if self.ledgers.pages.is_crowded() {
            self.governor.sample_fewer_pages();
            self.ledgers.pages.thin(self.governor.page_threshold);
        }
    }

    fn check_pages(&mut self, tracked: &Tracked, memory: &Memory, now: Seconds) -> Option<()> {
        let pid = tracked.process.pid();
        let questions = self.ledgers.pages.questions(pid);
        let states = memory.page_states(&questions.iter().map(|question| question.address).collect::<Vec<_>>()).ok()?;
        let mut surveyor = None;
        let answers = questions.into_iter().zip(states).map(|(question, state)| {
            let surveyor = (question.needs_place && state != PageState::Absent)
                .then(|| surveyor.get_or_insert_with(|| Surveyor::new(&tracked.process, memory).ok()).as_mut());
            (
                question.address,
                state,
                surveyor.flatten().and_then(|found| found.place(question.address, question.mapping_start)),
            )
        });
        self.ledgers.note_residency(pid, answers.collect(), now);
        Some(())
    }

    /// Of the root from the start, and of other processes once their heaps grow.
    pub(super) fn take_heap_walks(&mut self, root: Pid, processes: &ProcessTable) {
        let mut gains: Vec<_> =
            self.ledgers.heap_gains().into_iter().filter(|(_, bytes)| *bytes >= MIB as f64).collect();
        gains.sort_by(|a, b| b.1.total_cmp(&a.1));
        for pid in [root].into_iter().chain(gains.into_iter().map(|(pid, _)| pid)) {
            if self.walkers.len() < MAX_HEAPS_WALKED && self.ledgers.malloc_of(pid) == Malloc::Glibc {
                self.walkers.entry(pid).or_default();
            }
        }
        for (&pid, walker) in &mut self.walkers {
            let Some((tracked, memory)) = with_memory(processes, pid, self.viewer) else { continue };
            let Ok(surveyor) = Surveyor::new(&tracked.process, memory) else { continue };
            let heap_walk = walker.heap_walk(memory, surveyor.heaps(), &self.ledgers.pages.heap_addresses(pid));
            match heap_walk {
                _ if tracked.process.counters().is_err() => {}
                Some(heap_walk) => {
                    self.ledgers.pages.note_occupants(pid, &heap_walk.at);
                    self.ledgers.heap_walks.entry(pid).or_default().push(clock::now(), heap_walk);
                }
                None => self.failed_heap_walks += 1,
            }
        }
    }
}
