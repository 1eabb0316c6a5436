//! A seeded training loop on a crowded host, of which the probes see a few steps at a time.

use std::collections::VecDeque;

use fastrand::Rng;

use super::*;
use crate::observation::MIB;

const STEP: Seconds = 0.1;
const OBSERVED: Seconds = 15.0;
const ACTIVATIONS: u64 = 40;
const PREFETCHED: usize = 3;

/// Each is a site. What is kept grows by 2 MiB a step, and so does the buffer that is replaced by a larger one.
#[derive(Clone, Copy)]
enum Line {
    Activation,
    Batch,
    Kept,
    Buffer,
}

struct Run {
    random: Rng,
    ledger: DeviceLedger,
    now: Seconds,
    /// The period in progress, or the next.
    period: Range<Seconds>,
    period_lengths: Range<Seconds>,
    /// One batch in this many is sampled.
    thinning: u64,
}

impl Run {
    /// Lets a call's time pass, and now and then the time that other jobs take. Returns whether the probes see it.
    fn call(&mut self) -> bool {
        self.now += 0.0003
            + if self.random.u32(..300) == 0 {
                self.random.f64() * 0.25
            } else {
                0.0
            };
        while self.now >= self.period.end && self.period.start < OBSERVED {
            let (opened, time) = (self.period.start, self.period.end);
            let reading = GpuProbeReading {
                pid: 1,
                session: opened.to_bits(),
                opened,
                time,
                ..Default::default()
            };
            self.ledger.note_reading(&reading, 0.0);
            let start = time + 3.0 + self.random.f64();
            let Range {
                start: shortest,
                end: longest,
            } = self.period_lengths;
            self.period =
                start..OBSERVED.min(start + shortest + self.random.f64() * (longest - shortest));
        }
        self.period.contains(&self.now)
    }

    fn free(&mut self, address: u64) {
        if self.call() {
            self.ledger.observe(
                1,
                DeviceActivity::Free {
                    space: Space::Tensor,
                    address,
                },
                None,
                self.now,
            );
        }
    }

    fn allocate(&mut self, line: Line, address: u64, size: u64) {
        // As in the kernel, a block whose address is used again is found to be gone.
        self.free(address);
        let one_in = match line {
            Line::Activation => 8,
            Line::Batch => self.thinning,
            Line::Kept | Line::Buffer => 1,
        };
        if self.period.contains(&self.now) && self.random.u64(..one_in) == 0 {
            let block = DeviceActivity::Allocate {
                space: Space::Tensor,
                address,
                size,
                weight: size * one_in,
            };
            self.ledger
                .observe(1, block, Some(StackId(line as u32)), self.now);
        }
    }
}

/// Each line's rate in MiB a second.
fn rates(seed: u64, period_lengths: Range<Seconds>, thinning: u64) -> [f64; 4] {
    let mut random = Rng::with_seed(seed);
    let opened = 1.0 + random.f64();
    let period = opened..OBSERVED.min(opened + period_lengths.end);
    let mut run = Run {
        random,
        ledger: DeviceLedger::default(),
        now: 0.0,
        period,
        period_lengths,
        thinning,
    };
    let mut queue = VecDeque::new();
    for step in (0..).take_while(|step| (*step as f64) * STEP < OBSERVED + 1.0) {
        run.now = run.now.max(step as f64 * STEP);
        for layer in 0..ACTIVATIONS {
            run.allocate(Line::Activation, layer, 64 * MIB);
        }
        queue.push_back(100 + step % (PREFETCHED as u64 + 1));
        run.allocate(Line::Batch, queue[queue.len() - 1], 32 * MIB);
        run.allocate(Line::Kept, 1000 + step, 2 * MIB);
        run.allocate(Line::Buffer, 200 + step % 2, (100 + 2 * step) * MIB);
        run.free(200 + (step + 1) % 2);
        for address in (0..ACTIVATIONS).chain(queue.drain(..queue.len().saturating_sub(PREFETCHED)))
        {
            run.free(address);
        }
    }
    [Line::Activation, Line::Batch, Line::Kept, Line::Buffer].map(|line| {
        let blocks: Vec<_> = run
            .ledger
            .all()
            .filter(|block| block.stack == Some(StackId(line as u32)))
            .collect();
        run.ledger.net_rate(1, &blocks, 0.0) / MIB as f64
    })
}

const RUNS: u64 = 200;

#[test]
fn neither_a_bounded_queue_nor_activations_are_blamed_however_thinly_they_are_seen() {
    for (period_lengths, thinning) in [
        (1.0..2.0, 1),
        (1.0..2.0, 4),
        (1.0..2.0, 20),
        (0.4..1.0, 1),
        (14.0..14.1, 4),
    ] {
        for seed in 0..RUNS {
            let [activations, batches, kept, _] = rates(seed, period_lengths.clone(), thinning);
            assert_eq!(
                [activations, batches],
                [0.0; 2],
                "{period_lengths:?}, 1 in {thinning}, seed {seed}"
            );
            assert!(kept > 10.0, "{period_lengths:?}, seed {seed}: {kept}");
        }
    }
}

#[test]
fn rates_hold_in_periods_of_a_second_or_two() {
    let mut buffer_rates = Vec::new();
    for seed in 0..RUNS {
        let [_, _, kept, buffer] = rates(seed, 1.0..2.0, 1);
        assert!((14.0..26.0).contains(&kept), "seed {seed}: {kept}");
        buffer_rates.push(buffer);
    }
    let near = buffer_rates
        .iter()
        .filter(|rate| (14.0..26.0).contains(*rate))
        .count();
    assert!(near as u64 >= RUNS * 8 / 10, "{buffer_rates:?}");
}
