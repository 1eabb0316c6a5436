//! Seeded days in the life of a training job. `--nocapture` prints the figures of docs/performance.md.

mod alerts;

use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::analysis::limits::first_limit;
use crate::observation::LimitKind;

const MIB: f64 = crate::observation::MIB as f64;
const HOUR: Seconds = 3600.0;
const DAY: Seconds = 24.0 * HOUR;
const DEFAULTS: Thresholds = Thresholds {
    min_growth: 8 << 20,
    suspect_after: 1800.0,
};
const SHORT_EPOCHS: Range<Seconds> = 10.0..1200.0;
const LONG_EPOCHS: Range<Seconds> = HOUR..4.0 * HOUR;

/// A tenth of `count`, unless `LEAKWATCH_FULL_SIMULATION` is set. `LEAKWATCH_FIRST_SEED` gives days that the
/// constants were not tuned on.
fn seeds(count: u64) -> Range<u64> {
    let count = if std::env::var_os("LEAKWATCH_FULL_SIMULATION").is_some() {
        count
    } else {
        count / 10
    };
    let first = std::env::var("LEAKWATCH_FIRST_SEED").map_or(0, |text| text.parse().unwrap());
    first..first + count
}

fn uniform(random: &mut Rng, range: Range<f64>) -> f64 {
    range.start + random.f64() * (range.end - range.start)
}

fn log_uniform(random: &mut Rng, range: Range<f64>) -> f64 {
    uniform(random, range.start.ln()..range.end.ln()).exp()
}

/// Sizes are in MiB.
#[derive(Clone)]
struct Job {
    random: Rng,
    epoch: Seconds,
    sawtooth: f64,
    /// Its length and size, and whether it is a straight line or slows down.
    warm_up: (Seconds, f64, bool),
    /// Every so many epochs, of this size.
    checkpoint: (u32, f64),
    restart_dip: f64,
    steps: Vec<(Seconds, f64)>,
    /// For each epoch from this one on; either at the epoch's end or spread over it.
    leak: (u32, f64, bool),
    now: Seconds,
    current: Range<Seconds>,
    number: u32,
    next_restart: Seconds,
}

impl Job {
    fn healthy(seed: u64, epochs: Range<Seconds>) -> Self {
        let random = &mut Rng::with_seed(seed);
        let epoch = log_uniform(random, epochs);
        Self {
            epoch,
            sawtooth: [0.0, log_uniform(random, 64.0..2048.0), 2048.0][random.usize(..3)],
            warm_up: (
                uniform(random, 10.0..1200.0),
                log_uniform(random, 100.0..8000.0),
                random.bool(),
            ),
            checkpoint: (random.u32(1..10), log_uniform(random, 100.0..4000.0)),
            restart_dip: log_uniform(random, 100.0..2000.0),
            steps: (0..random.u32(0..=2))
                .map(|_| (uniform(random, 0.0..DAY), log_uniform(random, 50.0..2000.0)))
                .collect(),
            leak: (0, 0.0, false),
            now: 0.0,
            current: 0.0..epoch,
            number: 0,
            next_restart: uniform(random, 0.0..12.0 * HOUR),
            random: random.fork(),
        }
    }

    /// The leak begins with an epoch after the warm-up allowance.
    fn leaking(seed: u64, epochs: Range<Seconds>, leak: f64, sawtooth: Option<f64>) -> Self {
        let mut job = Self::healthy(seed, epochs);
        let first = (DEFAULTS.warm_up() * 1.1 / job.epoch) as u32 + job.random.u32(2..8);
        (job.leak, job.sawtooth) = (
            (first, leak, job.random.bool()),
            sawtooth.unwrap_or(job.sawtooth),
        );
        job
    }

    fn leaked_epochs(&self) -> f64 {
        f64::from(self.number) - f64::from(self.leak.0) + self.phase()
    }

    fn phase(&self) -> f64 {
        (self.now - self.current.start) / (self.current.end - self.current.start)
    }

