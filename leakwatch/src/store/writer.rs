//! Writes on a thread of its own, so that a slow or full disk holds up nothing, and tries again
//! what could not be written.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::{Database, Retention, StoreError};
use crate::analysis::policy::job::History;
use crate::observation::Uid;
use crate::report::Report;

const RETRY: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 256;

/// What the engine wants kept. A job with no history has ended.
pub enum Update {
    Report {
        owner: Uid,
        report: Arc<Report>,
    },
    History {
        job_id: String,
        past: Option<Box<History>>,
    },
}

enum Order {
    Keep(Update),
    /// Answered once everything before it has been tried.
    Flush(mpsc::Sender<()>),
}

struct Shared {
    folder: PathBuf,
    database: Mutex<Option<Database>>,
    is_up: AtomicBool,
    lost: AtomicU64,
}

#[derive(Clone)]
pub struct Store {
    orders: mpsc::SyncSender<Order>,
    shared: Arc<Shared>,
}

impl Store {
    pub fn start(folder: PathBuf, retention: Retention) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            folder,
            database: Mutex::new(None),
            is_up: AtomicBool::new(true),
            lost: AtomicU64::new(0),
        });
        let ((orders, queue), for_thread) = (mpsc::sync_channel(MAX_WAITING), shared.clone());
        std::thread::Builder::new()
            .name("store".into())
            .spawn(move || for_thread.serve(&queue, retention))?;
        Ok(Self { orders, shared })
    }

    pub fn keep(&self, update: Update) {
        if let Err(mpsc::TrySendError::Full(Order::Keep(Update::Report { .. }))) =
            self.orders.try_send(Order::Keep(update))
        {
            self.shared.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn flush(&self, last: Vec<Update>) {
        let (done, wait) = mpsc::channel();
        last.into_iter()
            .map(Order::Keep)
            .chain([Order::Flush(done)])
            .for_each(|order| drop(self.orders.send(order)));
        let _ = wait.recv();
    }

    /// Blocks for as long as the disk takes.
    pub fn with<T>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.shared.with(work)
    }

    pub fn is_up(&self) -> bool {
        self.shared.is_up.load(Ordering::Relaxed)
    }

    pub fn reports_lost(&self) -> u64 {
        self.shared.lost.load(Ordering::Relaxed)
    }
}

impl Shared {
    fn with<T>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut slot = self.database.lock().unwrap_or_else(PoisonError::into_inner);
        let database = slot
            .take()
            .map_or_else(|| Database::open(&self.folder), Ok)?;
        let result = work(&database);
        // Opening a corrupt one again sets it aside.
        *slot = (!matches!(result, Err(StoreError::Corrupt(_)))).then_some(database);
        result
    }

    fn serve(&self, queue: &mpsc::Receiver<Order>, retention: Retention) {
        let (mut waiting, mut last_cause) = (VecDeque::new(), String::new());
        let mut order = Err(RecvTimeoutError::Timeout);
        loop {
            let mut flushed = None;
            match order {
                Ok(Order::Keep(update)) => self.enqueue(&mut waiting, update),
                Ok(Order::Flush(done)) => flushed = Some(done),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let result =
                self.with(|database| write(database, &mut waiting).and(database.prune(retention)));
            self.is_up.store(result.is_ok(), Ordering::Relaxed);
            let cause = result
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default();
            match &*cause {
                _ if cause == last_cause => {}
                "" => log::info!("reports are being saved again"),
                cause => log::error!("reports wait in memory, because {cause}"),
            }
            drop(flushed);
            order = queue.recv_timeout(if cause.is_empty() { 720 * RETRY } else { RETRY });
            last_cause = cause;
        }
    }

    /// A newer version replaces one that still waits.
    fn enqueue(&self, waiting: &mut VecDeque<Update>, update: Update) {
        waiting.retain(|older| match (older, &update) {
            (Update::Report { report: old, .. }, Update::Report { report: new, .. }) => {
                old.job_id != new.job_id || old.ended.is_some()
            }
            (Update::History { job_id: old, .. }, Update::History { job_id: new, .. }) => {
                old != new
            }
            _ => true,
        });
        if waiting.len() >= MAX_WAITING {
            let history = waiting
                .iter()
                .position(|older| matches!(older, Update::History { .. }));
            self.lost
                .fetch_add(history.is_none().into(), Ordering::Relaxed);
            waiting.remove(history.unwrap_or(0));
        }
        waiting.push_back(update);
    }
}

fn write(database: &Database, waiting: &mut VecDeque<Update>) -> Result<(), StoreError> {
    while let Some(update) = waiting.front() {
        match update {
            Update::Report { owner, report } => database.save_report(*owner, report)?,
            Update::History { job_id, past } => database.save_past(job_id, past.as_deref())?,
        }
        waiting.pop_front();
    }
    Ok(())
}
