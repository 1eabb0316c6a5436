//! The flags of `leakwatch daemon`.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::Options;
use crate::daemon;

#[derive(clap::Args)]
pub struct Arguments {
    /// A TOML file with a key for each flag, and rules on which jobs to follow; flags win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only print the settings that would apply
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let file = arguments.config.as_deref().map(Options::read).transpose()?;
    let settings = arguments.options.over(file.unwrap_or_default())?;
    if arguments.check { super::output::print(&settings.to_string()) } else { daemon::run(settings) }
}
