//! Loads the kernel programs and keeps their maps.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow};
use aya::maps::{HashMap, Map, MapData, RingBuf};
use aya::programs::links::FdLink;
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::{FEntry, FExit, PerfEvent, Program, ProgramError, RawTracePoint};
use aya::util::KernelVersion;
use aya::{Btf, Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use leakwatch_common::{BlockKey, Counters, SYSCALL_NAMES, Sampling, Watched};

use super::attach::Method;
use super::bpf::{CounterMap, Plain, summary};
use super::gpu::GpuProber;
use super::{
    DISABLE_VARIABLE, Family, ProbeError, Status, Tracer, events, is_disabled, kernel_layout, perf,
    timers,
};
use crate::arch;
use crate::observation::{Event, Lifecycle, Pid, Space};

fn program<'a, Kind>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Kind>
where
    &'a mut Kind: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(ebpf
        .program_mut(name)
        .context("no such program")?
        .try_into()?)
}

/// What exists only while some process is sampled. Mapping the ring alone adds 64 MiB to our RSS.
struct SamplingSession {
    ring: RingBuf<MapData>,
    _links: PageLinks,
}

type PageLinks = (Vec<RawTracePointLink>, Vec<FdLink>);

pub struct Programs {
    programs: Ebpf,
    watched: HashMap<MapData, Pid, Plain<Watched>>,
    sampled: HashMap<MapData, Pid, Plain<Sampling>>,
    interpreters: HashMap<MapData, Pid, Plain<leakwatch_common::PythonLayout>>,
    blocks: HashMap<MapData, Plain<BlockKey>, u8>,
    counters: CounterMap,
    lifecycle: RingBuf<MapData>,
    samples: MapData,
    session: Option<SamplingSession>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    permanent_links: Vec<RawTracePointLink>,
    timers: Vec<perf::PerfEvent>,
    pub statuses: BTreeMap<Family, Status>,
    pub page_seed: u32,
    /// Whether our pids are not the host's.
    pub is_in_namespace: bool,
}

const LIFECYCLE_PROBES: [(&str, &str); 3] = [
    ("on_fork", "sched_process_fork"),
    ("on_exec", "sched_process_exec"),
    ("on_exit", "sched_process_exit"),
];

impl Programs {
    /// Nothing is observed until [`Self::watch`] names a process.
    pub fn load() -> Result<(Self, Tracer), ProbeError> {
        if !rustix::process::geteuid().is_root() || is_disabled("bpf") {
            return Err(ProbeError::NotRoot);
        }
        let (layout, names_oom_victim) = kernel_layout::read()?;
        let loaded = Self::load_with(layout).map(|(mut probes, tracer)| {
            if probes.is_in_namespace && !names_oom_victim {
                probes.statuses.insert(
                    Family::OomKill,
                    Err("before Linux 6.9, they need the host's PID namespace".into()),
                );
            }
            (probes, tracer)
        });
        loaded.map_err(|error| {
            let denied = |cause: &(dyn std::error::Error + 'static)| {
                cause
                    .downcast_ref::<io::Error>()
                    .is_some_and(|cause| cause.raw_os_error() == Some(libc::EPERM))
            };
            if error.chain().any(denied) {
                ProbeError::NotRoot
            } else {
                ProbeError::Refused(error)
            }
        })
    }

    fn load_with(layout: leakwatch_common::KernelLayout) -> anyhow::Result<(Self, Tracer)> {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("LAYOUT", &Plain(layout), true)
            .load(arch::PROGRAMS)?;
        let method = Method::best(&mut ebpf);
        let malloc_status = method
            .as_ref()
            .map(|method| method.describe().to_owned())
            .map_err(summary);
        let logger = EbpfLogger::init(&mut ebpf)
            .inspect_err(|error| log::debug!("no kernel log: {error}"))
            .ok();
        let mut take = |name: &str| {
            ebpf.take_map(name)
                .with_context(|| format!("the object has no map {name}"))
        };
        let Map::RingBuf(samples) = take("SAMPLES")? else {
            return Err(anyhow!("SAMPLES is not a ring buffer"));
        };
        let (window, states) = (
            take("WINDOW")?.try_into()?,
            Mutex::new(take("GPU_PROBES")?.try_into()?),
        );
        let mut probes = Self {
            watched: take("WATCHED")?.try_into()?,
            sampled: take("SAMPLED")?.try_into()?,
            interpreters: take("INTERPRETERS")?.try_into()?,
            blocks: take("BLOCKS")?.try_into()?,
            counters: CounterMap(Arc::new(take("COUNTERS")?.try_into()?)),
            lifecycle: take("LIFECYCLE")?.try_into()?,
            programs: ebpf,
            samples,
            session: None,
            logger,
            permanent_links: Vec::new(),
            timers: Vec::new(),
            statuses: BTreeMap::from([(Family::Malloc, malloc_status)]),
            page_seed: layout.page_seed,
            is_in_namespace: layout.pid_namespace != 0,
        };
        probes.attach_permanent()?;
        let gpu_prober = method
            .ok()
            .map(|method| Arc::new(GpuProber { method, states }));
        let tracer = Tracer::start(gpu_prober, window, probes.counters.clone())?;
        Ok((probes, tracer))
    }

