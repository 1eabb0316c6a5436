//! The daemon's side of the query socket.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::{Answer, Query};
use crate::daemon::EngineHandle;

const MAX_QUERY_BYTES: u64 = 4096;
const SLOW_CLIENT: Duration = Duration::from_secs(5);

/// Removes its file when dropped.
pub struct QuerySocket {
    listener: UnixListener,
    path: PathBuf,
    /// Held for life, so that a socket file without a holder is known to be left over.
    _lock: File,
}

impl QuerySocket {
    pub fn bind(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot listen on {}: choose another --socket", path.display());
        path.parent().map(fs::create_dir_all).transpose().with_context(cannot)?;
        let mut options = File::options();
        options.create(true).append(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(path.with_added_extension("lock")).with_context(cannot)?;
        if lock.try_lock().is_err() {
            bail!("another leakwatch daemon is already using {}: stop it, or choose another --socket", path.display());
        }
        match fs::symlink_metadata(path) {
            Ok(left_over) if left_over.file_type().is_socket() => fs::remove_file(path).with_context(cannot)?,
            Ok(_) => bail!("{} exists and is not a socket: choose another --socket", path.display()),
            Err(_) => {}
        }
        let listener = UnixListener::bind(path).with_context(cannot)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600)).with_context(cannot)?;
        Ok(Self { listener, path: path.to_owned(), _lock: lock })
    }

    pub async fn serve(&self, engine: EngineHandle) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(converse(stream, engine.clone()))),
                Err(error) => {
                    log::warn!("cannot accept a query: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

impl Drop for QuerySocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn converse(mut stream: UnixStream, engine: EngineHandle) {
    let answer = answer(&mut stream, &engine).await.unwrap_or_else(|error| Answer::Error(format!("{error:#}")));
    if let Ok(mut line) = serde_json::to_vec(&answer) {
        line.push(b'\n');
        let _ = timeout(SLOW_CLIENT, stream.write_all(&line)).await;
    }
}

async fn answer(stream: &mut UnixStream, engine: &EngineHandle) -> Result<Answer> {
    // The file's mode is set only after it exists.
    anyhow::ensure!(stream.peer_cred()?.uid() == 0, "only root may query the daemon: run this with sudo");
    let (mut reader, mut line) = (BufReader::new(stream.take(MAX_QUERY_BYTES)), Vec::new());
    timeout(SLOW_CLIENT, reader.read_until(b'\n', &mut line)).await.context("no query came")??;
    let query: Query = serde_json::from_slice(&line)
        .context("the query makes no sense: use the same version of leakwatch as the daemon")?;
    let finish_early = Arc::new(AtomicBool::new(false));
    let mut answered = std::pin::pin!(engine.ask(query, finish_early.clone()));
    tokio::select! {
        answer = &mut answered => return Ok(answer),
        _ = reader.read_u8() => finish_early.store(true, Ordering::Relaxed),
    }
    Ok(answered.await)
}
