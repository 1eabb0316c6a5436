//! Runs the engine on its own thread, and lets async code ask it things.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use anyhow::Result;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::oneshot;

use super::Settings;
use crate::api::{Answer, Query};
use crate::clock;
use crate::engine::{Engine, EngineError, Inspection, Snapshot};
use crate::observation::Seconds;

const MAX_QUEUED_QUERIES: usize = 128;
const SNAPSHOT_INTERVAL: Seconds = 1.0;

struct Request {
    query: Query,
    finish_early: Arc<AtomicBool>,
    reply: tokio::sync::mpsc::Sender<Answer>,
}

struct Shared {
    snapshot: Mutex<Arc<Snapshot>>,
    wake: OwnedFd,
    stopping: AtomicBool,
}

#[derive(Clone)]
pub struct EngineHandle {
    requests: mpsc::SyncSender<Request>,
    shared: Arc<Shared>,
}

impl EngineHandle {
    /// The receiver completes when the engine has stopped, for whatever reason.
    pub fn start(settings: &Settings) -> Result<(Self, oneshot::Receiver<()>)> {
        let engine = Engine::start(settings.scope.clone(), true)?;
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let shared = Arc::new(Shared {
            snapshot: Mutex::new(Arc::new(engine.snapshot())),
            wake,
            stopping: AtomicBool::new(false),
        });
        let ((requests, queue), (running, stopped)) = (mpsc::sync_channel(MAX_QUEUED_QUERIES), oneshot::channel());
        let (for_thread, min_growth) = (shared.clone(), settings.min_growth);
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            drive(engine, &queue, &for_thread, min_growth);
            drop(running);
        })?;
        Ok((Self { requests, shared }, stopped))
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.shared.wake, &1_u64.to_ne_bytes());
    }

    pub fn stop(&self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.wake();
    }

    pub async fn ask(&self, query: Query, finish_early: Arc<AtomicBool>) -> Answer {
        let (reply, mut replies) = tokio::sync::mpsc::channel(1);
        if self.requests.try_send(Request { query, finish_early, reply }).is_err() {
            return Answer::Error("the daemon has too many queries waiting: try again shortly".into());
        }
        self.wake();
        replies
            .recv()
            .await
            .unwrap_or_else(|| Answer::Error("the daemon is shutting down: try again without it".into()))
    }
}

fn drive(mut engine: Engine, queue: &mpsc::Receiver<Request>, shared: &Shared, min_growth: u64) {
    let mut published = clock::now();
    while !shared.stopping.load(Ordering::Relaxed) {
        engine.step(Some(shared.wake.as_fd()));
        let _ = rustix::io::read(&shared.wake, &mut [0; 8]);
        for request in queue.try_iter().take(MAX_QUEUED_QUERIES) {
            let reply = request.reply.clone();
            let answer = handle(&mut engine, request, min_growth).unwrap_or_else(|error| match error {
                EngineError::OutOfScope(_) => Some(Answer::OutOfScope),
                error => Some(Answer::Error(error.to_string())),
            });
            answer.into_iter().for_each(|answer| drop(reply.try_send(answer)));
        }
        if clock::now() - published >= SNAPSHOT_INTERVAL {
            let snapshot = Arc::new(engine.snapshot());
            published = snapshot.taken;
            *shared.snapshot.lock().unwrap_or_else(PoisonError::into_inner) = snapshot;
        }
    }
    engine.shut_down();
}

/// `None` if the answer comes later.
fn handle(engine: &mut Engine, request: Request, default_min_growth: u64) -> Result<Option<Answer>, EngineError> {
    let Request { query, finish_early, reply } = request;
    Ok(match query {
        Query::Ping => Some(Answer::Pong { version: env!("CARGO_PKG_VERSION").into(), pid: std::process::id() }),
        Query::Inspect { pid, seconds: None, min_growth, .. } => {
            Some(Answer::Report(Box::new(engine.report_now(pid, min_growth.unwrap_or(default_min_growth))?)))
        }
        Query::Inspect { budget, .. } if !(budget > 0.0 && budget <= 1.0) => {
            Some(Answer::Error("the budget must be above 0% and up to 100%".into()))
        }
        Query::Inspect { pid, seconds, budget, min_growth } => {
            let deliver = Box::new(move |report| drop(reply.try_send(Answer::Report(Box::new(report)))));
            engine.inspect(Inspection {
                pid,
                seconds,
                budget,
                min_growth: min_growth.unwrap_or(default_min_growth),
                finish_early,
                deliver,
            })?;
            None
        }
    })
}
