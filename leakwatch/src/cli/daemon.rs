//! The flags of `leakwatch daemon`.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::Options;
use crate::daemon;
use crate::engine::Scope;
use crate::target::Process;

#[derive(clap::Args)]
pub struct Arguments {
    /// A TOML file with a key for each flag, and rules on which jobs to follow; flags win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only print the settings that would apply, and what is wrong with them
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let file = arguments.config.as_deref().map(Options::read).transpose()?;
    let settings = arguments.options.over(file.unwrap_or_default())?;
    for warning in &settings.warnings {
        log::warn!("warning: {warning}");
    }
    if !arguments.check {
        return daemon::run(settings);
    }
    // A process may be there by the time that the daemon starts, so this is no error yet.
    if let Scope::Only { pids, .. } = &settings.scope {
        for error in pids.iter().filter_map(|pid| Process::open(*pid).err()) {
            log::warn!("warning: the daemon would not start now, since {error}");
        }
    }
    super::output::print(&settings.to_string())
}
