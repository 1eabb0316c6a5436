//! The client's side of the query socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::{Answer, Query};

/// How long past the end of an observation a daemon may take: it waits 30 s for a worker to start, and as long for its report.
const PATIENCE: Duration = Duration::from_secs(70);

pub struct Client(UnixStream);

impl Client {
    /// `None` if no daemon listens there.
    pub fn connect(path: &Path) -> Result<Option<Self>> {
        match UnixStream::connect(path) {
            Ok(stream) => Ok(Some(Self(stream))),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Ok(None)
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("you may not use {}: run this with sudo", path.display())
            }
            Err(error) => bail!(
                "cannot connect to {}: {error}. Check --socket",
                path.display()
            ),
        }
    }

    /// Calls `keep_waiting` several times a second; once that returns false, the daemon is asked to
    /// answer with what it has.
    pub fn ask(mut self, query: &Query, mut keep_waiting: impl FnMut() -> bool) -> Result<Answer> {
        const GONE: &str = "the daemon went away before it answered: see its log, and try again";
        // A daemon that refuses at once has hung up, but its answer is there to be read.
        let _ = self
            .0
            .write_all(format!("{}\n", serde_json::to_string(query)?).as_bytes());
        self.0.set_read_timeout(Some(Duration::from_millis(100)))?;
        let observing = if let Query::Inspect {
            seconds: Some(seconds),
            ..
        } = query
        {
            *seconds
        } else {
            0.0
        };
        let mut deadline = Instant::now() + Duration::from_secs_f64(observing) + PATIENCE;
        let (mut reader, mut line) = (BufReader::new(&self.0), Vec::new());
        let is_pause = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        };
        while let Err(error) = reader.read_until(b'\n', &mut line) {
            if !is_pause(&error) {
                return Err(error).context(GONE);
            }
            if Instant::now() > deadline {
                bail!(
                    "the daemon does not answer: see its log, or pass --socket /nonexistent to work without it"
                );
            }
            if !keep_waiting() {
                let _ = self.0.shutdown(std::net::Shutdown::Write);
                deadline = deadline.min(Instant::now() + PATIENCE);
            }
        }
        anyhow::ensure!(line.ends_with(b"\n"), GONE);
        match serde_json::from_slice(&line).context(
            "the daemon's answer makes no sense: use the same version of leakwatch as it",
        )? {
            Answer::Error(message) => bail!(message),
            answer => Ok(answer),
        }
    }
}
