//! Holds a job's slowdown to its budget: credit accrues as the job runs, and everything that stalls
//! the job is paid from it. Windows, by far the dearest, get what the rest leaves over.

use leakwatch_common::SIZE_OCTAVES;

use crate::analysis::evidence::pages::FIRST_PAGE_THRESHOLD;
use crate::observation::{Phase, STACK_COST, Scheduling, Seconds, WindowOutcome, WindowPlan};
use crate::report::Overhead;

const BARE_EVENT_COST: Seconds = 0.4e-6;
/// What the page probes add to each fault, sampled or not.
const FAULT_COST: Seconds = 0.25e-6;

/// Of the budget. Some is held back because costs are estimates.
#[derive(Clone, Copy)]
struct Shares {
    spendable: f64,
    page_samples: f64,
}

const WITH_DEADLINE: Shares = Shares {
    spendable: 0.8,
    page_samples: 0.25,
};
/// Minutes of samples make up for their being fewer.
const OPEN_ENDED: Shares = Shares {
    spendable: 0.7,
    page_samples: 0.15,
};
/// A window that costs more than can be saved up runs into debt.
const MAX_CREDIT: Seconds = 2.0;
/// Further shares of the budget.
const OTHER_STACKS: f64 = 0.1;
const GPU_PROBES: f64 = 0.4;
pub const EACH_CHORE: f64 = 0.15;

const LOWEST_PAGE_THRESHOLD: u32 = 1 << 12;

/// The stall of one window: enough for a few steps of a loop that does nothing but allocate.
const WINDOW_STALL: std::ops::Range<Seconds> = 0.08..0.16;
/// The credit with which the device probes are attached, and the most that they may save up.
const GPU_PROBE_CREDIT: std::ops::Range<Seconds> = 0.08..0.3;
const RECORDING_SHARE: f64 = 0.55;
/// With no deadline, a first window is lent only if the budget repays it in this time.
const LONGEST_LOAN: Seconds = 30.0;
const MAX_RECORDING: Seconds = 2.0;
const MAX_FOLLOWING: Seconds = 1.0;
const FIRST_INTERVAL_BYTES: u32 = 4096;

/// Lets bursts through, and says when a cost has outrun its share for too long.
struct Bucket {
    level: Seconds,
    share: f64,
}

impl Bucket {
    const CAPACITY: Seconds = 0.05;

    fn new(share: f64) -> Self {
        Self {
            level: Self::CAPACITY,
            share,
        }
    }

    fn overdraws(&mut self, cost: Seconds) -> bool {
        self.level -= cost;
        let overdrawn = self.level < 0.0;
        if overdrawn {
            self.level = Self::CAPACITY / 10.0;
        }
        overdrawn
    }
}

pub struct Governor {
    budget: f64,
    spendable: f64,
    deadline: Option<Seconds>,
    now: Seconds,
    credit: Seconds,
    /// Credit granted up front, which the last seconds before the deadline pay back.
    advance: Seconds,
    spent: Seconds,
    job_time: Seconds,
    cpu_share: f64,
    pages: Bucket,
    stacks: Bucket,
    /// Below 1, windows and the pauses between them are shorter.
    pub window_scale: f64,
    pub page_threshold: u32,
    pub stack_chance: u32,
    interval_bytes: [u32; SIZE_OCTAVES],
    next_stall: Seconds,
    not_before: Seconds,
    /// By then it shows whose heap grows.
    lends_from: Seconds,
    windows: u32,
    gpu_probes_credit: Seconds,
    pub gpu_probes_ran_dry: bool,
    random: fastrand::Rng,
}

impl Governor {
    pub fn new(budget: f64, now: Seconds, deadline: Option<Seconds>, seed: u64) -> Self {
        let shares = if deadline.is_some() {
            WITH_DEADLINE
        } else {
            OPEN_ENDED
        };
        let mut governor = Self {
            budget,
            spendable: budget * shares.spendable,
            deadline,
            now,
            credit: 0.0,
            advance: deadline.map_or(0.0, |deadline| ((deadline - now) / 5.0).min(3.0)),
            spent: 0.0,
            job_time: 0.0,
            cpu_share: 1.0,
            pages: Bucket::new(shares.page_samples),
            stacks: Bucket::new(OTHER_STACKS),
            window_scale: 1.0,
            page_threshold: FIRST_PAGE_THRESHOLD,
            stack_chance: u32::MAX,
            interval_bytes: [FIRST_INTERVAL_BYTES; SIZE_OCTAVES],
            next_stall: 0.0,
            not_before: now,
            lends_from: now + if deadline.is_some() { 2.0 } else { 3.0 },
            windows: 0,
            gpu_probes_credit: deadline.map_or(GPU_PROBE_CREDIT.start, |deadline| {
                GPU_PROBE_CREDIT
                    .start
                    .min((deadline - now) * budget * GPU_PROBES / 2.0)
            }),
            gpu_probes_ran_dry: false,
            random: fastrand::Rng::with_seed(seed),
        };
        governor.schedule_window();
        governor
    }

