//! `leakwatch doctor`: tries each thing that leakwatch needs, and says how to mend what fails.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::api::client::Client;
use crate::api::{Answer, Query};
use crate::gpu::{self, GpuMonitor};
use crate::probes::taps::{self, Tap, Tapped};
use crate::probes::{Family, Probes, Tracer, WatchpointProgram};
use crate::target::{self, Process, cgroup, limits};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grade {
    Works,
    /// leakwatch runs, with less.
    Limited,
    Broken,
}

pub struct Check {
    pub grade: Grade,
    pub topic: String,
    pub text: String,
}

fn check(grade: Grade, topic: &str, text: impl Into<String>) -> Check {
    Check {
        grade,
        topic: topic.to_owned(),
        text: text.into(),
    }
}

pub fn examine(socket: &Path, nvml_library: Option<&Path>) -> Vec<Check> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut checks = Vec::new();
    match Probes::load() {
        Ok((mut probes, mut tracer)) => {
            checks.push(check(
                Grade::Works,
                "kernel",
                format!(
                    "Linux {} with BTF, and the right to load probes",
                    release.trim()
                ),
            ));
            checks.extend(
                probes
                    .statuses()
                    .map(|(family, status)| probe_family(*family, status)),
            );
            checks.extend(traps(&mut tracer));
            checks.push(watchpoints(&mut probes));
        }
        Err(error) => {
            let text = format!(
                "Linux {}: {error}. Without BPF there is no daemon, and malloc and the GPU are not traced",
                release.trim()
            );
            checks.extend([check(Grade::Limited, "kernel", text), perf_events()]);
        }
    }
    checks.push(memory_access());
    checks.extend(proc_files());
    checks.extend([gpus(nvml_library), daemon(socket)]);
    checks
}

fn probe_family(family: Family, status: &Result<String, String>) -> Check {
    let (loss, option) = match family {
        Family::Lifecycle | Family::OomKill => {
            ("OOM kills look like any SIGKILL", "CONFIG_BPF_EVENTS")
        }
        Family::Mappings => (
            "large blocks are blamed by first touch only",
            "CONFIG_FTRACE_SYSCALLS",
        ),
        Family::Pages => (
            "growth is measured but not attributed",
            crate::arch::FAULT_PROBES_NEED,
        ),
        Family::FlightRecorder => (
            "peaks have no lines, and short ones are missed",
            "CONFIG_PERF_EVENTS",
        ),
        Family::Malloc => (
            "heap growth is blamed by first touch only",
            "CONFIG_UPROBE_EVENTS",
        ),
    };
    let topic = format!("{} probes", family.name());
    match status {
        Ok(method) => check(Grade::Works, &topic, format!("by {method}")),
        Err(cause) => check(
            Grade::Limited,
            &topic,
            format!("{cause}; {loss}. Use a kernel built with {option}"),
        ),
    }
}

/// On a word of our own that nothing writes.
fn watchpoints(probes: &mut Probes) -> Check {
    static WORD: u64 = 0;
    let watch =
        |id| WatchpointProgram::by_id(id)?.watch(std::process::id(), &raw const WORD as u64);
    match probes
        .watchpoint_program()
        .unwrap_or(Err("it takes BPF".into()))
        .and_then(|id| watch(id).map_err(|error| error.to_string()))
    {
        Ok(_) => check(Grade::Works, "watchpoints", "debug registers can be set"),
        Err(cause) => check(
            Grade::Limited,
            "watchpoints",
            format!(
                "{cause}; the lines that store into holders stay unknown. Use a host or a VM with debug registers"
            ),
        ),
    }
}

/// On ourselves.
fn perf_events() -> Check {
    let tap = || {
        let process = Arc::new(
            Process::open(std::process::id())
                .map_err(std::io::Error::other)?
                .0,
        );
        let tapped = Tapped::new(
            process.clone(),
            process.memory().map_err(std::io::Error::other)?,
            std::sync::mpsc::sync_channel(0).0,
        );
        Tap::on_faults(&Arc::new(tapped), process.pid(), 0.0)
    };
    match tap() {
        Ok(_) => check(
            Grade::Works,
            "perf events",
            "`run` and `inspect` can name lines in your own processes",
        ),
        Err(error) => check(
            Grade::Limited,
            "perf events",
            format!("holders are named, but no lines: {}", taps::refusal(&error)),
        ),
    }
}

fn memory_access() -> Check {
    let may_trace = target::is_capable(rustix::thread::CapabilitySet::SYS_PTRACE);
    match (target::ptrace_scope(), may_trace) {
        (..=2, true) => check(Grade::Works, "memory", "that of any process can be read"),
        (0, false) => check(
            Grade::Works,
            "memory",
            "that of your own processes can be read",
        ),
        _ => check(
            Grade::Limited,
            "memory",
            format!(
                "that of a running job may not be read: {}",
                target::memory_remedy()
            ),
        ),
    }
}

