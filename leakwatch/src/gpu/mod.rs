//! GPU memory from NVML, read on a thread of its own so that a call that hangs holds up nothing.

mod nvml;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::clock;
use crate::observation::{Gpu, Seconds};

const POLL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
const STALE_AFTER: Seconds = 8.0;

pub struct Reading {
    pub time: Seconds,
    pub devices: Vec<Gpu>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Silence {
    #[error("{0}")]
    NoDriver(String),
    #[error("{0}")]
    Failed(String),
    #[error("a call into NVML hangs")]
    Hangs,
}

struct State {
    /// When NVML last returned.
    heard: Seconds,
    /// `None` before its first answer.
    answer: Option<Result<Arc<Reading>, Silence>>,
}

#[derive(Clone)]
pub struct GpuMonitor(Arc<Mutex<State>>);

impl GpuMonitor {
    pub fn start(library: Option<PathBuf>) -> std::io::Result<Self> {
        let monitor = Self(Arc::new(Mutex::new(State { heard: clock::now(), answer: None })));
        let state = Arc::downgrade(&monitor.0);
        std::thread::Builder::new().name("nvml".into()).spawn(move || poll(library.as_deref(), &state))?;
        Ok(monitor)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` until NVML has answered, or has taken too long to.
    pub fn answer(&self) -> Option<Result<Arc<Reading>, Silence>> {
        let state = self.state();
        if clock::now() - state.heard > STALE_AFTER { Some(Err(Silence::Hangs)) } else { state.answer.clone() }
    }

    pub fn latest(&self) -> Option<Arc<Reading>> {
        self.answer()?.ok()
    }
}

/// Goes on while anyone listens. A driver may be installed, or reloaded, at any time.
fn poll(library: Option<&Path>, state: &Weak<Mutex<State>>) {
    let (mut connection, mut last_cause) = (None, String::new());
    loop {
        let connected = connection.take().map_or_else(|| nvml::connect(library), Ok);
        let answer = connected.and_then(|nvml| {
            let devices = nvml::read(&nvml).map_err(|error| Silence::Failed(error.to_string()))?;
            connection = Some(nvml);
            Ok(Arc::new(Reading { time: clock::now(), devices }))
        });
        let cause = answer.as_ref().err().map(Silence::to_string).unwrap_or_default();
        match &answer {
            Err(Silence::NoDriver(_)) if library.is_none() => {}
            Err(_) if cause != last_cause => log::info!("no GPU figures: {cause}"),
            _ => {}
        }
        let Some(monitor) = state.upgrade().map(GpuMonitor) else { return };
        *monitor.state() = State { heard: clock::now(), answer: Some(answer) };
        std::thread::sleep(if cause.is_empty() { POLL } else { RETRY });
        last_cause = cause;
    }
}