    pub fn now(&self) -> Seconds {
        self.now
    }

    /// `cpu_share` is how much of the CPU time that it wanted the job got. A job that gets half
    /// feels each stall twice as much.
    pub fn advance_to(&mut self, now: Seconds, cpu_share: f64) {
        let horizon = |time: Seconds| {
            self.deadline
                .map_or(time, |deadline| (time + self.advance).min(deadline))
        };
        let earning = if self.job_time == 0.0 {
            horizon(now) - self.now
        } else {
            horizon(now) - horizon(self.now)
        };
        let job_time = (now - self.now) * cpu_share;
        self.credit = (self.credit + earning * cpu_share * self.spendable).min(MAX_CREDIT);
        for bucket in [&mut self.pages, &mut self.stacks] {
            bucket.level =
                (bucket.level + job_time * self.budget * bucket.share).min(Bucket::CAPACITY);
        }
        self.gpu_probes_credit = (self.gpu_probes_credit + job_time * self.budget * GPU_PROBES)
            .min(GPU_PROBE_CREDIT.end);
        if self.stacks.level == Bucket::CAPACITY && self.stack_chance < u32::MAX {
            (self.stack_chance, self.stacks.level) =
                (self.stack_chance.saturating_mul(2), Bucket::CAPACITY / 2.0);
        }
        (self.job_time, self.now, self.cpu_share) = (self.job_time + job_time, now, cpu_share);
    }

    /// For time on the wall clock, of which the job would have run only its share.
    pub fn charge_blocking(&mut self, seconds: Seconds) {
        self.charge(seconds * self.cpu_share);
    }

    pub fn charge(&mut self, stall: Seconds) {
        self.credit -= stall;
        self.spent += stall;
    }

    pub fn charge_page_sample(&mut self, rank: u32) {
        self.charge(STACK_COST);
        if rank < self.page_threshold {
            self.charge(FAULT_COST * 2_f64.powi(32) / f64::from(self.page_threshold));
            if self.pages.overdraws(STACK_COST) {
                self.sample_fewer_pages();
            }
        }
    }

    pub fn sample_fewer_pages(&mut self) {
        self.page_threshold = (self.page_threshold / 2).max(LOWEST_PAGE_THRESHOLD);
    }

    pub fn charge_event(&mut self, has_stack: bool) {
        self.charge(if has_stack {
            STACK_COST
        } else {
            BARE_EVENT_COST
        });
        if has_stack && self.stacks.overdraws(STACK_COST) {
            self.stack_chance = (self.stack_chance / 2).max(1);
        }
    }

    pub fn charge_gpu_probes(&mut self, stall: Seconds) {
        self.charge(stall);
        self.gpu_probes_credit -= stall;
    }

    pub fn gpu_probes_credit(&self) -> Seconds {
        self.gpu_probes_credit
    }

    pub fn gpu_probes_closed(&mut self) {
        self.gpu_probes_ran_dry |= self.gpu_probes_credit < GPU_PROBE_CREDIT.start / 2.0;
    }

    /// Once the credit has run out, one process at a time gets enough of it to show whole steps.
    pub fn gpu_probes_allowed(&self, most: usize) -> Option<usize> {
        if self.gpu_probes_ran_dry {
            (self.gpu_probes_credit >= GPU_PROBE_CREDIT.start).then_some(1)
        } else {
            (self.gpu_probes_credit > 0.0).then_some(most)
        }
    }

    fn schedule_window(&mut self) {
        self.next_stall =
            WINDOW_STALL.start + self.random.f64() * (WINDOW_STALL.end - WINDOW_STALL.start);
        // A random pause keeps windows from falling into step with the job.
        self.not_before = self.now + (0.05 + self.random.f64() * 0.4) * self.window_scale;
    }

    /// The first window is had on credit: a job near its limit cannot wait for it, nor will a user.
    /// Returns as much of `stall` as the job's time to come will repay.
    fn loan(&self, stall: Seconds, tail: Seconds, job_time: Seconds) -> Option<Seconds> {
        let (stall, limit) = match self.deadline {
            Some(_) => (stall, job_time * self.spendable / 2.0),
            None => {
                let limit = LONGEST_LOAN * self.spendable;
                // Scans and watchpoints come early too, and need the other half.
                (stall.min(limit * self.cpu_share / 2.0), limit)
            }
        };
        (self.windows == 0 && self.now >= self.lends_from && stall + tail <= limit).then_some(stall)
    }