    fn attach_permanent(&mut self) -> anyhow::Result<()> {
        const TRACEPOINTS: &str = "raw tracepoints";
        self.keep_attached(&LIFECYCLE_PROBES)?;
        let oom = self
            .keep_attached(&[("on_oom_kill", "mark_victim")])
            .map(|()| TRACEPOINTS);
        let mappings = self
            .attach_syscall_returns()
            .map(|()| "fexit")
            .or_else(|error| {
                log::debug!("fexit is not available: {error:#}");
                self.keep_attached(&[("on_any_syscall", "sys_exit")])
                    .map(|()| "the sys_exit tracepoint")
            });
        let pages = self.attach_page_probes().map(|(_, entries)| {
            if entries.is_empty() {
                TRACEPOINTS
            } else {
                "fentry"
            }
        });
        let flight = self.start_flight_recorder().map(|()| "a timer on each CPU");
        let families = [
            Family::Lifecycle,
            Family::OomKill,
            Family::Mappings,
            Family::Pages,
            Family::FlightRecorder,
        ];
        for (family, result) in
            families
                .into_iter()
                .zip([Ok(TRACEPOINTS), oom, mappings, pages, flight])
        {
            self.statuses.insert(
                family,
                result.map(str::to_owned).map_err(|error| summary(&error)),
            );
        }
        Ok(())
    }

    fn perf_program(&mut self, name: &str, feature: &str) -> anyhow::Result<&mut PerfEvent> {
        anyhow::ensure!(!is_disabled(feature), "turned off in {DISABLE_VARIABLE}");
        let program: &mut PerfEvent = program(&mut self.programs, name)?;
        if program.fd().is_err() {
            program.load()?;
        }
        Ok(program)
    }

    fn start_flight_recorder(&mut self) -> anyhow::Result<()> {
        self.timers = timers::start(
            self.perf_program("on_tick", "flight-recorder")?
                .fd()?
                .as_fd(),
        )?;
        self.keep_attached(&[("on_signal", "signal_deliver")])
    }

    fn keep_attached(&mut self, probes: &[(&str, &str)]) -> anyhow::Result<()> {
        let links = self.attach(probes)?;
        self.permanent_links.extend(links);
        Ok(())
    }

    fn attach(&mut self, probes: &[(&str, &str)]) -> anyhow::Result<Vec<RawTracePointLink>> {
        let ebpf = &mut self.programs;
        let mut attach_one = |name: &str, tracepoint: &str| -> anyhow::Result<_> {
            let program: &mut RawTracePoint = program(ebpf, name)?;
            if program.fd().is_err() {
                program.load()?;
            }
            let link = program.attach(tracepoint)?;
            Ok(program.take_link(link)?)
        };
        probes
            .iter()
            .map(|(name, tracepoint)| attach_one(name, tracepoint).context(tracepoint.to_string()))
            .collect()
    }

    fn attach_page_probes(&mut self) -> anyhow::Result<PageLinks> {
        let tracepoints =
            self.attach(&[arch::FAULT_TRACEPOINTS, &[("on_page", "mm_page_alloc")]].concat())?;
        let entries = arch::FAULT_FUNCTIONS
            .iter()
            .map(|(name, function)| self.attach_entry(name, function).context(*function));
        Ok((tracepoints, entries.collect::<Result<_, _>>()?))
    }

    fn attach_entry(&mut self, name: &str, function: &str) -> anyhow::Result<FdLink> {
        let program: &mut FEntry = program(&mut self.programs, name)?;
        if program.fd().is_err() {
            program.load(function, &Btf::from_sys_fs()?)?;
        }
        let link = program.attach()?;
        Ok(program.take_link(link)?.into())
    }

    fn attach_syscall_returns(&mut self) -> anyhow::Result<()> {
        anyhow::ensure!(!is_disabled("fexit"), "turned off in {DISABLE_VARIABLE}");
        let (btf, ebpf) = (Btf::from_sys_fs()?, &mut self.programs);
        let mut links = Vec::new();
        for call in SYSCALL_NAMES {
            let program: &mut FExit = program(ebpf, &format!("on_{call}"))?;
            program.load(&format!("{}{call}", arch::SYSCALL_PREFIX), &btf)?;
            let link = program.attach()?;
            links.push(program.take_link(link)?);
        }
        // Only once all four are in: they then stay until this process ends.
        std::mem::forget(links);
        Ok(())
    }

