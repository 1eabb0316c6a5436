//! The same days under a limit: who is woken for nothing, and how long before a kill.

use super::*;

/// A limit is this many times the healthy job's highest peak, rounded up to whole GiB.
const LIMIT_OVER_PEAK: Range<f64> = 1.05..3.0;
/// How long a leak takes to fill the room above that peak.
const LEAK_FILLS_IN: Range<Seconds> = 2.0 * HOUR..2.0 * DAY;
/// As in deploy/prometheus.yml.
const SCRAPE_INTERVAL: Seconds = 15.0;
/// An alert is in time if it leaves this long to save a checkpoint.
const IN_TIME: Seconds = 600.0;
/// What could wake an operator. The second is the page as it was before there was an alert.
const SIGNALS: [&str; 4] = [
    "suspicion",
    "suspicion with an hour left",
    "alert",
    "alert with an hour left",
];
const ALERT: usize = 2;

/// In MiB: the healthy job's highest peak, and its limit.
fn draw_limit(job: &mut Job) -> (f64, f64) {
    let steps: f64 = job.steps.iter().map(|(_, size)| size).sum();
    let peak = 4000.0 + job.warm_up.1 + job.sawtooth + job.checkpoint.1 + steps;
    (
        peak,
        (peak * log_uniform(&mut job.random, LIMIT_OVER_PEAK) / 1024.0).ceil() * 1024.0,
    )
}

fn ceiling(limit: f64, bytes: f64) -> Ceiling {
    Ceiling {
        kind: LimitKind::Cgroup,
        bytes: limit as u64,
        headroom: (limit - bytes) as u64,
    }
}

fn signals(watch: &Watch, ceiling: &Ceiling) -> [bool; SIGNALS.len()] {
    let Some(growth) = watch.growth() else {
        return Default::default();
    };
    let limit = first_limit(&[*ceiling], &[], Some((growth.rate, growth.peak_above_now)));
    let left = limit
        .and_then(|limit| limit.seconds_left)
        .map_or(f64::INFINITY, |seconds| seconds as f64);
    let is_suspected = growth.suspicion.is_some() || growth.is_near(ceiling, left, &DEFAULTS);
    let alert = watch.alert(ceiling, &DEFAULTS);
    [
        is_suspected,
        is_suspected && left < HOUR,
        alert,
        alert && left < HOUR,
    ]
}

/// Runs a job until it is killed at `limit` MiB or `seconds` have passed. Returns when a scrape first saw each signal.
fn first_signals(job: &mut Job, limit: f64, seconds: Seconds) -> [Option<Seconds>; SIGNALS.len()] {
    let (mut watch, mut first, mut next_scrape) = (Watch::default(), [None; SIGNALS.len()], 0.0);
    loop {
        let bytes = job.advance();
        if bytes >= limit * MIB || job.now > seconds {
            return first;
        }
        watch.push(job.now, bytes, &DEFAULTS);
        if job.now >= next_scrape {
            next_scrape += SCRAPE_INTERVAL;
            for (first, is_on) in first
                .iter_mut()
                .zip(signals(&watch, &ceiling(limit * MIB, bytes)))
            {
                *first = first.or(is_on.then_some(job.now));
            }
        }
    }
}

/// The share of healthy days that raise each signal.
fn false_signals(epochs: Range<Seconds>) -> [f64; SIGNALS.len()] {
    let (days, mut raised) = (seeds(1000).count(), [0; SIGNALS.len()]);
    for seed in seeds(1000) {
        let mut job = Job::healthy(seed, epochs.clone());
        let (_, limit) = draw_limit(&mut job);
        let first = first_signals(&mut job, limit, DAY);
        assert!(job.now > DAY, "a healthy job stays below its limit");
        for (count, first) in raised.iter_mut().zip(first) {
            *count += u32::from(first.is_some());
        }
    }
    for (signal, count) in SIGNALS.iter().zip(raised) {
        println!("epochs of {epochs:?} s, healthy: {signal} on {count} of {days} days");
    }
    raised.map(|count| f64::from(count) / days as f64)
}