fn traps(tracer: &mut Tracer) -> Vec<Check> {
    let calibration = loop {
        tracer.poll();
        match tracer.calibration() {
            Some(result) => break result.clone(),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    let costs = match calibration {
        Ok(costs) => costs,
        Err(cause) => {
            return vec![check(
                Grade::Limited,
                "trap cost",
                format!(
                    "{cause}; malloc will not be traced. Use a kernel built with CONFIG_UPROBE_EVENTS"
                ),
            )];
        }
    };
    let [emulated, stepped, returned] =
        [costs.emulated_hit, costs.stepped_hit, costs.return_hit].map(|seconds| seconds * 1e6);
    let seccomp = if costs.safe_under_seccomp {
        check(
            Grade::Works,
            "seccomp",
            "return probes are safe on filtered processes",
        )
    } else {
        check(
            Grade::Limited,
            "seccomp",
            "return probes could kill filtered processes (most containers), so their malloc is not traced. Update to Linux 6.14 or a current stable kernel",
        )
    };
    vec![
        check(
            Grade::Works,
            "trap cost",
            format!(
                "charged as {emulated:.1} µs emulated, {stepped:.1} µs stepped, {returned:.1} µs on return"
            ),
        ),
        seccomp,
    ]
}

fn proc_files() -> Vec<Check> {
    let us = match Process::open(std::process::id()) {
        Ok((us, _))
            if std::fs::read_link("/proc/self")
                .is_ok_and(|link| link == Path::new(&us.pid().to_string())) =>
        {
            us
        }
        _ => {
            return vec![check(
                Grade::Broken,
                "/proc",
                "it belongs to another PID namespace: mount this namespace's own /proc",
            )];
        }
    };
    let pages = match us.memory().and(us.rollup()) {
        Ok(_) => check(Grade::Works, "/proc", "page tables and memory can be read"),
        Err(error) => check(
            Grade::Broken,
            "/proc",
            format!("{error}. Use a kernel built with CONFIG_PROC_PAGE_MONITOR"),
        ),
    };
    vec![pages, cgroups(&us)]
}

fn cgroups(us: &Process) -> Check {
    const REMEDY: &str =
        "Mount the host's /sys/fs/cgroup; in Docker, add --pid=host or --cgroupns=host";
    let limited = |text: &str| check(Grade::Limited, "cgroups", text);
    if limits::unreadable_cgroup(us) {
        return limited(&format!(
            "the memory controller is out of sight, so cgroup limits are unknown. {REMEDY}"
        ));
    }
    // Version 2 has these files only where the controller is enabled, and in the root cgroup.
    let has_controller = |folder: PathBuf| {
        folder
            .ancestors()
            .any(|folder| folder.join("memory.stat").exists())
    };
    if !us.memory_cgroup().is_some_and(has_controller) {
        return limited(
            "no memory controller is enabled, so no cgroup limits are read. Enable it to limit jobs",
        );
    }
    if !cgroup::is_whole_host_visible() {
        return limited(&format!(
            "only the limits set on this container and inside it can be read. {REMEDY}"
        ));
    }
    check(Grade::Works, "cgroups", "memory limits can be read")
}

fn gpus(library: Option<&Path>) -> Check {
    if gpu::is_off(library) {
        return check(
            Grade::Limited,
            "GPU",
            "NVML is turned off. For GPU totals and limits, leave out --nvml-library",
        );
    }
    let wait = |monitor: GpuMonitor| monitor.first_answer().map_err(|cause| cause.to_string());
    match GpuMonitor::start(library.map(Path::to_owned))
        .map_err(|error| error.to_string())
        .and_then(wait)
    {
        Ok(reading) => {
            match reading
                .devices
                .iter()
                .find(|device| device.memory.is_none() || device.processes.is_none())
            {
                Some(lost) => check(
                    Grade::Limited,
                    "GPU",
                    format!(
                        "GPU {} does not answer: see `nvidia-smi` and `dmesg`",
                        lost.name
                    ),
                ),
                None => check(
                    Grade::Works,
                    "GPU",
                    format!("devices that NVML sees: {}", reading.devices.len()),
                ),
            }
        }
        Err(cause) => check(
            Grade::Limited,
            "GPU",
            format!(
                "no GPU figures ({cause}). If this host has one, install NVIDIA's driver or pass --nvml-library"
            ),
        ),
    }
}

fn daemon(socket: &Path) -> Check {
    match Client::connect(socket).and_then(|client| {
        client
            .map(|client| client.ask(&Query::Ping, || true))
            .transpose()
    }) {
        Ok(Some(Answer::Pong { version, pid })) => check(
            Grade::Works,
            "daemon",
            format!("version {version}, pid {pid}, on {}", socket.display()),
        ),
        Ok(_) => check(
            Grade::Limited,
            "daemon",
            format!(
                "none on {}; `inspect` works without one. For metrics, start `leakwatch daemon`",
                socket.display()
            ),
        ),
        Err(error) => check(Grade::Limited, "daemon", format!("{error:#}")),
    }
}
