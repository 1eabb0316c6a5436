//! `leakwatch inspect`: through the daemon if one answers, else with an engine of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::output::Output;
use crate::api::client::Client;
use crate::api::{Answer, DEFAULT_BUDGET, Query};
use crate::config::DEFAULT_MIN_GROWTH;
use crate::engine::{Engine, Inspection, Scope};
use crate::gpu::GpuMonitor;
use crate::observation::{Pid, ROOT, Seconds};
use crate::report::Report;
use crate::units;

const DEFAULT_SECONDS: Seconds = 20.0;

#[derive(clap::Args)]
pub struct Arguments {
    pid: Pid,
    /// How long to observe; Ctrl-C reports early [default: 20s, but a daemon answers at once]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_duration)]
    seconds: Option<Seconds>,
    /// Compare now with then, from a daemon's history: a time ago (10m), or a time in UTC (2026-01-31 03:00)
    #[arg(long, value_name = "WHEN", conflicts_with = "seconds", value_parser = units::parse_past_time)]
    since: Option<Seconds>,
    /// The slowdown that the job may suffer [default: 5%]
    #[arg(long, value_name = "PERCENT", value_parser = units::parse_percent)]
    budget: Option<f64>,
    /// The least that the job must gain in all to count as growing [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    min_growth: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    socket: super::Socket,
    #[command(flatten)]
    nvml: super::Nvml,
}

pub fn run(arguments: Arguments) -> Result<()> {
    arguments.output.check()?;
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first asks for the report now, and a second gives up.
        signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let report = match through_daemon(&arguments, &interrupted)? {
        Some(report) => report,
        None if arguments.since.is_some() => {
            bail!("--since needs the history of a daemon that watches the process: start one, or use --for")
        }
        None => by_itself(&arguments, interrupted)?,
    };
    arguments.output.write(&report)
}

fn through_daemon(arguments: &Arguments, interrupted: &AtomicBool) -> Result<Option<Report>> {
    let &Arguments { pid, seconds, since, budget, min_growth, .. } = arguments;
    let Some(client) = Client::connect(&arguments.socket.path)? else { return Ok(None) };
    let progress = seconds.map(|seconds| Progress::new(pid, seconds));
    let keep_waiting = || {
        progress.iter().for_each(Progress::update);
        !interrupted.load(Ordering::Relaxed)
    };
    let answer =
        client.ask(&Query::Inspect { pid, seconds, since_unix_seconds: since, budget, min_growth }, keep_waiting)?;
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

fn by_itself(arguments: &Arguments, finish_early: Arc<AtomicBool>) -> Result<Report> {
    let (pid, budget) = (arguments.pid, arguments.budget.unwrap_or(DEFAULT_BUDGET));
    let (seconds, min_growth) =
        (arguments.seconds.unwrap_or(DEFAULT_SECONDS), arguments.min_growth.unwrap_or(DEFAULT_MIN_GROWTH));
    let mut engine = Engine::start(
        Scope::Only { pids: vec![pid], cgroups: Vec::new() },
        None,
        GpuMonitor::start(arguments.nvml.library.clone())?,
    )?;
    let (sender, delivered) = mpsc::channel();
    let deliver = Box::new(move |report| drop(sender.send(report)));
    engine.inspect(Inspection {
        pid,
        viewer: ROOT,
        seconds: Some(seconds),
        budget,
        min_growth,
        finish_early,
        deliver,
    })?;
    let progress = Progress::new(pid, seconds);
    loop {
        engine.step(None);
        progress.update();
        if let Ok(report) = delivered.try_recv() {
            return Ok(report);
        }
    }
}

/// Drawn only if standard error is a terminal.
struct Progress {
    bar: ProgressBar,
    started: Instant,
}

impl Progress {
    fn new(pid: Pid, seconds: Seconds) -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:24} {msg}").expect("the template is valid");
        let bar = ProgressBar::new((seconds * 1000.0) as u64).with_style(style).with_prefix(format!("Observing {pid}"));
        Self { bar, started: Instant::now() }
    }

    fn update(&self) {
        let elapsed = self.started.elapsed().as_millis() as u64;
        let left = self.bar.length().unwrap_or(0).saturating_sub(elapsed).div_ceil(1000);
        self.bar.set_position(elapsed);
        self.bar.set_message(format!("{left} s left (Ctrl-C reports now)"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
