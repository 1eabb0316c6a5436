//! `--fail-on-growth` and `--fail-on-peak`: a report's verdict as an exit status.

use std::process::ExitCode;

use crate::config::DEFAULT_MIN_GROWTH;
use crate::observation::{MIB, Seconds};
use crate::report::{Report, Verdict};
use crate::units;

const FAILED: u8 = 3;

#[derive(clap::Args)]
pub struct Gate {
    /// Exit with 3 if the job is growing, by more than this in all
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    fail_on_growth: Option<u64>,
    /// Exit with 3 if the job's peak is above this
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    fail_on_peak: Option<u64>,
    /// Leave out what the job gains in this time at first
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    pub warm_up: Option<Seconds>,
}

impl Gate {
    /// A gate below the usual least growth would never close. Below a MiB, growth cannot be told from noise.
    pub fn min_growth(&self) -> Option<u64> {
        self.fail_on_growth
            .filter(|bytes| *bytes < DEFAULT_MIN_GROWTH)
            .map(|bytes| bytes.max(MIB))
    }

    pub fn judge(&self, report: &Report) -> ExitCode {
        let on_gpu = report
            .gpu
            .iter()
            .map(|gpu| ("GPU memory", gpu.verdict, gpu.growth_bytes));
        let growths = [("memory", report.verdict, report.growth_bytes)]
            .into_iter()
            .chain(on_gpu);
        let grown = growths.filter(|(_, verdict, _)| *verdict == Verdict::Growing);
        let mut failures: Vec<_> = grown
            .filter_map(|(what, _, bytes)| {
                excess(
                    &format!("{what} grew by"),
                    bytes,
                    "--fail-on-growth",
                    self.fail_on_growth,
                )
            })
            .collect();
        let heights = report.timeline.iter().map(|point| point.bytes.held());
        let peak = heights
            .chain(report.peak.as_ref().map(|peak| peak.bytes))
            .max();
        failures.extend(excess(
            "memory peaked at",
            peak,
            "--fail-on-peak",
            self.fail_on_peak,
        ));
        for failure in &failures {
            log::error!("{failure}");
        }
        if failures.is_empty()
            && self.fail_on_growth.is_some()
            && report.verdict == Verdict::Undecided
        {
            log::warn!(
                "--fail-on-growth passes, though the verdict is undecided. {}",
                report.explanation
            );
        }
        if failures.is_empty() {
            ExitCode::SUCCESS
        } else {
            ExitCode::from(FAILED)
        }
    }
}

fn excess(what: &str, bytes: Option<u64>, flag: &str, allowed: Option<u64>) -> Option<String> {
    let (bytes, allowed) = bytes
        .zip(allowed)
        .filter(|(bytes, allowed)| bytes > allowed)?;
    Some(format!(
        "the job's {what} {}, and {flag} allows {}",
        units::bytes(bytes as f64),
        units::bytes(allowed as f64)
    ))
}
