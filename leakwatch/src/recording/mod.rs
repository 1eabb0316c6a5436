//! The file of `--record`: a line that names the format, then a gzip stream of length-prefixed
//! postcard values. The first is the [`Setup`], and all others are [`Record`]s.

#[cfg(test)]
mod tests;

use std::io::{self, BufRead, BufReader, Read, Write};

use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::analysis::investigation::Investigation;
use crate::observation::{Fact, Gap, GapCode, Record, Setup};
use crate::report::Report;
use crate::{framing, units};

const MAGIC: &str = "leakwatch recording ";
pub const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
    #[error("it is not a leakwatch recording: make one with `leakwatch inspect PID --record FILE`")]
    Foreign,
    #[error(
        "it is a recording of version {0}, and this leakwatch reads version {VERSION}: replay it with the release that made it"
    )]
    Version(u32),
    #[error("it ends, or is damaged, before its first record: record the job again")]
    Empty,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Recorder<W: Write>(GzEncoder<W>);

impl<W: Write> Recorder<W> {
    pub fn begin(mut file: W, setup: &Setup) -> io::Result<Self> {
        writeln!(file, "{MAGIC}{VERSION}")?;
        let mut recorder = Self(GzEncoder::new(file, Compression::default()));
        recorder.write(setup)?;
        Ok(recorder)
    }

    pub fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.0.write_all(&framing::encode(value)?)
    }

    /// What was written until now survives a kill.
    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.finish()?.flush()
    }
}

fn next<T: DeserializeOwned>(stream: &mut impl Read) -> Option<T> {
    framing::read(stream).ok()
}

/// Returns the stream at its first record.
fn open(file: impl Read) -> Result<(Setup, impl Read), RecordingError> {
    let mut file = BufReader::new(file);
    let mut first_line = Vec::new();
    file.by_ref().take(64).read_until(b'\n', &mut first_line)?;
    let version = String::from_utf8_lossy(&first_line)
        .strip_prefix(MAGIC)
        .and_then(|text| text.trim().parse().ok());
    match version.ok_or(RecordingError::Foreign)? {
        VERSION => {}
        other => return Err(RecordingError::Version(other)),
    }
    let mut stream = GzDecoder::new(file);
    Ok((next(&mut stream).ok_or(RecordingError::Empty)?, stream))
}

/// A file that is cut off or damaged gives the report up to there, with a gap that says so.
pub fn replay(file: impl Read) -> Result<Report, RecordingError> {
    let (setup, mut stream) = open(file)?;
    let mut investigation = Investigation::new(setup);
    let mut is_whole = false;
    while !is_whole && let Some(record) = next::<Record>(&mut stream) {
        is_whole = matches!(record.fact, Fact::End);
        investigation.apply(record);
    }
    let mut report = investigation.report();
    // Reading past the last record checks the stream's checksum.
    if !is_whole || !matches!(stream.read(&mut [0]), Ok(0)) {
        let seconds = units::duration(report.observed_seconds);
        let message = format!(
            "The recording is cut off or damaged: this report covers the {seconds} that could be read."
        );
        report
            .gaps
            .push(Gap::new(GapCode::RecordingCutOff, message));
    }
    Ok(report)
}
