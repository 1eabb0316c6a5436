use std::collections::BTreeMap;

use super::*;
use crate::observation::MIB;

/// One process, which fills 10 MiB between two ticks.
struct Job {
    ledger: PeakLedger,
    level: u64,
    now: Seconds,
    next_address: u64,
}

impl Job {
    fn new() -> Self {
        let (mut ledger, level) = (PeakLedger::default(), 100 * MIB);
        ledger.join(
            1,
            false,
            &Counters {
                anonymous: level,
                ..Counters::default()
            },
        );
        ledger.note_total(0.0, level, 0);
        Self {
            ledger,
            level,
            now: 0.0,
            next_address: 1 << 40,
        }
    }

    fn note(&mut self, level: Level) {
        self.now += 0.01;
        self.ledger.note_level(
            self.now,
            &Level {
                pid: 1,
                private: self.level,
                ..level
            },
        );
    }

    fn fill(&mut self, line: u32, mib: u64) -> std::ops::Range<u64> {
        let block = self.next_address..self.next_address + mib * MIB;
        self.next_address = block.end;
        for _ in 0..mib / 10 {
            self.level += 10 * MIB;
            self.note(Level {
                filled: Some(block.clone()),
                stack: Some(StackId(line)),
                ..Level::default()
            });
        }
        block
    }

    fn free(&mut self, block: std::ops::Range<u64>) {
        // A reading of the counters can catch it half done.
        let half = (block.end - block.start) / 2;
        self.level -= half;
        self.note(Level::default());
        self.level -= half;
        self.note(Level {
            unmapped: Some(block),
            ..Level::default()
        });
    }

    fn mib_by_line(&self) -> Vec<(u32, u64)> {
        let mut lines = BTreeMap::new();
        for share in self.ledger.climb().shares {
            *lines.entry(share.stack.0).or_insert(0) += share.bytes / MIB;
        }
        lines.into_iter().collect()
    }
}

#[test]
fn what_was_freed_on_the_way_is_left_out_whatever_its_place_in_the_order() {
    let mut job = Job::new();
    let raw = job.fill(1, 500);
    let kept = [job.fill(2, 100), job.fill(3, 400)];
    job.free(raw);
    let last = job.fill(4, 700);
    for block in kept.into_iter().chain([last]) {
        job.free(block);
    }
    job.fill(5, 300);
    assert_eq!(job.mib_by_line(), [(2, 100), (3, 400), (4, 700)]);
    let top = job.ledger.top().unwrap();
    assert_eq!((top.bytes, top.left.is_some()), (1300 * MIB, true));
}

#[test]
fn the_climb_begins_where_the_job_was_last_level() {
    let mut job = Job::new();
    job.fill(1, 3000);
    for _ in 0..100 {
        job.now += 1.0;
        let batch = job.fill(2, 50);
        job.free(batch);
    }
    job.fill(3, 600);
    assert_eq!(job.mib_by_line(), [(3, 600)]);
    assert!(job.ledger.climb().level_for > 100.0);
}

#[test]
fn bytes_that_a_temporarys_stack_stood_for_go_to_those_that_stay() {
    let mut job = Job::new();
    for step in 0..100 {
        if step % 5 == 0 {
            job.fill(1, 10);
        } else {
            job.level += 10 * MIB;
        }
        let temporary = job.fill(2, 40);
        job.free(temporary);
    }
    assert_eq!(
        job.mib_by_line(),
        [(1, 990), (2, 40)],
        "the last temporary is there at the top"
    );
}

#[test]
fn a_pools_thread_works_for_the_line_that_runs_beside_it() {
    let mut job = Job::new();
    for tick in 0..40 {
        job.level += 10 * MIB;
        let is_helpers = tick % 8 != 0;
        job.note(Level {
            stack: Some(StackId(is_helpers.into())),
            is_helpers,
            ..Level::default()
        });
    }
    assert_eq!(job.mib_by_line(), [(0, 400)]);
}

#[test]
fn a_rise_that_no_stack_saw_is_not_put_down_to_a_neighbour() {
    let mut job = Job::new();
    job.fill(1, 10);
    job.level += 5000 * MIB;
    job.note(Level::default());
    assert_eq!(
        (job.mib_by_line(), job.ledger.climb().bytes),
        (vec![(1, 266)], 5010 * MIB)
    );
}

#[test]
fn a_long_climb_takes_bounded_memory_and_keeps_its_shares() {
    let mut job = Job::new();
    for step in 0..40_000 {
        job.fill(1 + u32::from(step >= 30_000), 10);
    }
    assert!(job.ledger.live_stacks().count() <= 512);
    let [(1, first), (2, second)] = job.mib_by_line()[..] else {
        panic!()
    };
    assert!(
        first + second == 400_000 && second.abs_diff(100_000) < 2000,
        "{second}"
    );
}

#[test]
fn stacks_that_a_reading_of_the_counters_has_overtaken_still_count() {
    let mut job = Job::new();
    job.fill(1, 100);
    job.ledger.note_counters(
        job.now + 1.0,
        1,
        &Counters {
            anonymous: 500 * MIB,
            ..Counters::default()
        },
    );
    job.ledger.note_total(job.now + 1.0, 500 * MIB, 0);
    let late = job.fill(2, 300);
    job.free(late);
    let [(1, first), (2, second)] = job.mib_by_line()[..] else {
        panic!("{:?}", job.mib_by_line())
    };
    assert!(first >= 100 && second >= 290, "{first} {second}");
    assert_eq!(job.ledger.top().unwrap().bytes, 500 * MIB);
}

#[test]
fn a_fork_adds_only_what_it_gains() {
    let mut job = Job::new();
    job.ledger.join(
        2,
        true,
        &Counters {
            anonymous: 100 * MIB,
            ..Counters::default()
        },
    );
    job.ledger.note_level(
        1.0,
        &Level {
            pid: 2,
            private: 150 * MIB,
            stack: Some(StackId(7)),
            ..Level::default()
        },
    );
    job.ledger.leave(2);
    assert_eq!(
        (job.ledger.top().unwrap().bytes, job.ledger.held()),
        (150 * MIB, 100 * MIB)
    );
    assert_eq!(job.mib_by_line(), [(7, 50)]);
}
