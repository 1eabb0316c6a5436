//! What the kernel tells of a job: through our BPF programs, or without them through /proc and perf events.

mod attach;
mod bpf;
mod calibration;
pub mod events;
mod gpu;
mod helper;
mod kernel_layout;
#[cfg(test)]
mod object_tests;
mod perf;
mod point;
mod poller;
mod programs;
mod refusal;
pub mod taps;
mod timers;
mod uprobe_multi;
mod uprobe_perf;
mod watchpoint;
mod window;

use std::os::fd::BorrowedFd;

use leakwatch_common::{Counters, PythonLayout, Sampling, Watched};

pub use self::attach::{Located, ProbeOrder};
pub use self::gpu::{
    GpuProbes, OutOfMemoryProbe, is_gpu_library, locate_gpu_probes, locate_out_of_memory,
};
use self::poller::Poller;
pub use self::programs::Programs;
pub use self::refusal::Refusal;
pub use self::watchpoint::{Watchpoint, WatchpointProgram, string_tick_cost};
pub use self::window::{Tracer, WindowRequest};
use crate::observation::{Event, Lifecycle, Pid, Space};

/// Kernel features to do without, separated by commas: `bpf`, `perf-events`, `uprobes`, `uprobe-multi`, `fexit`, `uretprobe-seccomp`,
/// `watchpoints`, `flight-recorder`.
const DISABLE_VARIABLE: &str = "LEAKWATCH_DISABLE";

fn is_disabled(feature: &str) -> bool {
    std::env::var(DISABLE_VARIABLE)
        .is_ok_and(|list| list.split(',').any(|entry| entry.trim() == feature))
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "loading kernel probes needs root: run this with sudo (in a container, with --privileged)"
    )]
    NotRoot,
    #[error("cannot read the kernel's type information (BTF) in {path}: {cause}. Use a kernel built with CONFIG_DEBUG_INFO_BTF=y, and mount /sys", path = kernel_layout::BTF_PATH)]
    NoBtf { cause: String },
    #[error(
        "this kernel's BTF has no field {0}: leakwatch needs Linux 5.15 or later, and may need an update for a newer one"
    )]
    MissingField(String),
    #[error(
        "the kernel refused leakwatch's probes: {0:#}. leakwatch needs Linux 5.15 or later with BPF allowed; `leakwatch doctor` says more"
    )]
    Refused(anyhow::Error),
}

/// A family of probes, which works or fails as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Lifecycle,
    OomKill,
    Mappings,
    Pages,
    Malloc,
    FlightRecorder,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lifecycle => "lifecycle",
            Self::OomKill => "oom-kill",
            Self::Mappings => "mappings",
            Self::Pages => "pages",
            Self::Malloc => "malloc",
            Self::FlightRecorder => "flight",
        }
    }
}

/// How the family is attached, or why it is not.
pub type Status = Result<String, String>;

/// Where the engine hears of its processes.
pub enum Probes {
    Kernel(Box<Programs>),
    /// Only forks, execs and exits are heard of. Each worker samples its job by itself.
    Polled(Poller, ProbeError),
}

impl Probes {
    pub fn load() -> Result<(Self, Tracer), ProbeError> {
        Programs::load().map(|(programs, tracer)| (Self::Kernel(Box::new(programs)), tracer))
    }

    pub fn load_or_poll() -> (Self, Tracer) {
        Self::load()
            .unwrap_or_else(|cause| (Self::Polled(Poller::default(), cause), Tracer::absent()))
    }

    pub fn programs(&self) -> Option<&Programs> {
        match self {
            Self::Kernel(programs) => Some(programs),
            Self::Polled(..) => None,
        }
    }

    fn change(&mut self, change: impl FnOnce(&mut Programs)) {
        if let Self::Kernel(programs) = self {
            change(programs);
        }
    }

    pub fn statuses(&self) -> impl Iterator<Item = (&Family, &Status)> {
        self.programs()
            .into_iter()
            .flat_map(|programs| &programs.statuses)
    }

    pub fn page_seed(&self) -> u32 {
        self.programs().map_or(0, |programs| programs.page_seed)
    }

    /// Whether our pids are not the host's.
    pub fn is_in_namespace(&self) -> bool {
        match self {
            Self::Kernel(programs) => programs.is_in_namespace,
            Self::Polled(poller, _) => poller.is_in_namespace,
        }
    }

    /// Returns whether there was room. Its forks are watched from then on.
    pub fn watch(&mut self, pid: Pid) -> bool {
        match self {
            Self::Kernel(programs) => programs.watch(pid),
            Self::Polled(poller, _) => poller.watch(pid),
        }
    }

    pub fn unwatch(&mut self, pid: Pid) {
        match self {
            Self::Kernel(programs) => programs.unwatch(pid),
            Self::Polled(poller, _) => poller.unwatch(pid),
        }
    }

    pub fn watched(&self, pid: Pid) -> Option<Watched> {
        match self {
            Self::Kernel(programs) => programs.watched(pid),
            Self::Polled(poller, _) => poller.has(pid).then(bytemuck::Zeroable::zeroed),
        }
    }

    pub fn watched_pids(&self) -> Vec<Pid> {
        match self {
            Self::Kernel(programs) => programs.watched_pids(),
            Self::Polled(poller, _) => poller.pids(),
        }
    }

    /// Returns whether there was room.
    pub fn set_sampling(&mut self, pid: Pid, sampling: Option<Sampling>) -> bool {
        match self {
            Self::Kernel(programs) => programs.set_sampling(pid, sampling),
            Self::Polled(..) => true,
        }
    }

    pub fn set_interpreter(&mut self, pid: Pid, python: PythonLayout) {
        self.change(|programs| programs.set_interpreter(pid, python));
    }

    pub fn forget_block(&mut self, pid: Pid, block: (Option<Space>, u64)) {
        self.change(|programs| programs.forget_block(pid, block));
    }

    pub fn retain_blocks(&mut self, is_followed: impl Fn(Pid) -> bool) {
        self.change(|programs| programs.retain_blocks(is_followed));
    }

    pub fn counters(&self) -> Counters {
        self.programs()
            .map_or(bytemuck::Zeroable::zeroed(), Programs::counters)
    }

    /// `None` where workers must do without BPF.
    pub fn watchpoint_program(&mut self) -> Option<Result<u32, String>> {
        match self {
            Self::Kernel(programs) => Some(programs.watchpoint_program()),
            Self::Polled(..) => None,
        }
    }

    pub fn begin_sampling(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Kernel(programs) => programs.begin_sampling(),
            Self::Polled(..) => Ok(()),
        }
    }

    pub fn end_sampling(&mut self) {
        self.change(Programs::end_sampling);
    }

    pub fn rings(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.programs().into_iter().flat_map(Programs::rings)
    }

    pub fn next_lifecycle(&mut self) -> Option<Event<Lifecycle>> {
        match self {
            Self::Kernel(programs) => programs.next_lifecycle(),
            Self::Polled(poller, _) => poller.next_event(),
        }
    }

    pub fn next_activity(&mut self, bytes: &mut Vec<u8>) -> bool {
        match self {
            Self::Kernel(programs) => programs.next_activity(bytes),
            Self::Polled(..) => false,
        }
    }
}
