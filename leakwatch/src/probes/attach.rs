//! Where allocator probes go, and the two ways to attach them.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::Result;
use aya::Ebpf;
use leakwatch_common::cookie;

use super::helper::Link;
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
}

/// In the order of [`Handler`].
const HANDLERS: [&str; 4] = ["on_call", "on_return", "on_device_call", "on_device_back"];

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    pub file_offset: u64,
    pub cookie: u64,
}

impl Point {
    pub fn allocates(&self) -> bool {
        self.cookie & !cookie::STEPPED != cookie::FREE
    }

    pub fn frees(&self) -> bool {
        matches!(self.cookie & !cookie::STEPPED, cookie::FREE | cookie::REALLOC)
    }
}

/// The probe points of one file.
pub struct AllocatorProbes {
    pub(super) library: Arc<Binary>,
    pub(super) points: Vec<Point>,
}

impl AllocatorProbes {
    pub fn locate(library: Arc<Binary>) -> Option<Self> {
        let entries = FUNCTIONS
            .iter()
            .map(|(name, cookie)| Some((library.exported(name)?, *cookie)))
            .collect::<Option<Vec<_>>>()?;
        Some(Self { points: place(&library, &entries, 3)?, library })
    }
}

/// From each function's address and cookie, and how many arguments the handler reads.
pub(super) fn place(library: &Binary, entries: &[(u64, u64)], arguments: usize) -> Option<Vec<Point>> {
    let (text_address, text) = library.text()?;
    let addresses: Vec<_> = entries.iter().map(|(address, _)| *address).collect();
    let point = |(placement, (_, function)): (arch::Placement, &(u64, u64))| {
        let cookie = function | if placement.emulated { 0 } else { cookie::STEPPED };
        Some(Point { file_offset: library.file_offset(placement.address)?, cookie })
    };
    let placements = arch::probe_placements(text, text_address, &addresses, arguments);
    let mut points = placements.into_iter().zip(entries).map(point).collect::<Option<Vec<_>>>()?;
    // aligned_alloc is often another name for memalign.
    points.sort();
    points.dedup();
    Some(points)
}

pub enum Method {
    Multi([MultiProgram; HANDLERS.len()]),
    /// One perf event for each probe. They close slowly, and their traps stay until they have.
    PerfEvents(Vec<PerfProgram>),
}

impl Method {
    pub(super) fn best(ebpf: &mut Ebpf) -> Result<Self> {
        anyhow::ensure!(!super::is_disabled("uprobes"), "turned off in {}", super::DISABLE_VARIABLE);
        if !super::is_disabled("uprobe-multi") {
            match MultiProgram::load(ebpf, HANDLERS) {
                Ok(programs) => return Ok(Self::Multi(programs)),
                Err(error) => log::debug!("falling back on perf events: {error:#}"),
            }
        }
        Ok(Self::PerfEvents(HANDLERS.iter().map(|name| PerfProgram::load(ebpf, name)).collect::<Result<_>>()?))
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

    pub(super) fn attach(&self, library: &Binary, points: &[Point], pid: Pid, handler: Handler) -> Result<Vec<Link>> {
        // By descriptor: the file may be deleted, or lie in another mount namespace.
        let path = CString::new(format!("/proc/self/fd/{}", library.file().as_raw_fd()))?;
        let returns = matches!(handler, Handler::MallocReturn | Handler::DeviceReturn);
        match self {
            Self::Multi(programs) => {
                let (offsets, cookies): (Vec<_>, Vec<_>) =
                    points.iter().map(|point| (point.file_offset, point.cookie)).unzip();
                Ok(vec![programs[handler as usize].attach(&path, &offsets, &cookies, pid, returns)?])
            }
            Self::PerfEvents(programs) => {
                points.iter().map(|point| Ok(programs[handler as usize].attach(&path, point, pid, returns)?)).collect()
            }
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
