//! Looks at which sampled pages and blocks are still there, and walks glibc's heaps.

use std::collections::HashMap;

use super::sampled::SampledSet;
use crate::analysis::investigation::Investigation;
use crate::analysis::policy::governor;
use crate::health::ReadFailure;
use crate::observation::{Answers, Fact, Malloc, PageState, Pid, Scheduling, Seconds};
use crate::target::glibc::{self, HeapWalker};
use crate::target::places::Surveyor;

pub fn answers(
    state: &Investigation,
    sampled: &SampledSet,
    pid: Pid,
    now: Seconds,
) -> Option<Answers> {
    let (process, memory) = sampled.readable(pid)?;
    memory.note_swap(state.usage.accounting.members.get(&pid)?.last.swap > 0);
    let block_state = |(address, size)| match state.ledgers.malloc_of(pid) {
        Malloc::Glibc => (address, glibc::block_state(memory, address, size)),
        _ => (address, memory.block_residency(address, size)),
    };
    let blocks = state
        .ledgers
        .blocks
        .questions(pid, now)
        .into_iter()
        .map(block_state)
        .collect();
    let questions = state.ledgers.pages.questions(pid);
    let states = memory
        .page_states(
            &questions
                .iter()
                .map(|question| question.address)
                .collect::<Vec<_>>(),
        )
        .ok()?;
    let (mut surveyor, mut pages) = (None, Vec::new());
    for (question, state) in questions.into_iter().zip(states) {
        // Most pages are where they were, which is no news.
        if !question.needs_place && matches!(state, PageState::Own | PageState::Inherited) {
            continue;
        }
        let surveyor = (question.needs_place && state != PageState::Absent).then(|| {
            surveyor
                .get_or_insert_with(|| Surveyor::new(process, memory).ok())
                .as_mut()
        });
        let place = surveyor
            .flatten()
            .and_then(|found| found.place(question.address, question.mapping_start));
        pages.push((question.address, state, place));
    }
    // A process that is just ending answers nothing, which is not the same as "gone".
    process
        .counters()
        .is_ok()
        .then_some(Answers { pid, pages, blocks })
}

#[derive(Default)]
pub struct HeapWalks(HashMap<Pid, HeapWalker>);

impl HeapWalks {
    pub fn walk(&mut self, state: &Investigation, sampled: &SampledSet, pid: Pid) -> Option<Fact> {
        let (process, memory) = sampled.readable(pid)?;
        let (heaps, asked) = (
            Surveyor::new(process, memory).ok()?.heaps(),
            state.ledgers.pages.heap_addresses(pid),
        );
        let walk = self
            .0
            .entry(pid)
            .or_default()
            .heap_walk(memory, heaps, &asked);
        process.counters().is_ok().then(|| Fact::HeapWalk {
            pid,
            walk: ReadFailure::HeapWalk.unless(walk),
        })
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}

/// Follows how much of the CPU time that it wants the last traced process gets.
#[derive(Default)]
pub struct CpuShare {
    last: Option<(Pid, Scheduling)>,
    share: Option<f64>,
}

impl CpuShare {
    pub fn read(&mut self, state: &Investigation, sampled: &SampledSet) -> Option<f64> {
        let traced = state.ledgers.blocks.windows.last().map(|window| window.pid);
        let pid = traced
            .filter(|pid| sampled.readable(*pid).is_some())
            .unwrap_or(state.usage.root);
        let times = sampled
            .readable(pid)
            .and_then(|(process, _)| process.scheduling().ok());
        match (
            std::mem::replace(&mut self.last, times.map(|times| (pid, times))),
            times,
        ) {
            (Some((last_pid, earlier)), Some(later)) if last_pid == pid => {
                let share = governor::cpu_share(&earlier, &later);
                self.share = Some(self.share.map_or(share, |earlier| (earlier + share) / 2.0));
            }
            (_, None) => self.share = self.share.or(Some(1.0)),
            _ => {}
        }
        self.share
    }
}
