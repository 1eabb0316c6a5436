//! Keeps the GPU probes on one process until they have used up their allowance. They have a thread
//! for each process, so that they close on time whatever the engine is busy with.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use leakwatch_common::device_call::{
    ALLOCATE, FREE, MAP, MASK, REGISTER, REPORT, SPACE_SHIFT, UNMAP,
};
use leakwatch_common::{EPOCH_SHIFT, GpuProbeState, space};

use super::attach::{Handler, Located, Method, ProbeSet, close_in};
use super::bpf::Plain;
use super::calibration::Calibration;
use super::helper::Link;
use super::refusal::Refusal;
use crate::clock;
use crate::observation::{GpuProbeReading, Pid, STACK_COST, Seconds};
use crate::stacks::Binary;
use crate::target::Process;

const POLL: Duration = Duration::from_millis(5);
/// Of reading a few Python frames, which about every second call does.
const FINGERPRINT_COST: Seconds = 0.2e-6;

/// The driver's functions are C, and do not throw; PyTorch's needs no return probe.
const FUNCTIONS: [(&str, u64, u32); 21] = [
    (
        "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
        REPORT,
        space::TENSOR,
    ),
    // In older versions of PyTorch the totals are signed.
    (
        "_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE",
        REPORT,
        space::TENSOR,
    ),
    ("cuMemAlloc_v2", ALLOCATE, space::DRIVER),
    (
        "cuMemAllocPitch_v2",
        ALLOCATE | leakwatch_common::device_call::PITCHED,
        space::DRIVER,
    ),
    ("cuMemAllocManaged", ALLOCATE, space::DRIVER),
    ("cuMemAllocAsync", ALLOCATE, space::DRIVER),
    ("cuMemAllocAsync_ptsz", ALLOCATE, space::DRIVER),
    ("cuMemAllocFromPoolAsync", ALLOCATE, space::DRIVER),
    ("cuMemAllocFromPoolAsync_ptsz", ALLOCATE, space::DRIVER),
    ("cuMemFree_v2", FREE, space::DRIVER),
    ("cuMemFreeAsync", FREE, space::DRIVER),
    ("cuMemFreeAsync_ptsz", FREE, space::DRIVER),
    ("cuMemCreate", ALLOCATE, space::HANDLE),
    ("cuMemRelease", FREE, space::HANDLE),
    ("cuMemMap", MAP, space::HANDLE),
    ("cuMemUnmap", UNMAP, space::HANDLE),
    ("cuMemHostAlloc", ALLOCATE, space::PINNED),
    ("cuMemAllocHost_v2", ALLOCATE, space::PINNED),
    ("cuMemHostRegister_v2", REGISTER, space::PINNED),
    ("cuMemFreeHost", FREE, space::PINNED),
    ("cuMemHostUnregister", FREE, space::PINNED),
];

/// libc10 or libcuda.
pub fn is_gpu_library(binary: &Binary) -> bool {
    ["libc10.so", "libcuda.so"]
        .iter()
        .any(|name| binary.name().starts_with(name))
}

/// This disassembles the library, which takes seconds for libcuda.
pub fn locate_gpu_probes(library: Arc<Binary>) -> Option<Located> {
    let entry = |(name, call, space): &(&'static str, u64, u32)| {
        Some((
            *name,
            library.exported(name)?,
            call | u64::from(*space) << SPACE_SHIFT,
        ))
    };
    let entries: Vec<_> = FUNCTIONS.iter().filter_map(entry).collect();
    Located::place(library, &entries, 5)
}

/// PyTorch's CUDA allocator calls this once it has given up, with the size, its totals and the device.
pub fn locate_out_of_memory(library: Arc<Binary>) -> Option<Located> {
    const NAMES: [&str; 2] = [
        "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
        "_ZN3c1027reportOutOfMemoryToProfilerElllNS_6DeviceE",
    ];
    let entry = NAMES
        .into_iter()
        .find_map(|name| Some((name, library.exported(name)?, 0)))?;
    Located::place(library, &[entry], 4)
}

/// It costs nothing until it is hit, so it stays until it is dropped.
pub struct OutOfMemoryProbe {
    _keeps_thread: std::sync::mpsc::Sender<()>,
}

/// What the GPU probes of all processes share.
pub struct GpuProber {
    pub(super) method: Method,
    pub(super) states: Mutex<HashMap<MapData, Pid, Plain<GpuProbeState>>>,
}

impl GpuProber {
    fn states(&self) -> MutexGuard<'_, HashMap<MapData, Pid, Plain<GpuProbeState>>> {
        self.states.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// On a thread of its own, since a job can hold up the attaching.
    pub fn watch_out_of_memory(
        self: &Arc<Self>,
        process: Arc<Process>,
        library: ProbeSet,
    ) -> std::io::Result<OutOfMemoryProbe> {
        let ((sender, dropped), prober) = (std::sync::mpsc::channel(), self.clone());
        let keep = move || match prober.method.attach(
            library.file.as_raw_fd(),
            &library.points,
            process.pid(),
            Handler::DeviceFull,
        ) {
            // The pid could have passed to another process just before.
            Ok(_links) if process.is_alive() => _ = dropped.recv(),
            Ok(_) => {}
            Err(error) => log::debug!("no probe on CUDA's out-of-memory errors: {error:#}"),
        };
        std::thread::Builder::new()
            .name("gpu_probes".into())
            .spawn(keep)?;
        Ok(OutOfMemoryProbe {
            _keeps_thread: sender,
        })
    }

