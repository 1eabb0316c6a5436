//! Every limit that a process's growth can run into.

use super::proc_text::Table;
use super::{Process, cgroup, shared};
use crate::observation::{Ceiling, LimitKind};

pub fn ceilings(process: &Process) -> Vec<Ceiling> {
    let host = Table::from_file("/proc/meminfo");
    let others = [
        host.as_ref().and_then(available),
        host.as_ref().and_then(commit),
        address_space(process),
        dev_shm(process),
    ];
    process
        .memory_cgroup()
        .iter()
        .flat_map(|folder| cgroup::limits(folder))
        .map(|(_, ceiling)| ceiling)
        .chain(others.into_iter().flatten())
        .collect()
}

/// Whether the process may have a cgroup limit that `ceilings` cannot see.
pub fn unreadable_cgroup(process: &Process) -> bool {
    // The cgroup of a process that has just ended may be gone.
    cgroup::is_out_of_sight(&process.cgroups()) && process.is_alive()
}

fn available(host: &Table) -> Option<Ceiling> {
    Some(Ceiling {
        kind: LimitKind::Host,
        bytes: host.bytes("MemTotal")?,
        headroom: host.bytes("MemAvailable")?,
    })
}

fn commit(host: &Table) -> Option<Ceiling> {
    let is_strict = std::fs::read_to_string("/proc/sys/vm/overcommit_memory")
        .ok()?
        .trim()
        == "2";
    let bytes = host.bytes("CommitLimit").filter(|_| is_strict)?;
    Some(Ceiling {
        kind: LimitKind::Commit,
        bytes,
        headroom: bytes.saturating_sub(host.bytes("Committed_AS")?),
    })
}

fn address_space(process: &Process) -> Option<Ceiling> {
    let bytes = process.table("limits").ok()?.number("Max address space")?;
    let headroom = bytes.saturating_sub(process.counters().ok()?.address_space);
    Some(Ceiling {
        kind: LimitKind::AddressSpace,
        bytes,
        headroom,
    })
}

fn dev_shm(process: &Process) -> Option<Ceiling> {
    let mount = process
        .mounts()
        .into_iter()
        .rfind(|mount| mount.point == "/dev/shm" && mount.filesystem == "tmpfs")?;
    let usage = rustix::fs::fstatvfs(shared::open_mount(&process.root().ok()?, &mount)?).ok()?;
    let (bytes, headroom) = (
        usage.f_blocks * usage.f_frsize,
        usage.f_bavail * usage.f_frsize,
    );
    (bytes > 0).then_some(Ceiling {
        kind: LimitKind::SharedMemory,
        bytes,
        headroom,
    })
}