    /// `tail` is how long traps stay after a window is told to close.
    pub fn plan_window(&self, tail: Seconds) -> Option<WindowPlan> {
        // Survivors need time to be confirmed.
        let left = self
            .deadline
            .map_or(f64::INFINITY, |deadline| deadline - self.now - 0.5 - tail);
        // A short observation, or a job that gets little of the CPU, has smaller windows rather than none.
        let job_time = self.deadline.map_or(f64::INFINITY, |deadline| {
            (deadline - self.now) * self.cpu_share + self.job_time
        });
        let stall = self.next_stall.min(job_time * self.spendable / 4.0);
        let is_paid = self.credit >= (stall + tail).min(MAX_CREDIT);
        let stall = is_paid
            .then_some(stall)
            .or(self.loan(stall, tail, job_time))?;
        (self.now >= self.not_before && left >= 0.3).then(|| {
            let shortening = (left / (MAX_RECORDING + MAX_FOLLOWING)).min(self.window_scale);
            let phase = |seconds, share| Phase {
                max_seconds: seconds * shortening,
                allowance: stall * share,
            };
            WindowPlan {
                record: phase(MAX_RECORDING, RECORDING_SHARE),
                follow: phase(MAX_FOLLOWING, 1.0 - RECORDING_SHARE),
                interval_bytes: self.interval_bytes,
            }
        })
    }

    /// Sampling by bytes alone would spend a window on large temporaries and miss small leaks, so
    /// each octave of sizes gets its own interval, aimed at a like number of samples.
    pub fn window_closed(&mut self, outcome: &WindowOutcome) {
        const SAMPLES_PER_OCTAVE: f64 = 300.0;
        self.charge(outcome.stall);
        self.windows += 1;
        for (octave, (interval, &calls)) in
            (0..).zip(self.interval_bytes.iter_mut().zip(&outcome.allocations))
        {
            *interval = (1.5 * 2_f64.powi(octave) * calls as f64 / SAMPLES_PER_OCTAVE) as u32;
        }
        self.schedule_window();
    }

    /// By a minute's credit or more. The page probes cost something for every fault, however few are sampled.
    pub fn is_deep_in_debt(&self) -> bool {
        -self.credit > 60.0 * self.spendable
    }

    /// How long the job must be left alone for its slowdown to be within the budget again.
    pub fn seconds_to_repay(&self) -> Seconds {
        (-self.credit / self.spendable / self.cpu_share).max(0.0)
    }

    pub fn overhead(&self) -> Overhead {
        Overhead {
            estimated_ratio: self.spent / self.job_time.max(1e-3),
            budget_ratio: self.budget,
            windows: self.windows,
        }
    }
}

/// How much of the CPU time that a process wanted it got, between two readings.
pub fn cpu_share(earlier: &Scheduling, later: &Scheduling) -> f64 {
    let (ran, waited) = (
        later.main_ran - earlier.main_ran,
        later.main_waited - earlier.main_waited,
    );
    // The millisecond makes a job that slept throughout count as unhindered.
    let of_main_thread = (ran + 0.001) / (ran + waited + 0.001);
    // A main thread that only hands out work waits mostly behind its own workers.
    of_main_thread
        .max((later.all_ran - earlier.all_ran) / (later.time - earlier.time))
        .clamp(0.1, 1.0)
}

/// Spaces a recurring chore so that it takes no more than a share of the time.
#[derive(Default)]
pub struct Pacer {
    next: Seconds,
}

impl Pacer {
    pub fn is_due(&self, now: Seconds) -> bool {
        now >= self.next
    }

    pub fn next(&self) -> Seconds {
        self.next
    }

    pub fn hasten(&mut self, to: Seconds) {
        self.next = self.next.min(to);
    }

