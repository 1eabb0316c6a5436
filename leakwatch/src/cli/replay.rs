//! `leakwatch replay`, and the flags with which `inspect` and `run` investigate and record.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output::Output;
use crate::recording;

#[derive(clap::Args)]
pub struct Arguments {
    /// From --record
    #[arg(value_name = "FILE")]
    recording: PathBuf,
    #[command(flatten)]
    output: Output,
    /// Accepted as by every client command; `replay` needs no daemon
    #[arg(long, value_name = "PATH", hide = true)]
    socket: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    arguments.output.check()?;
    let cannot = || format!("cannot replay {}", arguments.recording.display());
    let file = File::open(&arguments.recording).with_context(cannot)?;
    arguments
        .output
        .write(&recording::replay(file).with_context(cannot)?)
}

#[derive(clap::Args)]
pub struct Evidence {
    /// Also save what was seen, for `leakwatch replay`
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    pub(super) own_code: super::OwnCode,
}

impl Evidence {
    /// Under sudo, a new file is the calling user's.
    pub fn create_recording(&self) -> Result<Option<File>> {
        let Some(path) = &self.record else {
            return Ok(None);
        };
        let is_new = path.symlink_metadata().is_err();
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o644)
            .open(path);
        let file = file.with_context(|| {
            format!(
                "cannot write to {}: choose another --record",
                path.display()
            )
        })?;
        if let Some((user, group)) = super::output::sudo_caller().filter(|_| is_new) {
            std::os::unix::fs::fchown(&file, Some(user.as_raw()), Some(group.as_raw()))?;
        }
        Ok(Some(file))
    }
}