    pub fn open(
        self: &Arc<Self>,
        process: Arc<Process>,
        libraries: Vec<ProbeSet>,
        calibration: Calibration,
        allowance: Seconds,
    ) -> std::io::Result<GpuProbes> {
        let shared = Arc::new(Shared {
            allowance: AtomicU64::new(allowance.to_bits()),
            latest: Mutex::default(),
            highest: Mutex::default(),
            blind_to_driver: OnceLock::new(),
        });
        let session = Session {
            gpu_prober: self.clone(),
            process,
            libraries,
            calibration,
            shared: shared.clone(),
        };
        let thread = std::thread::Builder::new()
            .name("gpu_probes".into())
            .spawn(move || session.run())?;
        Ok(GpuProbes {
            shared,
            thread: Some(thread),
        })
    }
}

struct Shared {
    /// The bits of how much stall the set of GPU probes may cause in all.
    allowance: AtomicU64,
    latest: Mutex<Option<GpuProbeReading>>,
    highest: Mutex<(Seconds, u64)>,
    blind_to_driver: OnceLock<Refusal>,
}

pub struct GpuProbes {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Result<(), Refusal>>>,
}

impl GpuProbes {
    /// `None` while it is being attached.
    pub fn reading(&self) -> Option<GpuProbeReading> {
        self.shared
            .latest
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// When its tensors took the most, and how much that was.
    pub fn highest(&self) -> (Seconds, u64) {
        *self
            .shared
            .highest
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn allow(&self, total_stall: Seconds) {
        self.shared
            .allowance
            .store(total_stall.to_bits(), Ordering::Relaxed);
    }

    pub fn close(&self) {
        self.allow(-1.0);
    }

    /// Why the driver's functions were left alone, if they were.
    pub fn blind_to_driver(&self) -> Option<&Refusal> {
        self.shared.blind_to_driver.get()
    }

    /// Once its probes are gone.
    pub fn outcome(&mut self) -> Option<Result<(), Refusal>> {
        Some(
            self.thread
                .take_if(|thread| thread.is_finished())?
                .join()
                .unwrap_or(Err(Refusal::Ended)),
        )
    }
}

impl Drop for GpuProbes {
    fn drop(&mut self) {
        self.close();
    }
}

struct Session {
    gpu_prober: Arc<GpuProber>,
    process: Arc<Process>,
    libraries: Vec<ProbeSet>,
    calibration: Calibration,
    shared: Arc<Shared>,
}

impl Session {
    fn run(self) -> Result<(), Refusal> {
        let (pid, session) = (self.process.pid(), fastrand::u64(1..));
        let links = self.attach()?;
        // Only now do the programs act, so no block is recorded whose free could be missed.
        let started = self.gpu_prober.states().insert(
            pid,
            Plain(GpuProbeState {
                session,
                ..bytemuck::Zeroable::zeroed()
            }),
            0,
        );
        let mut reading = GpuProbeReading {
            pid,
            session,
            opened: clock::now(),
            ..GpuProbeReading::default()
        };
        while self.has_allowance_left(&mut reading) {
            std::thread::sleep(POLL);
        }
        let _ = self.gpu_prober.states().remove(&pid);
        let closing = clock::now();
        std::thread::scope(|scope| close_in(scope, links));
        if !self.gpu_prober.method.closes_at_once() {
            reading.stall *= 1.0 + (clock::now() - closing) / (closing - reading.opened);
            self.publish(&reading);
        }
        Ok(started.map_err(anyhow::Error::from)?)
    }

    fn attach(&self) -> Result<Vec<Link>, Refusal> {
        let (pid, mut links) = (self.process.pid(), Vec::new());
        for library in &self.libraries {
            let returning: Vec<_> = library
                .points
                .iter()
                .copied()
                .filter(|point| [ALLOCATE, REGISTER].contains(&(point.cookie & MASK)))
                .collect();
            if let (false, Err(reason)) = (
                returning.is_empty(),
                self.calibration.allows_return_probes(&self.process),
            ) {
                let _ = self.shared.blind_to_driver.set(reason);
                continue;
            }
            for (handler, points) in [
                (Handler::DeviceReturn, &returning[..]),
                (Handler::DeviceCall, &library.points[..]),
            ] {
                if !points.is_empty() {
                    let attached = self.gpu_prober.method.attach(
                        library.file.as_raw_fd(),
                        points,
                        pid,
                        handler,
                    );
                    // The pid could have passed to another process just before.
                    links.extend(if self.process.is_alive() {
                        attached?
                    } else {
                        return Err(Refusal::Ended);
                    });
                }
            }
        }
        Ok(links)
    }

    /// Updates the reading on the way.
    fn has_allowance_left(&self, reading: &mut GpuProbeReading) -> bool {
        let Ok(Plain(state)) = self.gpu_prober.states().get(&reading.pid, 0) else {
            return false;
        };
        *self
            .shared
            .highest
            .lock()
            .unwrap_or_else(PoisonError::into_inner) =
            (state.highest_nanoseconds as f64 / 1e9, state.highest);
        reading.time = clock::now();
        reading.stall =
            self.calibration
                .traps([state.emulated_hits, state.stepped_hits, state.return_hits])
                + (state.emulated_hits + state.stepped_hits) as f64 * FINGERPRINT_COST
                + state.stacks as f64 * STACK_COST;
        let epoch = (reading.time * 1e9) as u64 >> EPOCH_SHIFT;
        let used = (0..)
            .zip(state.devices)
            .filter(|(_, device)| device.epoch != 0);
        reading.totals = used
            .map(|(index, device)| {
                (
                    index,
                    if device.epoch == epoch {
                        device.lowest
                    } else {
                        device.allocated
                    },
                    device.reserved,
                )
            })
            .collect();
        self.publish(reading);
        reading.stall < f64::from_bits(self.shared.allowance.load(Ordering::Relaxed))
    }

    fn publish(&self, reading: &GpuProbeReading) {
        *self
            .shared
            .latest
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Some(reading.clone());
    }
}
