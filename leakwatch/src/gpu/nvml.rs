//! A client of NVML, and one reading of every device.

use std::path::{Path, PathBuf};

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{NvmlLib, nvmlMemory_t};

use super::processes;
use crate::observation::Gpu;

/// Drivers install only the versioned name.
const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Silence {
    /// Or NVML is turned off. This matters only to a job that uses a GPU.
    #[error("{0}")]
    NoDriver(String),
    #[error("{0}")]
    Failed(String),
    #[error("a call into NVML hangs")]
    Hangs,
}

pub struct Client {
    path: PathBuf,
    connection: Option<Nvml>,
    /// Keeps the library loaded between connections, so that what it sets up once is not set up
    /// thousands of times a day. A loaded library holds no device.
    library: Option<NvmlLib>,
}

impl Client {
    pub fn new(path: Option<&Path>) -> Self {
        Self {
            path: path.unwrap_or(Path::new(DEFAULT_LIBRARY)).to_owned(),
            connection: None,
            library: None,
        }
    }

    /// Connects if need be. A failure unloads the library, since a new driver comes with a new one.
    pub fn read(&mut self) -> Result<Vec<Gpu>, Silence> {
        let library = self.library.take();
        let nvml = self
            .connection
            .take()
            .map_or_else(|| connect(&self.path), Ok)?;
        let devices = read(&nvml).map_err(|error| Silence::Failed(error.to_string()))?;
        // SAFETY: the library is loaded already, so this runs none of its code.
        self.library = library.or_else(|| unsafe { NvmlLib::new(&self.path) }.ok());
        self.connection = Some(nvml);
        Ok(devices)
    }

    /// Calls `nvmlShutdown`, which lets go of every device.
    pub fn shut_down(&mut self) {
        self.connection = None;
    }
}

fn connect(library: &Path) -> Result<Nvml, Silence> {
    Nvml::builder()
        .lib_path(library.as_os_str())
        .init()
        .map_err(|error| match error {
            NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded => {
                Silence::NoDriver(error.to_string())
            }
            _ => Silence::Failed(error.to_string()),
        })
}

fn read(nvml: &Nvml) -> Result<Vec<Gpu>, NvmlError> {
    let mut found = Vec::new();
    for index in 0..nvml.device_count()? {
        let Ok(device) = nvml.device_by_index(index) else {
            found.push(Gpu {
                name: index.to_string(),
                ..Gpu::default()
            });
            continue;
        };
        if !device.mig_mode().is_ok_and(|mode| mode.current == 1) {
            found.push(read_device(index.to_string(), &device));
            continue;
        }
        // Each instance has its own memory to run out of. Slots without one are no error.
        let instances = (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|slot| Some((slot, device.mig_device_by_index(slot).ok()?)));
        found.extend(
            instances.map(|(slot, instance)| read_device(format!("{index}:{slot}"), &instance)),
        );
    }
    Ok(found)
}

fn read_device(name: String, device: &Device) -> Gpu {
    let memory = device
        .memory_info()
        .map(|memory| [memory.used, memory.free, memory.total])
        .or_else(|_| first_memory_info(device));
    let memory = memory
        .ok()
        .map(|[used, free, total]| crate::observation::GpuCapacity { used, free, total });
    Gpu {
        name,
        uuid: device.uuid().unwrap_or_default(),
        memory,
        processes: processes::on(device).ok(),
    }
}

fn first_memory_info(device: &Device) -> Result<[u64; 3], NvmlError> {
    let (call, mut memory) = (
        nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?,
        nvmlMemory_t {
            total: 0,
            free: 0,
            used: 0,
        },
    );
    // SAFETY: the handle and the pointer are valid.
    nvml_try(unsafe { call(device.handle(), &mut memory) })?;
    Ok([memory.used, memory.free, memory.total])
}
