//! Where allocator probes go, and the two ways to attach them.

use std::ffi::CString;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use anyhow::Result;
use aya::Ebpf;
use leakwatch_common::cookie;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::helper::Link;
use super::point::Point;
use super::uprobe_multi::MultiProgram;
use super::uprobe_perf::PerfProgram;
use crate::arch;
use crate::observation::Pid;
use crate::stacks::Binary;

#[derive(Clone, Copy)]
pub(super) enum Handler {
    MallocCall,
    MallocReturn,
    DeviceCall,
    DeviceReturn,
    DeviceFull,
}

/// In the order of [`Handler`].
const HANDLERS: [&str; 5] = [
    "on_call",
    "on_return",
    "on_device_call",
    "on_device_back",
    "on_device_full",
];

/// None of these throws, so a return probe on them cannot break unwinding.
const FUNCTIONS: [(&str, u64); 7] = [
    ("malloc", cookie::MALLOC),
    ("calloc", cookie::CALLOC),
    ("realloc", cookie::REALLOC),
    ("posix_memalign", cookie::POSIX_MEMALIGN),
    ("aligned_alloc", cookie::MEMALIGN),
    ("memalign", cookie::MEMALIGN),
    ("free", cookie::FREE),
];

/// The probe points of one file, as a worker found them.
pub struct Located {
    pub library: Arc<Binary>,
    points: Vec<Point>,
    /// Each function's code from its entry to past its probe, by the file's own addresses.
    pub prologues: Vec<(&'static str, Range<u64>)>,
}

impl Located {
    pub fn allocator(library: Arc<Binary>) -> Option<Self> {
        let entry =
            |(name, cookie): &(&'static str, u64)| Some((*name, library.exported(name)?, *cookie));
        let entries = FUNCTIONS.iter().map(entry).collect::<Option<Vec<_>>>()?;
        Self::place(library, &entries, 3)
    }

    /// From each function's name, address and cookie, and how many arguments the handler reads.
    pub(super) fn place(
        library: Arc<Binary>,
        entries: &[(&'static str, u64, u64)],
        arguments: usize,
    ) -> Option<Self> {
        let (text_address, text) = library.text()?;
        let addresses: Vec<_> = entries.iter().map(|(_, address, _)| *address).collect();
        let placements = arch::probe_placements(text, text_address, &addresses, arguments);
        let (mut points, mut prologues) = (Vec::new(), Vec::new());
        for (placement, (name, entry, function)) in placements.into_iter().zip(entries) {
            let cookie = function
                | if placement.emulated {
                    0
                } else {
                    cookie::STEPPED
                };
            points.push(Point {
                file_offset: library.file_offset(placement.address)?,
                cookie,
            });
            prologues.push((
                *name,
                *entry..placement.address.checked_add(arch::MAX_INSTRUCTION_BYTES)?,
            ));
        }
        // aligned_alloc is often another name for memalign.
        points.sort();
        points.dedup();
        Some(Self {
            library,
            points,
            prologues,
        })
    }

    /// Good for as long as the library stays open in this process.
    pub fn order(&self) -> ProbeOrder {
        ProbeOrder {
            descriptor: self.library.file().as_raw_fd(),
            points: self.points.clone(),
        }
    }
}

/// What a worker asks the engine to attach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeOrder {
    descriptor: RawFd,
    points: Vec<Point>,
}

pub struct ProbeSet {
    /// It is never read: only the kernel looks at the file.
    pub(super) file: OwnedFd,
    pub(super) points: Vec<Point>,
}

impl ProbeOrder {
    pub fn accept(self, worker: Pid) -> std::io::Result<ProbeSet> {
        let path = format!("/proc/{worker}/fd/{}", self.descriptor);
        Ok(ProbeSet {
            file: rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
            points: self.points,
        })
    }
}

/// Of one malloc window: each function's entry and return, less the return of `free`.
pub(super) const WINDOW_PROBES: usize = 2 * FUNCTIONS.len() - 1;

pub enum Method {
    Multi([MultiProgram; HANDLERS.len()]),
    /// One perf event for each probe. They close slowly, and their traps stay until they have.
    PerfEvents(Vec<PerfProgram>),
}

impl Method {
    pub(super) fn best(ebpf: &mut Ebpf) -> Result<Self> {
        anyhow::ensure!(
            !super::is_disabled("uprobes"),
            "turned off in {}",
            super::DISABLE_VARIABLE
        );
        if !super::is_disabled("uprobe-multi") {
            match MultiProgram::load(ebpf, HANDLERS) {
                Ok(programs) => return Ok(Self::Multi(programs)),
                Err(error) => log::debug!("falling back on perf events: {error:#}"),
            }
        }
        Ok(Self::PerfEvents(
            HANDLERS
                .iter()
                .map(|name| PerfProgram::load(ebpf, name))
                .collect::<Result<_>>()?,
        ))
    }

    pub(super) fn describe(&self) -> &'static str {
        match self {
            Self::Multi(_) => "uprobe_multi links",
            Self::PerfEvents(_) => "perf events, which close slowly: windows will be fewer",
        }
    }

    pub(super) fn closes_at_once(&self) -> bool {
        matches!(self, Self::Multi(_))
    }

    pub(super) fn attach(
        &self,
        library: RawFd,
        points: &[Point],
        pid: Pid,
        handler: Handler,
    ) -> Result<Vec<Link>> {
        // By descriptor: the file may be deleted, or lie in another mount namespace.
        let path = CString::new(format!("/proc/self/fd/{library}"))?;
        let returns = matches!(handler, Handler::MallocReturn | Handler::DeviceReturn);
        match self {
            Self::Multi(programs) => {
                let (offsets, cookies): (Vec<_>, Vec<_>) = points
                    .iter()
                    .map(|point| (point.file_offset, point.cookie))
                    .unzip();
                Ok(vec![
                    programs[handler as usize].attach(&path, &offsets, &cookies, pid, returns)?,
                ])
            }
            Self::PerfEvents(programs) => points
                .iter()
                .map(|point| Ok(programs[handler as usize].attach(&path, point, pid, returns)?))
                .collect(),
        }
    }
}

/// Closing a link waits for the kernel after its traps are gone, so each gets a thread.
pub(super) fn close_in<'scope>(scope: &'scope std::thread::Scope<'scope, '_>, links: Vec<Link>) {
    for link in links {
        // If no thread can be had, the closure and its link are dropped here instead.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(link));
    }
}
