//! Where a report goes, and in which format.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Gid, Uid};

use crate::render::{self, Style};
use crate::report::{Holdings, Report};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// One file with a timeline and a flame graph
    Html,
    /// A gzipped profile for `go tool pprof`
    Pprof,
    /// One line for each stack, for flame graph tools
    Folded,
}

#[derive(clap::Args)]
pub struct Output {
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub format: Format,
    /// Write the report to this file
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    file: Option<PathBuf>,
    /// In a text report, show every finding, and every frame of its heaviest stack
    #[arg(long)]
    full: bool,
    /// In a pprof or folded profile, show what made the peak in place of what grows
    #[arg(long)]
    peak: bool,
}

impl Output {
    /// So that a bad path is heard of before the observation, not after. An old file stays as it is.
    pub fn check(&self) -> Result<()> {
        let Some(path) = &self.file else {
            anyhow::ensure!(
                self.format != Format::Pprof || !io::stdout().is_terminal(),
                "a pprof profile is binary: add -o FILE"
            );
            return Ok(());
        };
        let existed = path.symlink_metadata().is_ok();
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| format!("cannot write to {}: choose another -o", path.display()))?;
        if !existed {
            std::fs::remove_file(path)?;
        }
        Ok(())
    }

    /// For a look.
    pub fn refuse_stacks(&self) {
        if matches!(self.format, Format::Pprof | Format::Folded) {
            let message = "one look has no stacks: choose --format text, json or html\n";
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, message).exit();
        }
    }

    fn render(&self, report: &Report, on_terminal: bool) -> Result<Vec<u8>> {
        Ok(match self.format {
            Format::Text => render::text(report, self.style(on_terminal)).into(),
            Format::Json => render::json(report)?.into(),
            Format::Html => render::html(report)?.into(),
            Format::Pprof if self.peak => render::pprof(&report.at_its_peak())?,
            Format::Folded if self.peak => render::folded(&report.at_its_peak()).into(),
            Format::Pprof => render::pprof(report)?,
            Format::Folded => render::folded(report).into(),
        })
    }

    pub fn write(&self, report: &Report) -> Result<()> {
        self.write_bytes(&self.render(report, self.is_on_terminal())?)
    }

    pub fn write_holdings(&self, holdings: &Holdings) -> Result<()> {
        let text = match self.format {
            Format::Json => render::json(holdings)?,
            Format::Html => render::holdings_html(holdings),
            _ => render::holdings_text(holdings, self.style(self.is_on_terminal())),
        };
        self.write_bytes(text.as_bytes())
    }

    fn is_on_terminal(&self) -> bool {
        self.file.is_none() && io::stdout().is_terminal()
    }

    fn style(&self, on_terminal: bool) -> Style {
        Style {
            color: on_terminal && render::wants_color(),
            full: self.full,
        }
    }

    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.deliver(bytes, &mut io::stdout())
    }

    /// Standard output is the command's. A new file is given to `owner`, a user and a group.
    pub fn write_beside_command(&self, report: &Report, owner: Option<(u32, u32)>) -> Result<()> {
        let new_file = self
            .file
            .as_ref()
            .filter(|path| path.symlink_metadata().is_err());
        self.deliver(
            &self.render(report, self.file.is_none() && io::stderr().is_terminal())?,
            &mut io::stderr(),
        )?;
        Ok(new_file
            .zip(owner)
            .map_or(Ok(()), |(path, (user, group))| {
                std::os::unix::fs::lchown(path, Some(user), Some(group))
            })?)
    }

    fn deliver(&self, bytes: &[u8], stream: &mut dyn Write) -> Result<()> {
        let Some(path) = &self.file else {
            return write_to(stream, bytes);
        };
        std::fs::write(path, bytes).or_else(|error| {
            write_to(stream, bytes)?;
            Err(error).with_context(|| {
                format!(
                    "cannot write to {}, so the report was printed instead",
                    path.display()
                )
            })
        })
    }
}

/// A reader that has seen enough, such as `head`, is no error.
fn write_to(stream: &mut dyn Write, bytes: &[u8]) -> Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot print the output")
        }
        _ => Ok(()),
    }
}

pub fn print(text: &str) -> Result<()> {
    write_to(&mut io::stdout(), text.as_bytes())
}

pub fn sudo_caller() -> Option<(Uid, Gid)> {
    let id = |name| {
        std::env::var(name)
            .ok()?
            .parse()
            .ok()
            .filter(|id| *id != u32::MAX)
    };
    // After `sudo -u`, we are already the user who was meant.
    Some((
        Uid::from_raw(id("SUDO_UID")?),
        Gid::from_raw(id("SUDO_GID")?),
    ))
    .filter(|_| rustix::process::geteuid().is_root())
}
