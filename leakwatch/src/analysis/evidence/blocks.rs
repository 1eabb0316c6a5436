//! The ledger of malloc blocks sampled in windows, and which of them count as kept.

use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::lives::turnover;
use crate::analysis::site::Names;
use crate::observation::{BlockState, Pid, Seconds, SizeClass, StackId, WindowOutcome};

const MAX_FINISHED: usize = 150_000;
const MAX_QUESTIONS: usize = 4000;

#[derive(Clone, Debug)]
struct Block {
    pid: Pid,
    stack: StackId,
    size: u64,
    /// How many blocks it stands for.
    count: f64,
    born: Seconds,
    died: Option<Seconds>,
    /// When its chunk header last agreed that it is in use, and what that said.
    confirmed: Option<(Seconds, u64)>,
    free_neighbour_bytes: u64,
}

/// Blocks that one stack allocated inside windows and is taken to keep.
#[derive(Clone, Debug)]
pub struct Survivor {
    pub pid: Pid,
    pub stack: StackId,
    pub class: SizeClass,
    pub requested_bytes: u64,
    /// With malloc's own overhead.
    pub bytes: f64,
    pub blocks: f64,
    pub trapped_bytes: f64,
}

#[derive(Default)]
pub struct BlockLedger {
    alive: BTreeMap<(Pid, u64), Block>,
    finished: VecDeque<Block>,
    pub windows: Vec<WindowOutcome>,
}

impl BlockLedger {
    pub fn allocate(
        &mut self,
        pid: Pid,
        address: u64,
        size: u64,
        weight: u64,
        stack: StackId,
        born: Seconds,
    ) {
        self.free(pid, address, born);
        let count = weight as f64 / size.max(1) as f64;
        self.alive.insert(
            (pid, address),
            Block {
                pid,
                stack,
                size,
                count,
                born,
                died: None,
                confirmed: None,
                free_neighbour_bytes: 0,
            },
        );
    }

    pub fn free(&mut self, pid: Pid, address: u64, time: Seconds) {
        if let Some(block) = self.alive.remove(&(pid, address)) {
            self.finish(Block {
                died: Some(time),
                ..block
            });
        }
    }

    fn finish(&mut self, block: Block) {
        if self.finished.len() == MAX_FINISHED {
            self.finished.pop_front();
        }
        self.finished.push_back(block);
    }

    /// Returns the addresses that need no more following. Their blocks were kept to the end.
    pub fn end_process(&mut self, pid: Pid) -> Vec<u64> {
        let (keys, blocks): (Vec<_>, Vec<_>) = self
            .alive
            .extract_if((pid, 0)..=(pid, u64::MAX), |_, _| true)
            .unzip();
        blocks.into_iter().for_each(|block| self.finish(block));
        keys.into_iter().map(|(_, address)| address).collect()
    }

    pub fn rewind(&mut self, moment: Seconds) {
        self.alive.retain(|_, block| block.born <= moment);
        self.finished.retain(|block| block.born <= moment);
        self.finished
            .iter_mut()
            .for_each(|block| block.died = block.died.filter(|died| *died <= moment));
    }

    /// The addresses, sizes and stacks of the process's live blocks that were born `before` then, and
    /// whose headers have been seen since.
    pub fn confirmed_in(
        &self,
        pid: Pid,
        before: Seconds,
    ) -> impl Iterator<Item = (u64, u64, StackId)> {
        let blocks = self.alive.range((pid, 0)..=(pid, u64::MAX));
        let confirmed =
            blocks.filter(move |(_, block)| block.born < before && block.confirmed.is_some());
        confirmed.map(|((_, address), block)| (*address, block.size, block.stack))
    }

    pub fn is_crowded(&self) -> bool {
        self.alive.len() > leakwatch_common::MAX_TRACKED_BLOCKS as usize / 2
    }

    /// Address and size of the blocks whose headers are worth another look: the older a block, the
    /// less often.
    pub fn questions(&self, pid: Pid, now: Seconds) -> Vec<(u64, u64)> {
        let is_due = |block: &Block| {
            block
                .confirmed
                .is_none_or(|(last, _)| now - last >= (last - block.born) / 2.0)
        };
        let due = self
            .alive
            .range((pid, 0)..=(pid, u64::MAX))
            .filter(|(_, block)| is_due(block));
        due.map(|((_, address), block)| (*address, block.size))
            .take(MAX_QUESTIONS)
            .collect()
    }

    /// Returns whether the block is still followed.
    pub fn answer(&mut self, pid: Pid, address: u64, state: BlockState, now: Seconds) -> bool {
        match (state, self.alive.get_mut(&(pid, address))) {
            (
                BlockState::InUse {
                    chunk_bytes,
                    free_neighbour_bytes,
                },
                Some(block),
            ) => {
                (block.confirmed, block.free_neighbour_bytes) =
                    (Some((now, chunk_bytes)), free_neighbour_bytes);
                return true;
            }
            (BlockState::Mapped, _) => drop(self.alive.remove(&(pid, address))),
            _ => self.free(pid, address, now),
        }
        false
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackId> {
        let all = || self.alive.values().chain(&self.finished);
        let classes: BTreeSet<_> = all()
            .filter(|block| block.died.is_none())
            .map(|block| SizeClass::of(block.size))
            .collect();
        all()
            .filter(move |block| classes.contains(&SizeClass::of(block.size)))
            .map(|block| block.stack)
    }

    /// The size of block that most of the freed bytes were in.
    pub fn typical_temporary(&self) -> Option<u64> {
        let mut by_size: BTreeMap<u64, f64> = BTreeMap::new();
        for block in self.finished.iter().filter(|block| block.died.is_some()) {
            *by_size.entry(SizeClass::of(block.size).0).or_default() +=
                block.count * block.size as f64;
        }
        by_size
            .into_iter()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(size, _)| size)
    }