    pub fn done(&mut self, started: Seconds, ended: Seconds, share: f64, min_interval: Seconds) {
        self.next = started + ((ended - started) / share).max(min_interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a job that windows stall `stall_share` of the time; returns its slowdown and windows.
    fn simulate(
        mut governor: Governor,
        seconds: f64,
        cpu_share: f64,
        stall_share: f64,
        tail: f64,
    ) -> (f64, u32) {
        let (mut now, mut stalled) = (0.0, 0.0);
        while now < seconds {
            now += 0.02;
            governor.advance_to(now, cpu_share);
            if let Some(plan) = governor.plan_window(tail) {
                let lasts = |phase: Phase| {
                    phase
                        .max_seconds
                        .min(phase.allowance / stall_share / cpu_share)
                };
                let length = lasts(plan.record) + lasts(plan.follow) + tail;
                let stall = length * stall_share * cpu_share;
                (now, stalled) = (now + length, stalled + stall);
                governor.advance_to(now, cpu_share);
                governor.window_closed(&WindowOutcome {
                    pid: 1,
                    opened: 0.0,
                    recorded_until: 0.0,
                    closed: now,
                    recording_stall: 0.0,
                    stall,
                    allocations: [0; SIZE_OCTAVES],
                });
            }
        }
        (stalled / (seconds * cpu_share), governor.overhead().windows)
    }

    #[test]
    fn holds_the_budget_and_uses_it() {
        for (budget, seconds) in [(0.05, 10.0), (0.05, 30.0), (0.01, 600.0)] {
            for cpu_share in [1.0, 0.5] {
                let governor = Governor::new(budget, 0.0, Some(seconds), 3);
                let (slowdown, windows) = simulate(governor, seconds, cpu_share, 0.93, 0.0);
                assert!(
                    (budget * 0.35..=budget).contains(&slowdown) && windows > 0,
                    "{budget} {seconds} {cpu_share}: {slowdown}"
                );
            }
        }
    }

    #[test]
    fn with_no_deadline_the_first_window_comes_early_and_is_repaid() {
        for (seed, cpu_share) in (0..20).flat_map(|seed| [(seed, 1.0), (seed, 0.5), (seed, 0.2)]) {
            let after = |seconds| {
                let governor = Governor::new(0.01, 0.0, None, seed);
                simulate(governor, seconds, cpu_share, 0.93, 0.0)
            };
            assert_eq!(after(4.0).1, 1, "{seed} {cpu_share}");
            let (slowdown, _) = after(LONGEST_LOAN / 2.0 + 1.0);
            assert!(
                slowdown <= 0.01 * OPEN_ENDED.spendable,
                "{seed} {cpu_share}: {slowdown}"
            );
        }
    }

    #[test]
    fn only_waiting_behind_other_jobs_lowers_the_cpu_share() {
        let after = |time, [main_ran, main_waited, all_ran]: [f64; 3]| Scheduling {
            time,
            main_ran,
            main_waited,
            all_ran,
        };
        let percent =
            |times| (cpu_share(&after(0.0, [0.0; 3]), &after(10.0, times)) * 100.0).round();
        let (asleep, crowded, with_workers) = ([0.0; 3], [5.0, 5.0, 5.0], [0.3, 2.0, 30.0]);
        assert_eq!(
            [asleep, crowded, with_workers].map(percent),
            [100.0, 50.0, 100.0]
        );
    }

    #[test]
    fn a_slow_close_is_paid_for() {
        let governor = Governor::new(0.05, 0.0, Some(60.0), 3);
        let (slowdown, windows) = simulate(governor, 60.0, 1.0, 0.93, 0.5);
        assert!(slowdown <= 0.05 && windows >= 2, "{slowdown} {windows}");
    }

    #[test]
    fn faults_that_cost_more_than_the_budget_are_repaid_by_a_pause() {
        let run = |faults_per_second: u64| {
            let mut governor = Governor::new(0.01, 0.0, None, 0);
            for second in 1..=60 {
                governor.advance_to(f64::from(second), 1.0);
                let samples = (faults_per_second * u64::from(governor.page_threshold)) >> 32;
                (0..samples).for_each(|_| governor.charge_page_sample(0));
            }
            governor
        };
        let (calm, stormy) = (run(5000), run(200_000));
        assert!(!calm.is_deep_in_debt() && calm.seconds_to_repay() == 0.0);
        assert!(stormy.is_deep_in_debt() && stormy.overhead().estimated_ratio > 0.04);
        assert!((0.006..0.008).contains(&(stormy.spent / (60.0 + stormy.seconds_to_repay()))));
    }

    #[test]
    fn a_fault_storm_thins_the_sampling_but_a_burst_does_not() {
        let mut governor = Governor::new(0.05, 0.0, None, 0);
        (0..2000).for_each(|_| governor.charge_page_sample(0));
        assert_eq!(governor.page_threshold, FIRST_PAGE_THRESHOLD);
        for tick in 1..=500 {
            governor.advance_to(f64::from(tick) / 50.0, 1.0);
            (0..(10_000 * u64::from(governor.page_threshold)) >> 32)
                .for_each(|_| governor.charge_page_sample(0));
        }
        let samples_per_second = 500_000.0 * f64::from(governor.page_threshold) / 2_f64.powi(32);
        assert!(
            (0.3..=1.0)
                .contains(&(samples_per_second * STACK_COST / (0.05 * OPEN_ENDED.page_samples)))
        );
    }
}
