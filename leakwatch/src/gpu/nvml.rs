//! One reading of every device, by the newest calls that the driver has.

use std::collections::BTreeMap;
use std::path::Path;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlMemory_t, nvmlProcessInfo_v1_t, nvmlReturn_t};

use super::Silence;
use crate::observation::{Gpu, Pid};

/// Drivers install only the versioned name.
const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";
const MAX_PROCESSES: usize = 1024;

type Listing = Result<Vec<(Pid, Option<u64>)>, NvmlError>;
type FirstListingCall = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut nvmlProcessInfo_v1_t) -> nvmlReturn_t;

pub fn connect(library: Option<&Path>) -> Result<Nvml, Silence> {
    Nvml::builder().lib_path(library.unwrap_or(Path::new(DEFAULT_LIBRARY)).as_os_str()).init().map_err(|error| {
        match error {
            NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded => Silence::NoDriver(error.to_string()),
            _ => Silence::Failed(error.to_string()),
        }
    })
}

pub fn read(nvml: &Nvml) -> Result<Vec<Gpu>, NvmlError> {
    let mut found = Vec::new();
    for index in 0..nvml.device_count()? {
        let Ok(device) = nvml.device_by_index(index) else {
            found.push(Gpu { name: index.to_string(), ..Gpu::default() });
            continue;
        };
        if !device.mig_mode().is_ok_and(|mode| mode.current == 1) {
            found.push(read_device(index.to_string(), &device));
            continue;
        }
        // Each instance has its own memory to run out of. Slots without one are no error.
        let instances = (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|slot| Some((slot, device.mig_device_by_index(slot).ok()?)));
        found.extend(instances.map(|(slot, instance)| read_device(format!("{index}:{slot}"), &instance)));
    }
    Ok(found)
}

fn read_device(name: String, device: &Device) -> Gpu {
    let library = device.nvml().lib();
    let oldest = |call: Option<&FirstListingCall>| first_listing(device, call.ok_or(NvmlError::FunctionNotFound)?);
    let compute = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
    let compute = compute.map(listing).or_else(|_| oldest(library.nvmlDeviceGetComputeRunningProcesses.as_ref().ok()));
    let graphics = device.running_graphics_processes().or_else(|_| device.running_graphics_processes_v2());
    let graphics =
        graphics.map(listing).or_else(|_| oldest(library.nvmlDeviceGetGraphicsRunningProcesses.as_ref().ok()));
    let mps = device.mps_running_compute_processes().map(listing);
    let mps = mps.or_else(|_| oldest(library.nvmlDeviceGetMPSComputeRunningProcesses.as_ref().ok()));
    let processes = compute.map(|compute| {
        // A process in several lists has the same total in each, where it has one.
        let mut processes: BTreeMap<Pid, Option<u64>> = BTreeMap::new();
        for (pid, bytes) in [compute, graphics.unwrap_or_default(), mps.unwrap_or_default()].concat() {
            processes.entry(pid).and_modify(|known| *known = bytes.max(*known)).or_insert(bytes);
        }
        processes
    });
    let memory = device
        .memory_info()
        .map(|memory| [memory.used, memory.free, memory.total])
        .or_else(|_| first_memory_info(device));
    let memory = memory.ok().map(|[used, free, total]| crate::observation::GpuCapacity { used, free, total });
    Gpu { name, uuid: device.uuid().unwrap_or_default(), memory, processes: processes.ok() }
}

fn listing(processes: Vec<ProcessInfo>) -> Vec<(Pid, Option<u64>)> {
    let entry = |process: ProcessInfo| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
        UsedGpuMemory::Unavailable => (process.pid, None),
    };
    processes.into_iter().map(entry).collect()
}

/// nvml-wrapper has no method for the first version of these calls, which every driver has.
fn first_listing(device: &Device, call: &FirstListingCall) -> Listing {
    // Twice the room, since some drivers wrote the larger entries of later versions.
    let mut entries = vec![nvmlProcessInfo_v1_t { pid: 0, usedGpuMemory: 0 }; 2 * MAX_PROCESSES];
    let mut count = MAX_PROCESSES as u32;
    // SAFETY: the handle is valid, and there is room for `count` entries.
    nvml_try(unsafe { call(device.handle(), &mut count, entries.as_mut_ptr()) })?;
    Ok(entries
        .iter()
        .take(count as usize)
        .map(|entry| (entry.pid, Some(entry.usedGpuMemory).filter(|bytes| *bytes != u64::MAX)))
        .collect())
}

fn first_memory_info(device: &Device) -> Result<[u64; 3], NvmlError> {
    let (call, mut memory) =
        (nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?, nvmlMemory_t { total: 0, free: 0, used: 0 });
    // SAFETY: the handle and the pointer are valid.
    nvml_try(unsafe { call(device.handle(), &mut memory) })?;
    Ok([memory.used, memory.free, memory.total])
}
