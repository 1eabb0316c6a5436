//! GPU memory from NVML, read on a thread of its own so that a call that hangs holds up nothing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::clock;
use crate::observation::{Pid, Seconds};

/// Drivers install only the versioned name.
const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";
const POLL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);
const STALE_AFTER: Seconds = 10.0;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
    /// Used and total; `None` if the query failed.
    pub memory_bytes: Option<(u64, u64)>,
    /// Those whose use the driver will tell.
    pub processes: BTreeMap<Pid, u64>,
}

pub fn connect(library: Option<&Path>) -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path(library.unwrap_or(Path::new(DEFAULT_LIBRARY)).as_os_str()).init()
}

/// A device that cannot be reached is left out.
pub fn read(nvml: &Nvml) -> Result<Vec<Gpu>, NvmlError> {
    Ok((0..nvml.device_count()?).filter_map(|index| read_device(index, &nvml.device_by_index(index).ok()?)).collect())
}

fn read_device(index: u32, device: &Device) -> Option<Gpu> {
    let compute = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
    let graphics = device.running_graphics_processes().or_else(|_| device.running_graphics_processes_v2());
    // A process in both lists has the same total in each.
    let processes = compute.into_iter().chain(graphics).flatten().filter_map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
        UsedGpuMemory::Unavailable => None,
    });
    let memory_bytes = device.memory_info().ok().map(|memory| (memory.used, memory.total));
    Some(Gpu { index, uuid: device.uuid().ok()?, memory_bytes, processes: processes.collect() })
}

type Reading = (Seconds, Vec<Gpu>);

#[derive(Clone)]
pub struct GpuMonitor(Arc<Mutex<Option<Reading>>>);

impl GpuMonitor {
    pub fn start(library: Option<PathBuf>) -> std::io::Result<Self> {
        let monitor = Self(Arc::default());
        let shared = monitor.clone();
        std::thread::Builder::new().name("nvml".into()).spawn(move || shared.poll_forever(library.as_deref()))?;
        Ok(monitor)
    }

    fn poll_forever(&self, library: Option<&Path>) {
        let publish = |reading| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = reading;
        let mut last_cause = String::new();
        loop {
            let Err(error) = connect(library).and_then(|nvml| -> Result<std::convert::Infallible, _> {
                loop {
                    let devices = read(&nvml)?;
                    publish(Some((clock::now(), devices)));
                    std::thread::sleep(POLL);
                }
            });
            publish(None);
            if std::mem::replace(&mut last_cause, error.to_string()) != last_cause {
                log::info!("no GPU figures: {last_cause}");
            }
            std::thread::sleep(RETRY);
        }
    }

    /// `None` without a driver, and while a call into it hangs.
    pub fn latest(&self) -> Option<Vec<Gpu>> {
        let reading = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        reading.as_ref().filter(|(time, _)| clock::now() - time < STALE_AFTER).map(|(_, devices)| devices.clone())
    }
}