    pub fn watch(&mut self, pid: Pid) -> bool {
        self.watched(pid).is_some()
            || self
                .watched
                .insert(pid, Plain(bytemuck::Zeroable::zeroed()), 0)
                .is_ok()
    }

    pub fn unwatch(&mut self, pid: Pid) {
        let _ = self.watched.remove(&pid);
        self.set_sampling(pid, None);
    }

    pub fn watched(&self, pid: Pid) -> Option<Watched> {
        self.watched.get(&pid, 0).ok().map(|value| value.0)
    }

    pub fn watched_pids(&self) -> Vec<Pid> {
        self.watched.keys().flatten().collect()
    }

    /// Returns whether the kernel took it.
    pub fn set_sampling(&mut self, pid: Pid, sampling: Option<Sampling>) -> bool {
        match sampling {
            Some(sampling) => self.sampled.insert(pid, Plain(sampling), 0).is_ok(),
            None => self.sampled.remove(&pid).is_ok(),
        }
    }

    /// For the flight recorder. The kernel passes it on to forks, and forgets it at an exec or an exit.
    pub fn set_interpreter(&mut self, pid: Pid, python: leakwatch_common::PythonLayout) {
        if self.interpreters.insert(pid, Plain(python), 0).is_ok() && self.watched(pid).is_none() {
            let _ = self.interpreters.remove(&pid);
        }
    }

    /// A malloc block has no `space`.
    pub fn forget_block(&mut self, pid: Pid, (space, address): (Option<Space>, u64)) {
        let _ = self.blocks.remove(&Plain(BlockKey {
            pid: space.map_or(0, |space| space as u64) << 32 | u64::from(pid),
            address,
        }));
    }

    pub fn counters(&self) -> Counters {
        self.counters.total()
    }

    /// The id of the program that runs when a watchpoint is hit, which is loaded when first needed.
    pub fn watchpoint_program(&mut self) -> Result<u32, String> {
        // Such a kernel does not step past a store that ran a program, and the thread traps there again and again.
        if arch::WATCHPOINT_PRECEDES_STORE
            && !KernelVersion::current().is_ok_and(|running| running >= KernelVersion::new(6, 6, 0))
        {
            return Err("on arm64 they need Linux 6.6 or later".into());
        }
        let mut load = || anyhow::Ok(self.perf_program("on_store", "watchpoints")?.info()?.id());
        load().map_err(|error| summary(&error))
    }

    pub fn begin_sampling(&mut self) -> anyhow::Result<()> {
        if self.session.is_none() {
            let descriptor = self.samples.fd().as_fd().try_clone_to_owned()?;
            let mut ring = RingBuf::try_from(Map::RingBuf(MapData::from_fd(descriptor)?))?;
            // Whatever the last session left belongs to nobody.
            while ring.next().is_some() {}
            self.session = Some(SamplingSession {
                ring,
                _links: self.attach_page_probes().unwrap_or_default(),
            });
        }
        Ok(())
    }

    pub fn end_sampling(&mut self) {
        self.session = None;
    }

    /// Forgets the blocks of all other processes.
    pub fn retain_blocks(&mut self, is_followed: impl Fn(Pid) -> bool) {
        let stale: Vec<_> = self
            .blocks
            .keys()
            .flatten()
            .filter(|key| !is_followed(key.0.pid as Pid))
            .collect();
        for key in stale {
            let _ = self.blocks.remove(&key);
        }
    }

    /// Readable when a backlog has formed.
    pub fn rings(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.session
            .iter()
            .map(|session| session.ring.as_fd())
            .chain([self.lifecycle.as_fd()])
    }

    pub fn next_lifecycle(&mut self) -> Option<Event<Lifecycle>> {
        let event = self
            .lifecycle
            .next()
            .and_then(|record| events::lifecycle(&record));
        if let (None, Some(logger)) = (&event, &mut self.logger) {
            logger.flush();
        }
        event
    }

    /// Copies the next record of activity to `bytes`, and returns whether there was one.
    pub fn next_activity(&mut self, bytes: &mut Vec<u8>) -> bool {
        let Some(record) = self
            .session
            .as_mut()
            .and_then(|session| session.ring.next())
        else {
            return false;
        };
        bytes.clear();
        bytes.extend_from_slice(events::trimmed(&record));
        true
    }
}
