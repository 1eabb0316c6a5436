//! `leakwatch inspect`: through the daemon if one answers, else with an engine of its own.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::output::Output;
use super::replay::Evidence;
use crate::analysis::policy::patience::{LONGEST, Patience};
use crate::api::client::Client;
use crate::api::{Answer, DEFAULT_BUDGET, Query};
use crate::config::DEFAULT_MIN_GROWTH;
use crate::engine::{Engine, Inspection, Scope, Terms};
use crate::gpu::GpuMonitor;
use crate::observation::{Pid, Seconds};
use crate::report::Report;
use crate::target::{Process, own_user};
use crate::{render, units};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: super::choice::Choice,
    /// How long to observe; Ctrl-C reports early [default: until the answer is sure, at most 30m; a daemon answers at once]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_duration)]
    seconds: Option<Seconds>,
    /// Observe until Ctrl-C or the job's end, without a daemon, and say when that has begun
    #[arg(long, conflicts_with_all = ["seconds", "since"])]
    follow: bool,
    /// Compare now with then, from a daemon's history: a time ago (10m), or a time in UTC (2026-01-31 03:00)
    #[arg(long, value_name = "WHEN", conflicts_with_all = ["seconds", "record", "warm_up"], value_parser = units::parse_past_time)]
    since: Option<Seconds>,
    /// The slowdown that the job may suffer [default: 5%]
    #[arg(long, value_name = "PERCENT", value_parser = units::parse_percent)]
    budget: Option<f64>,
    /// The least that the job must gain in all to count as growing [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    min_growth: Option<u64>,
    #[command(flatten)]
    gate: super::gate::Gate,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    evidence: Evidence,
    #[command(flatten)]
    socket: super::Socket,
    #[command(flatten)]
    nvml: super::Nvml,
}

pub fn run(mut arguments: Arguments) -> Result<ExitCode> {
    arguments.output.check()?;
    let pid = arguments.choice.pid()?;
    arguments.min_growth = arguments.min_growth.or(arguments.gate.min_growth());
    if let Some(seconds) = arguments.gate.warm_up {
        Process::open(pid)?;
        std::thread::sleep(Duration::from_secs_f64(seconds));
    }
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first asks for the report now, and a second gives up.
        signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let report = match through_daemon(pid, &arguments, &interrupted)? {
        Some(report) => report,
        None if arguments.since.is_some() => {
            bail!(
                "--since needs the history of a daemon that watches the process: start one, or use --for"
            )
        }
        None => by_itself(pid, &arguments, interrupted)?,
    };
    arguments.output.write(&report)?;
    Ok(arguments.gate.judge(&report))
}

fn through_daemon(
    pid: Pid,
    arguments: &Arguments,
    interrupted: &AtomicBool,
) -> Result<Option<Report>> {
    let &Arguments {
        seconds,
        since,
        budget,
        min_growth,
        ..
    } = arguments;
    // A daemon writes to no path that a client names.
    if arguments.evidence.record.is_some() || arguments.follow {
        return Ok(None);
    }
    let Some(client) = Client::connect(&arguments.socket.path)? else {
        return Ok(None);
    };
    let progress = seconds.map(|seconds| Progress::new(pid, seconds));
    let keep_waiting = || {
        progress.iter().for_each(Progress::update);
        !interrupted.load(Ordering::Relaxed)
    };
    let answer = client.ask(
        &Query::Inspect {
            pid,
            seconds,
            since_unix_seconds: since,
            budget,
            min_growth,
            own_code: arguments.evidence.own_code.folders.clone(),
        },
        keep_waiting,
    )?;
    drop(progress);
    match answer {
        Answer::Report(report) => Ok(Some(*report)),
        Answer::OutOfScope => {
            log::info!("the daemon does not follow process {pid}");
            Ok(None)
        }
        _ => bail!(super::MISMATCH),
    }
}

fn by_itself(pid: Pid, arguments: &Arguments, finish_early: Arc<AtomicBool>) -> Result<Report> {
    let (seconds, is_until_sure) = (
        arguments.seconds,
        arguments.seconds.is_none() && !arguments.follow,
    );
    let scope = Scope::Only {
        pids: vec![pid],
        cgroups: Vec::new(),
    };
    let mut engine = Engine::start(scope, GpuMonitor::start(arguments.nvml.library.clone())?)?;
    let terms = Terms {
        viewer: own_user(),
        budget: arguments.budget.unwrap_or(DEFAULT_BUDGET),
        min_growth: arguments.min_growth.unwrap_or(DEFAULT_MIN_GROWTH),
        seconds,
        is_awaited: true,
        is_from_start: false,
        warm_up: 0.0,
        own_code: arguments.evidence.own_code.folders.clone(),
    };
    let ((sender, delivered), (progress, interim)) = (mpsc::channel(), mpsc::channel());
    engine.inspect(Inspection {
        pid,
        terms,
        recording: arguments.evidence.create_recording()?,
        finish_early: finish_early.clone(),
        progress: is_until_sure.then_some(progress),
        deliver: Box::new(move |report| drop(sender.send(report))),
    })?;
    let mut progress = Progress::new(pid, seconds.unwrap_or(LONGEST));
    if arguments.follow {
        progress
            .bar
            .set_draw_target(indicatif::ProgressDrawTarget::hidden());
        while engine.is_preparing() {
            engine.step(None);
        }
        // The Python module waits for this, whatever the log's level.
        eprintln!("leakwatch: observing {pid} until Ctrl-C");
    }
    let mut patience = Patience::default();
    loop {
        engine.step(None);
        if let Ok(report) = delivered.try_recv() {
            return Ok(report);
        }
        for report in interim.try_iter() {
            progress.tell(&report);
            finish_early.fetch_or(patience.has_seen_enough(&report), Ordering::Relaxed);
        }
        // Also for a worker that has failed, and sends no more reports.
        finish_early.fetch_or(
            is_until_sure && progress.started.elapsed().as_secs_f64() >= LONGEST,
            Ordering::Relaxed,
        );
        progress.update();
    }
}

/// Drawn only if standard error is a terminal.
struct Progress {
    bar: ProgressBar,
    started: Instant,
    /// What was last said of the job, without its figures.
    told: Option<String>,
}

impl Progress {
    fn new(pid: Pid, seconds: Seconds) -> Self {
        let style =
            ProgressStyle::with_template("{prefix} {bar:24} {msg}").expect("the template is valid");
        let bar = ProgressBar::new((seconds * 1000.0) as u64)
            .with_style(style)
            .with_prefix(format!("Observing {pid}"));
        Self {
            bar,
            started: Instant::now(),
            told: None,
        }
    }

    /// A line whenever something new is known, on a terminal or not.
    fn tell(&mut self, report: &Report) {
        let known = render::known_so_far(report);
        if self.told.as_ref() != Some(&known) {
            self.bar.suspend(|| {
                log::info!(
                    "after {}: {known}",
                    units::duration(report.observed_seconds)
                )
            });
            self.told = Some(known);
        }
    }

    fn update(&self) {
        let elapsed = self.started.elapsed().as_millis() as u64;
        let left = self
            .bar
            .length()
            .unwrap_or(0)
            .saturating_sub(elapsed)
            .div_ceil(1000);
        self.bar.set_position(elapsed);
        let at_most = if self.told.is_some() { "at most " } else { "" };
        self.bar
            .set_message(format!("{at_most}{left} s left (Ctrl-C reports now)"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
