//! Where a report goes, and in which format.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::render::{self, Style};
use crate::report::Report;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Output {
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Write the report to this file
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    file: Option<PathBuf>,
    /// In a text report, show every finding, and every frame of its heaviest stack
    #[arg(long)]
    full: bool,
}

impl Output {
    /// So that a bad path is heard of before the observation, not after. An old file stays as it is.
    pub fn check(&self) -> Result<()> {
        let Some(path) = &self.file else { return Ok(()) };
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

    fn render(&self, report: &Report, on_terminal: bool) -> Result<String> {
        let color = on_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(match self.format {
            Format::Text => render::text(report, Style { color, full: self.full }),
            Format::Json => serde_json::to_string_pretty(report)? + "\n",
        })
    }

    pub fn write(&self, report: &Report) -> Result<()> {
        let Some(path) = &self.file else { return print(&self.render(report, io::stdout().is_terminal())?) };
        let text = self.render(report, false)?;
        std::fs::write(path, &text).or_else(|error| {
            print(&text)?;
            Err(error).with_context(|| format!("cannot write to {}, so the report was printed instead", path.display()))
        })
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write to standard output"),
        _ => Ok(()),
    }
}