    /// Moves on to the daemon's next reading, and returns its bytes.
    fn advance(&mut self) -> f64 {
        self.now += reading_interval(self.sawtooth * MIB / self.epoch)
            * uniform(&mut self.random, 1.0..1.1);
        while self.now >= self.current.end {
            self.current = self.current.end
                ..self.current.end + self.epoch * uniform(&mut self.random, 0.9..1.1);
            self.number += 1;
        }
        if self.now > self.next_restart + 10.0 {
            self.next_restart += uniform(&mut self.random, 60.0..12.0 * HOUR);
        }
        let (seconds, size, is_straight) = self.warm_up;
        let warmth = (self.now / seconds).min(1.0);
        let leaked = if self.leak.2 {
            self.leaked_epochs().floor()
        } else {
            self.leaked_epochs()
        };
        let is_saving = self.number.is_multiple_of(self.checkpoint.0)
            && self.current.end - self.now < (self.epoch / 5.0).min(20.0);
        // Near enough to normal, with a deviation of 8.
        let noise = (self
            .random
            .u64(..)
            .to_le_bytes()
            .into_iter()
            .map(f64::from)
            .sum::<f64>()
            - 1020.0)
            / 209.0
            * 8.0;
        let mib = 4000.0
            + size
                * if is_straight {
                    warmth
                } else {
                    1.0 - (1.0 - warmth).powi(3)
                }
            + self.sawtooth * self.phase()
            + self.leak.1 * leaked.max(0.0)
            + self
                .steps
                .iter()
                .filter(|(time, _)| *time < self.now)
                .map(|(_, size)| size)
                .sum::<f64>()
            + if is_saving { self.checkpoint.1 } else { 0.0 }
            - if self.now > self.next_restart {
                self.restart_dip
            } else {
                0.0
            };
        (mib + noise) * MIB
    }

    /// Returns the last reading.
    fn run(
        &mut self,
        watch: &mut Watch,
        thresholds: &Thresholds,
        until: impl Fn(&Self, &Watch) -> bool,
    ) -> f64 {
        loop {
            let bytes = self.advance();
            watch.push(self.now, bytes, thresholds);
            if until(self, watch) {
                return bytes;
            }
        }
    }
}

fn is_suspected(watch: &Watch) -> bool {
    watch
        .growth()
        .is_some_and(|growth| growth.suspicion.is_some())
}

fn false_alarms(days: u64, epochs: Range<Seconds>, thresholds: Thresholds) -> usize {
    let raises_one = |seed: &u64| {
        let mut job = Job::healthy(*seed, epochs.clone());
        job.run(&mut Watch::default(), &thresholds, |job, watch| {
            job.now > DAY || is_suspected(watch)
        });
        job.now <= DAY
    };
    let alarms = seeds(days).filter(raises_one).count();
    println!(
        "epochs of {epochs:?} s, suspect after {} s: {alarms} of {} healthy days raise a suspicion",
        thresholds.suspect_after,
        seeds(days).count()
    );
    alarms
}

/// The median, the 95th percentile and the worst.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [50, 95, 100].map(|percent| values[(values.len() - 1) * percent / 100])
}

/// Returns the 95th percentiles of the epochs until suspicion, and of the error in the time to the
/// limit once twice `allowed` epochs have leaked.
fn detection(
    epochs: Range<Seconds>,
    leak: f64,
    sawtooth: Option<f64>,
    allowed: f64,
    thresholds: Thresholds,
) -> (f64, f64) {
    // A 95th percentile needs more than a tenth of the jobs, which only short epochs can afford.
    let seeds = seeds(if epochs.start < HOUR { 1000 } else { 200 }).take(200);
    let jobs = seeds.clone().count();
    let (mut delays, mut errors) = (Vec::new(), Vec::new());
    for seed in seeds {
        let (mut job, mut watch) = (
            Job::leaking(seed, epochs.clone(), leak, sawtooth),
            Watch::default(),
        );
        job.run(&mut watch, &thresholds, |job, watch| {
            job.leaked_epochs() > 100.0 || (job.leaked_epochs() > 0.0 && is_suspected(watch))
        });
        delays.push(job.leaked_epochs());
        let bytes = job.run(&mut watch, &thresholds, |job, _| {
            job.leaked_epochs() > 2.0 * allowed
        });
        // A later step is not to be foreseen.
        let asked_at = job.now;
        job.steps.retain(|(time, _)| *time < asked_at);
        let limit = bytes + (job.sawtooth + job.checkpoint.1 + 100.0 * leak) * MIB;
        let ceiling = Ceiling {
            kind: LimitKind::Cgroup,
            bytes: limit as u64,
            headroom: (limit - bytes) as u64,
        };
        let foreseen = first_limit(
            &[ceiling],
            &[],
            watch
                .growth()
                .map(|growth| (growth.rate, growth.peak_above_now)),
        );
        let forecast = foreseen
            .and_then(|limit| limit.seconds_left)
            .map_or(f64::INFINITY, |seconds| seconds as f64);
        while job.advance() < limit {}
        errors.push((forecast / (job.now - asked_at) - 1.0).abs());
    }
    let in_time = delays.iter().filter(|delay| **delay <= allowed).count();
    let exact = errors.iter().filter(|error| **error <= 0.15).count();
    let (delays, errors) = (spread(delays), spread(errors));
    println!(
        "epochs of {epochs:?} s, {leak} MiB each: {in_time} of {jobs} suspected within {allowed}, after {delays:.1?} epochs; \
         time to the limit within 15% for {exact}, off by {errors:.2?} (median, 95th percentile, worst)"
    );
    (delays[1], errors[1])
}

