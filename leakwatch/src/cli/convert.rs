//! `leakwatch render`: a report or a look that was saved as JSON, in another format.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output::Output;
use crate::report::{Holdings, Report};

/// Many times the largest report.
const MAX_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// What `--format json` wrote
    #[arg(value_name = "FILE")]
    saved: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub fn run(Arguments { saved, output }: Arguments) -> Result<()> {
    output.check()?;
    let unreadable = || {
        format!(
            "cannot read {}: give a file that `--format json` wrote",
            saved.display()
        )
    };
    let file = std::fs::File::open(&saved).with_context(unreadable)?;
    anyhow::ensure!(
        file.metadata()?.len() <= MAX_BYTES,
        "{} is larger than any report",
        saved.display()
    );
    let text =
        std::io::read_to_string(std::io::Read::take(file, MAX_BYTES)).with_context(unreadable)?;
    let json: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(unreadable)?;
    if json.get("owners").is_some() {
        output.refuse_stacks();
        output.write_holdings(&serde_json::from_value::<Holdings>(json).with_context(unreadable)?)
    } else {
        output.write(&serde_json::from_value::<Report>(json).with_context(unreadable)?)
    }
}