    /// Until when the block's free would have been seen at once.
    fn watched_until(&self, block: &Block) -> Seconds {
        let window = self
            .windows
            .partition_point(|window| window.opened <= block.born)
            .checked_sub(1);
        window.map_or(block.born, |index| {
            self.windows[index].closed.max(block.born)
        })
    }

    /// Blocks of one size from one line are judged together, by the fate of those among them that
    /// were watched for long enough.
    pub fn survivors(&self, names: &Names, since: Seconds, now: Seconds) -> Vec<Survivor> {
        let mut groups: FxHashMap<_, Vec<&Block>> = FxHashMap::default();
        for block in self
            .alive
            .values()
            .chain(&self.finished)
            .filter(|block| block.born >= since)
        {
            if let Some(stack) = names.get(&block.stack) {
                groups
                    .entry((&stack.site, SizeClass::of(block.size)))
                    .or_default()
                    .push(block);
            }
        }
        let survivor = |(block, blocks): (&Block, f64)| {
            let (_, chunk_bytes) = block.confirmed?;
            Some(Survivor {
                pid: block.pid,
                stack: block.stack,
                class: SizeClass::of(chunk_bytes),
                requested_bytes: block.size,
                bytes: blocks * chunk_bytes as f64,
                blocks,
                trapped_bytes: blocks * block.free_neighbour_bytes as f64,
            })
        };
        groups
            .values()
            .flat_map(|group| self.kept(group, now))
            .filter_map(survivor)
            .collect()
    }

    /// The group's true survivors, each with the number of blocks that it stands for.
    fn kept<'a>(&self, group: &[&'a Block], now: Seconds) -> Vec<(&'a Block, f64)> {
        let total = |blocks: &mut dyn Iterator<Item = &&Block>| {
            blocks.map(|block| block.count).sum::<f64>()
        };
        let died_unwatched = |block: &Block| {
            block
                .died
                .is_some_and(|died| died > self.watched_until(block))
        };
        let surviving = total(&mut group.iter().filter(|block| block.died.is_none()));
        let horizon = |unwatched: bool| {
            let deaths = group
                .iter()
                .filter(|block| died_unwatched(block) == unwatched);
            turnover(
                deaths
                    .filter_map(|block| Some((block.died? - block.born, block.count)))
                    .collect(),
                surviving,
            )
        };
        let (short, long) = (horizon(false), horizon(true));
        let is_tested = |block: &&&Block| {
            self.watched_until(block) - block.born >= short && now - block.born >= long
        };
        let tested: Vec<&Block> = group.iter().filter(is_tested).copied().collect();
        let kept: Vec<&Block> = tested
            .iter()
            .filter(|block| block.died.is_none() && block.confirmed.is_some())
            .copied()
            .collect();
        // Where many died between windows, the rest probably did too, and others took their place.
        let (alive, late) = (
            total(&mut kept.iter()),
            total(&mut tested.iter().filter(|block| died_unwatched(block))),
        );
        let scale = total(&mut group.iter()) / total(&mut tested.iter()) * alive / (alive + late);
        kept.into_iter()
            .map(|block| (block, block.count * scale))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::site::NamedStack;

    /// Blocks kept out of 100 that one line allocates during the first second of a 1.5 s window.
    fn kept(
        lifetime: impl Fn(u64) -> Option<Seconds>,
        is_seen_to_die: impl Fn(u64) -> bool,
    ) -> f64 {
        let mut ledger = BlockLedger::default();
        let window = WindowOutcome {
            pid: 1,
            opened: 0.0,
            recorded_until: 1.0,
            closed: 1.5,
            recording_stall: 0.0,
            stall: 0.0,
            allocations: [0; 32],
        };
        ledger.windows.push(window);
        for number in 0..100 {
            let born = number as f64 / 100.0;
            ledger.allocate(1, number, 64, 64, StackId(0), born);
            match lifetime(number).map(|lifetime| born + lifetime) {
                Some(died) if died < 1.5 || is_seen_to_die(number) => ledger.free(1, number, died),
                _ => assert!(ledger.answer(
                    1,
                    number,
                    BlockState::InUse {
                        chunk_bytes: 80,
                        free_neighbour_bytes: 0
                    },
                    20.0
                )),
            }
        }
        let names = Names::from_iter([(StackId(0), NamedStack::new(Vec::new(), false))]);
        ledger
            .survivors(&names, 0.0, 20.0)
            .iter()
            .map(|survivor| survivor.blocks)
            .sum()
    }

    #[test]
    fn a_leak_counts_in_full_and_a_rare_one_in_part() {
        assert_eq!(kept(|_| None, |_| true), 100.0);
        assert_eq!(
            kept(|number| (number % 10 != 0).then_some(0.01), |_| true),
            10.0
        );
    }

    #[test]
    fn temporaries_that_outlive_the_window_are_not_kept() {
        assert!(
            kept(|_| Some(0.8), |_| false) < 2.0,
            "their elders were seen to die"
        );
        assert!(
            kept(|_| Some(5.0), |number| number % 10 != 0) <= 1.0,
            "most were found gone later"
        );
    }
}
