//! Runs the engine on its own thread, and lets async code ask it things.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use anyhow::Result;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::oneshot;

use super::queries::{self, Request, Terms};
use crate::api::{Answer, Query};
use crate::clock;
use crate::config::Settings;
use crate::engine::{Engine, Snapshot};
use crate::gpu::GpuMonitor;
use crate::observation::{Seconds, Uid};
use crate::store::Store;

const MAX_QUEUED_QUERIES: usize = 256;
const SNAPSHOT_INTERVAL: Seconds = 1.0;
/// Queries get no more of each turn of the loop than this, so that they cannot stop the watching.
const QUERY_SLICE: Seconds = 0.1;

struct Shared {
    snapshot: Mutex<Arc<Snapshot>>,
    wake: OwnedFd,
    stopping: AtomicBool,
}

#[derive(Clone)]
pub struct EngineHandle {
    requests: mpsc::SyncSender<Request>,
    shared: Arc<Shared>,
    pub store: Store,
    pub gpus: GpuMonitor,
}

impl EngineHandle {
    /// The receiver completes when the engine has stopped, for whatever reason.
    pub fn start(settings: &Settings) -> Result<(Self, oneshot::Receiver<()>)> {
        let gpus = GpuMonitor::start(settings.nvml_library.clone())?;
        let mut engine = Engine::start_daemon(
            settings.scope.clone(),
            settings.policy.clone(),
            settings.own_code.clone(),
            gpus.clone(),
        )?;
        let store = Store::start(settings.state_dir.clone(), settings.retention)?;
        // The store's thread says why, if this fails.
        for (job_id, past, report) in store
            .with(|database| database.resume(&engine.job_starts()))
            .unwrap_or_default()
        {
            engine.restore(&job_id, past, report);
        }
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let shared = Arc::new(Shared {
            snapshot: Mutex::new(Arc::new(engine.snapshot())),
            wake,
            stopping: AtomicBool::new(false),
        });
        let ((requests, queue), (running, stopped)) =
            (mpsc::sync_channel(MAX_QUEUED_QUERIES), oneshot::channel());
        let terms = Terms {
            min_growth: settings.policy.thresholds.min_growth,
            max_user_budget: settings.max_user_budget,
        };
        let own_code = settings.own_code.clone();
        let (for_thread, store_for_thread) = (shared.clone(), store.clone());
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || {
                drive(
                    engine,
                    &queue,
                    &for_thread,
                    &store_for_thread,
                    terms,
                    &own_code,
                );
                drop(running);
            })?;
        Ok((
            Self {
                requests,
                shared,
                store,
                gpus,
            },
            stopped,
        ))
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared
            .snapshot
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn stop(&self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.shared.wake();
    }

    pub async fn ask(&self, viewer: Uid, query: Query, finish_early: Arc<AtomicBool>) -> Answer {
        let shutting_down =
            || Answer::Error("the daemon is shutting down: try again without it".into());
        if let Query::Saved { id } = query {
            let store = self.store.clone();
            let read =
                move || store.with(|database| Answer::saved(database, viewer, id.as_deref()));
            let answer = tokio::task::spawn_blocking(read)
                .await
                .unwrap_or_else(|_| Ok(shutting_down()));
            return answer.unwrap_or_else(|error| Answer::Error(error.to_string()));
        }
        let (reply, mut replies) = tokio::sync::mpsc::channel(1);
        if self
            .requests
            .try_send(Request {
                viewer,
                query,
                finish_early,
                reply,
            })
            .is_err()
        {
            return Answer::Error(
                "the daemon has too many queries waiting: try again shortly".into(),
            );
        }
        self.shared.wake();
        replies.recv().await.unwrap_or_else(shutting_down)
    }
}

impl Shared {
    fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}

fn drive(
    mut engine: Engine,
    queue: &mpsc::Receiver<Request>,
    shared: &Shared,
    store: &Store,
    terms: Terms,
    own_code: &[PathBuf],
) {
    let mut published = clock::now();
    while !shared.stopping.load(Ordering::Relaxed) {
        engine.step(Some(shared.wake.as_fd()));
        let _ = rustix::io::read(&shared.wake, &mut [0; 8]);
        let deadline = clock::now() + QUERY_SLICE;
        for request in queue.try_iter() {
            queries::answer(&mut engine, request, terms, own_code);
            if clock::now() > deadline {
                shared.wake();
                break;
            }
        }
        engine
            .take_updates()
            .into_iter()
            .for_each(|update| store.keep(update));
        if clock::now() - published >= SNAPSHOT_INTERVAL {
            let snapshot = Arc::new(engine.snapshot());
            published = snapshot.taken;
            *shared
                .snapshot
                .lock()
                .unwrap_or_else(PoisonError::into_inner) = snapshot;
        }
    }
    store.flush(engine.shut_down());
}
