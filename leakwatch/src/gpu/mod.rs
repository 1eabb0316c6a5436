//! GPU memory from NVML, read on a thread of its own so that a call that hangs holds up nothing.
//!
//! An open NVML client blocks a GPU reset, a MIG change and a driver reload, so NVML stays open only
//! while a process uses a GPU.

mod nvml;
mod processes;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

pub use self::nvml::Silence;
use crate::clock;
use crate::observation::{Gpu, Seconds};

const POLL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
/// Between readings while no process uses a GPU. Each opens NVML anew, which can wake every device.
const IDLE_POLL: Duration = Duration::from_secs(10);
/// An answer that is this late counts as a hang.
const PATIENCE: Seconds = 8.0;
/// In place of the library's path.
const OFF: &str = "none";

pub fn is_off(library: Option<&Path>) -> bool {
    library.is_some_and(|path| path.as_os_str().eq_ignore_ascii_case(OFF))
}

pub struct Reading {
    pub time: Seconds,
    pub devices: Vec<Gpu>,
}

struct State {
    /// When NVML is, or was, next to be asked.
    due: Seconds,
    /// `None` before its first answer.
    answer: Option<Result<Arc<Reading>, Silence>>,
}

#[derive(Clone)]
pub struct GpuMonitor(Arc<Mutex<State>>);

impl GpuMonitor {
    pub fn start(library: Option<PathBuf>) -> std::io::Result<Self> {
        if is_off(library.as_deref()) {
            let answer = Some(Err(Silence::NoDriver(format!(
                "it is turned off by --nvml-library {OFF}"
            ))));
            return Ok(Self(Arc::new(Mutex::new(State {
                due: Seconds::INFINITY,
                answer,
            }))));
        }
        let monitor = Self(Arc::new(Mutex::new(State {
            due: clock::now(),
            answer: None,
        })));
        let state = Arc::downgrade(&monitor.0);
        std::thread::Builder::new()
            .name("nvml".into())
            .spawn(move || poll(library.as_deref(), &state))?;
        Ok(monitor)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` until NVML has answered, or has taken too long to.
    pub fn answer(&self) -> Option<Result<Arc<Reading>, Silence>> {
        let state = self.state();
        if clock::now() - state.due > PATIENCE {
            Some(Err(Silence::Hangs))
        } else {
            state.answer.clone()
        }
    }

    /// Waits for it.
    pub fn first_answer(&self) -> Result<Arc<Reading>, Silence> {
        loop {
            match self.answer() {
                Some(answer) => return answer,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    pub fn latest(&self) -> Option<Arc<Reading>> {
        self.answer()?.ok()
    }
}

/// Goes on while anyone listens. A driver may be installed, or reloaded, at any time.
fn poll(library: Option<&Path>, state: &Weak<Mutex<State>>) {
    let mut client = nvml::Client::new(library);
    let mut last_cause = String::new();
    loop {
        let answer = client.read().map(|devices| {
            Arc::new(Reading {
                time: clock::now(),
                devices,
            })
        });
        let pause = match &answer {
            Ok(reading) if reading.devices.iter().any(is_in_use) => POLL,
            Ok(_) => {
                client.shut_down();
                IDLE_POLL
            }
            Err(_) => RETRY,
        };
        let cause = answer
            .as_ref()
            .err()
            .map(Silence::to_string)
            .unwrap_or_default();
        match &answer {
            Err(Silence::NoDriver(_)) if library.is_none() => {}
            Err(_) if cause != last_cause => log::info!("no GPU figures: {cause}"),
            _ => {}
        }
        let Some(monitor) = state.upgrade().map(GpuMonitor) else {
            return;
        };
        *monitor.state() = State {
            due: clock::now() + pause.as_secs_f64(),
            answer: Some(answer),
        };
        drop(monitor);
        std::thread::sleep(pause);
        last_cause = cause;
    }
}

/// A device that does not answer is not in use: it is the one that needs a reset.
fn is_in_use(device: &Gpu) -> bool {
    device
        .processes
        .as_ref()
        .is_some_and(|processes| !processes.is_empty())
}