#[test]
fn healthy_days_with_short_epochs_are_seldom_suspected() {
    assert!(false_alarms(1000, SHORT_EPOCHS, DEFAULTS) <= seeds(1000).count() / 100);
}

#[test]
fn a_small_leak_under_a_large_sawtooth_is_suspected_within_20_epochs() {
    let (epochs, error) = detection(SHORT_EPOCHS, 12.0, Some(2048.0), 20.0, DEFAULTS);
    assert!(epochs <= 20.0 && error <= 0.15);
}

#[test]
fn a_large_leak_is_suspected_within_5_epochs() {
    let (epochs, error) = detection(SHORT_EPOCHS, 421.0, Some(2048.0), 5.0, DEFAULTS);
    assert!(epochs <= 5.0 && error <= 0.15);
}

#[test]
fn epochs_of_hours_need_a_longer_patience() {
    let patient = Thresholds {
        suspect_after: 6.0 * HOUR,
        ..DEFAULTS
    };
    assert!(false_alarms(200, LONG_EPOCHS, DEFAULTS) > false_alarms(200, LONG_EPOCHS, patient));
    assert!(detection(LONG_EPOCHS, 12.0, Some(2048.0), 20.0, patient).0 <= 30.0);
    assert!(detection(LONG_EPOCHS, 421.0, Some(2048.0), 5.0, patient).0 <= 10.0);
}

/// When growth and suspicion were first and last seen in a shape given in MiB.
fn course(seconds: u32, shape: impl Fn(f64) -> f64) -> [Option<(u32, u32)>; 2] {
    let (mut watch, mut seen) = (Watch::default(), [None; 2]);
    for second in 0..seconds {
        watch.push(
            second.into(),
            (500.0 + shape(second.into())) * MIB,
            &DEFAULTS,
        );
        for (span, is_on) in seen
            .iter_mut()
            .zip([watch.growth().is_some(), is_suspected(&watch)])
        {
            *span = if is_on {
                Some((span.map_or(second, |(first, _)| first), second))
            } else {
                *span
            };
        }
    }
    seen
}

#[test]
fn smooth_growth_shows_at_once_is_suspected_when_it_has_lasted_and_clears_when_it_stops() {
    let [growth, suspicion] = course(40_000, |t| 2.0 * t.min(7200.0)).map(Option::unwrap);
    assert!(
        growth.0 < 30 && (1800..1830).contains(&suspicion.0),
        "{growth:?} {suspicion:?}"
    );
    assert!(
        (7200..7850).contains(&growth.1) && (7200..7850).contains(&suspicion.1),
        "{growth:?} {suspicion:?}"
    );
}

#[test]
fn a_stair_is_suspected_after_a_few_steps_but_not_while_the_job_warms_up() {
    let (first, _) = course(3000, |t| 421.0 * (t / 94.0).floor())[1].unwrap();
    assert!((1200..1200 + 6 * 94).contains(&first), "{first}");
}

#[test]
fn a_cache_that_fills_one_step_and_a_level_sawtooth_are_not_suspected() {
    assert_eq!(course(20_000, |t| 3.0 * t.min(1500.0))[1], None);
    assert_eq!(
        course(20_000, |t| if t > 5000.0 { 4000.0 } else { 0.0 }),
        [None, None]
    );
    let [growth, suspicion] = course(20_000, |t| 2.0 * (t % 900.0));
    assert!(
        growth.unwrap().1 < 1500 && suspicion.is_none(),
        "only the first upswing passes for growth: {growth:?}"
    );
}

#[test]
fn a_leak_of_a_few_mib_an_hour_is_found_within_a_day() {
    assert!(course(86_400, |t| 4.0 * t / HOUR)[1].is_some());
}
