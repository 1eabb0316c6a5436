//! The daemon's side of the query socket. Anyone may connect; the kernel says who they are.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::handle::EngineHandle;
use crate::api::{Answer, Query};
use crate::observation::{ROOT, Uid};

const MAX_QUERY_BYTES: u64 = 4096;
/// For root, and again for all other users together.
const MAX_CONNECTIONS: usize = 128;
const MAX_CONNECTIONS_PER_USER: usize = 8;
const SLOW_CLIENT: Duration = Duration::from_secs(5);
/// A daemon that was killed in mid-window holds its descriptors until its traps are gone.
const LINGERING_LOCK: Duration = Duration::from_secs(2);

/// Removes its file when dropped.
pub struct QuerySocket {
    listener: UnixListener,
    path: PathBuf,
    /// Held for life, so that a socket file without a holder is known to be left over.
    _lock: File,
}

impl QuerySocket {
    pub fn bind(path: &Path) -> Result<Self> {
        let cannot = || {
            format!(
                "cannot listen on {}: choose another --socket",
                path.display()
            )
        };
        if let Some(folder) = path
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty() && !folder.exists())
        {
            fs::create_dir_all(folder)
                .and_then(|()| fs::set_permissions(folder, fs::Permissions::from_mode(0o755)))
                .with_context(cannot)?;
        }
        let mut options = File::options();
        options
            .create(true)
            .append(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW);
        let lock = options
            .open(path.with_added_extension("lock"))
            .with_context(cannot)?;
        let began = Instant::now();
        while lock.try_lock().is_err() {
            if began.elapsed() > LINGERING_LOCK {
                bail!(
                    "another leakwatch daemon is already using {}: stop it, or choose another --socket",
                    path.display()
                );
            }
            std::thread::sleep(LINGERING_LOCK / 100);
        }
        match fs::symlink_metadata(path) {
            Ok(left_over) if left_over.file_type().is_socket() => {
                fs::remove_file(path).with_context(cannot)?
            }
            Ok(_) => bail!(
                "{} exists and is not a socket: choose another --socket",
                path.display()
            ),
            Err(_) => {}
        }
        let listener = UnixListener::bind(path).with_context(cannot)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o666)).with_context(cannot)?;
        Ok(Self {
            listener,
            path: path.to_owned(),
            _lock: lock,
        })
    }

    pub async fn serve(&self, engine: EngineHandle) {
        let mut doors = Doors::default();
        loop {
            match self
                .listener
                .accept()
                .await
                .and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)))
            {
                Ok((viewer, stream)) => match doors.enter(viewer) {
                    Some(pass) => {
                        drop(tokio::spawn(converse(stream, viewer, pass, engine.clone())))
                    }
                    None => refuse(stream),
                },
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

/// Counts each user's connections, and lets one of their queries at a time wait for the engine.
#[derive(Default)]
struct Doors(HashMap<Uid, Pass>);

type Pass = Arc<tokio::sync::Mutex<()>>;

impl Doors {
    fn enter(&mut self, viewer: Uid) -> Option<Pass> {
        let connections = |pass: &Pass| Arc::strong_count(pass) - 1;
        self.0.retain(|_, pass| connections(pass) > 0);
        let of_users: usize = self
            .0
            .iter()
            .filter(|(user, _)| **user != ROOT)
            .map(|(_, pass)| connections(pass))
            .sum();
        let pass = self.0.entry(viewer).or_default();
        let has_room = match viewer {
            ROOT => connections(pass) < MAX_CONNECTIONS,
            _ => connections(pass) < MAX_CONNECTIONS_PER_USER && of_users < MAX_CONNECTIONS,
        };
        has_room.then(|| pass.clone())
    }
}

fn line(answer: &Answer) -> Vec<u8> {
    serde_json::to_vec(answer)
        .map(|json| [json, b"\n".to_vec()].concat())
        .unwrap_or_default()
}

fn refuse(stream: UnixStream) {
    let refusal = line(&Answer::Error(
        "too many queries are open: try again shortly".into(),
    ));
    let _ = stream
        .into_std()
        .and_then(|mut stream| std::io::Write::write_all(&mut stream, &refusal));
}

async fn converse(mut stream: UnixStream, viewer: Uid, pass: Pass, engine: EngineHandle) {
    let answer = answer(&mut stream, viewer, &pass, &engine)
        .await
        .unwrap_or_else(|error| Answer::Error(format!("{error:#}")));
    let _ = timeout(SLOW_CLIENT, stream.write_all(&line(&answer))).await;
}

async fn answer(
    stream: &mut UnixStream,
    viewer: Uid,
    pass: &Pass,
    engine: &EngineHandle,
) -> Result<Answer> {
    let (mut reader, mut line) = (BufReader::new(stream.take(MAX_QUERY_BYTES)), Vec::new());
    timeout(SLOW_CLIENT, reader.read_until(b'\n', &mut line))
        .await
        .context("no query came")??;
    anyhow::ensure!(
        (line.len() as u64) < MAX_QUERY_BYTES,
        "the query is longer than {MAX_QUERY_BYTES} bytes"
    );
    let query: Query = serde_json::from_slice(&line)
        .context("the query makes no sense: use the same version of leakwatch as the daemon")?;
    // An observation waits without holding the engine up, and has its own limits.
    let _turn = if matches!(
        query,
        Query::Inspect {
            seconds: Some(_),
            ..
        } | Query::Explain { .. }
    ) {
        None
    } else {
        Some(pass.lock().await)
    };
    let finish_early = Arc::new(AtomicBool::new(false));
    let mut answered = std::pin::pin!(engine.ask(viewer, query, finish_early.clone()));
    tokio::select! {
        answer = &mut answered => return Ok(answer),
        _ = reader.read_u8() => finish_early.store(true, Ordering::Relaxed),
    }
    Ok(answered.await)
}