/// The share of leaks for which each signal comes in time.
fn timely_signals(epochs: Range<Seconds>) -> [f64; SIGNALS.len()] {
    let mut leads = [const { Vec::new() }; SIGNALS.len()];
    for seed in seeds(200) {
        let mut job = Job::leaking(seed, epochs.clone(), 0.0, None);
        let (peak, limit) = draw_limit(&mut job);
        job.leak.1 = (limit - peak) * job.epoch / log_uniform(&mut job.random, LEAK_FILLS_IN);
        let first = first_signals(&mut job, limit, f64::INFINITY);
        for (leads, first) in leads.iter_mut().zip(first) {
            leads.push(first.map_or(0.0, |time| job.now - time));
        }
    }
    std::array::from_fn(|signal| {
        let (leads, jobs) = (&leads[signal], seeds(200).count());
        let [ever, in_time] =
            [0.0, IN_TIME].map(|least| leads.iter().filter(|lead| **lead > least).count());
        println!(
            "epochs of {epochs:?} s, leaking: {} before {ever} of {jobs} kills, {in_time} in time; median lead {:.0} minutes",
            SIGNALS[signal],
            spread(leads.clone())[0] / 60.0
        );
        in_time as f64 / jobs as f64
    })
}

#[test]
fn healthy_days_with_epochs_of_hours_wake_nobody() {
    assert!(false_signals(LONG_EPOCHS)[ALERT] <= 0.01);
}

#[test]
fn healthy_days_with_short_epochs_wake_nobody() {
    // On about one day in a hundred, a new job climbs so steeply that it does seem a minute from its limit.
    assert!(false_signals(SHORT_EPOCHS)[ALERT] <= 0.015);
}

#[test]
fn leaks_under_epochs_of_hours_alert_in_time() {
    assert!(timely_signals(LONG_EPOCHS)[ALERT] >= 0.7);
}

#[test]
fn leaks_under_short_epochs_alert_in_time() {
    assert!(timely_signals(SHORT_EPOCHS)[ALERT] >= 0.9);
}

/// Whether a shape given in MiB alerts at `seconds`, with `headroom` MiB left.
fn alerts(seconds: u32, headroom: f64, shape: impl Fn(f64) -> f64) -> bool {
    let mut watch = Watch::default();
    for second in 0..=seconds {
        watch.push(
            second.into(),
            (500.0 + shape(second.into())) * MIB,
            &DEFAULTS,
        );
    }
    let bytes = watch.last_bytes().unwrap();
    watch.alert(&ceiling(bytes + headroom * MIB, bytes), &DEFAULTS)
}

#[test]
fn a_job_a_minute_from_its_limit_alerts_whatever_its_age() {
    for (seconds, rate) in [
        (20, 1.0),
        (20, 500.0),
        (45, 20.0),
        (300, 4.0),
        (3000, 0.1),
        (50_000, 1.0),
    ] {
        assert!(
            alerts(seconds, 60.0 * rate, |t| rate * t),
            "{rate} MiB/s for {seconds} s"
        );
    }
    assert!(
        !alerts(45, 600.0 * 20.0, |t| 20.0 * t),
        "ten minutes of a young job are not to be foreseen"
    );
    assert!(
        !alerts(3000, 1.0, |t| t.min(100.0)),
        "a job that has stopped growing stays below its limit"
    );
}

#[test]
fn a_first_tooth_alerts_only_as_it_nears_the_limit() {
    let tooth = |t: f64| 2048.0 * t / (2.0 * HOUR);
    assert!(!alerts(5400, 700.0, tooth));
    assert!(alerts(5400, 200.0, tooth));
}

#[test]
fn a_later_tooth_alerts_only_if_it_outgrows_the_others_near_the_limit() {
    let teeth =
        |last: f64| move |t: f64| 2048.0 * if t < last { t % HOUR } else { t - last } / HOUR;
    assert!(!alerts(5 * 3600 - 60, 200.0, teeth(DAY)));
    assert!(!alerts(5 * 3600 + 1800, 2000.0, teeth(4.0 * HOUR)));
    assert!(alerts(5 * 3600 + 1800, 200.0, teeth(4.0 * HOUR)));
}
