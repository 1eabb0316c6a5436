//! Where cgroups are mounted, in either version, and the memory limits that they set.

mod hierarchy;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use self::hierarchy::{Hierarchy, Membership};
use super::proc_text::{self, Mount, Table};
use crate::observation::{Ceiling, LimitKind};

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

static MOUNTS: LazyLock<Vec<Mount>> = LazyLock::new(|| {
    let mut mounts = proc_text::mounts(&std::fs::read("/proc/self/mountinfo").unwrap_or_default());
    mounts.retain(|mount| mount.filesystem.starts_with("cgroup"));
    mounts
});

/// The widest first.
static HIERARCHIES: LazyLock<Vec<Hierarchy>> = LazyLock::new(|| {
    let read = |path| std::fs::read(path).unwrap_or_default();
    let cgroups = parse_memberships(&read("/proc/self/cgroup"));
    let Some(us) = Membership::of(&cgroups) else {
        return Vec::new();
    };
    let mut found = Hierarchy::all(&MOUNTS, Path::new("/"), us, std::process::id());
    if !found.iter().any(|hierarchy| hierarchy.is_whole) {
        // A container that shares the host's PID namespace reaches the host's mounts through its init.
        let mounts = proc_text::mounts(&read("/proc/1/mountinfo"));
        found.extend(Hierarchy::all(
            &mounts,
            Path::new("/proc/1/root"),
            us,
            std::process::id(),
        ));
    }
    found.sort_by_key(|hierarchy| !hierarchy.is_whole);
    found
});

/// Whether the limits of every cgroup on the host are in sight, not only those of a container.
pub fn is_whole_host_visible() -> bool {
    HIERARCHIES.iter().any(|hierarchy| hierarchy.is_whole)
}

/// The controllers and the path in each line of `/proc/PID/cgroup`.
pub(super) fn parse_memberships(text: &[u8]) -> Vec<(String, String)> {
    let entry = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some((controllers.to_owned(), path.to_owned()))
    };
    String::from_utf8_lossy(text)
        .lines()
        .filter_map(entry)
        .collect()
}

/// `path` is a folder, or a path as `/proc/PID/cgroup` shows it.
pub fn find_folder(path: &Path) -> Option<PathBuf> {
    let relative = path.strip_prefix("/").unwrap_or(path);
    let below_mounts = MOUNTS
        .iter()
        .map(|mount| Path::new(&mount.point).join(relative));
    let mut candidates = [path.to_owned()].into_iter().chain(below_mounts);
    candidates
        .find(|folder| folder.join("cgroup.procs").is_file())?
        .canonicalize()
        .ok()
}

/// From a process's controllers and paths.
pub(super) fn memory_folder(cgroups: &[(String, String)]) -> Option<PathBuf> {
    let path = Membership::of(cgroups)?.path;
    HIERARCHIES
        .iter()
        .find_map(|hierarchy| hierarchy.folder(path).filter(|folder| folder.is_dir()))
}

/// The process has a memory cgroup, but no mount leads to it.
pub(super) fn is_out_of_sight(cgroups: &[(String, String)]) -> bool {
    Membership::of(cgroups).is_some() && memory_folder(cgroups).is_none()
}

/// Of the folder and its ancestors. Page cache is not counted as used: the kernel drops it first.
pub fn limits(folder: &Path) -> impl Iterator<Item = (&Path, Ceiling)> {
    const VERSIONS: [[&str; 4]; 2] = [
        [
            "memory.max",
            "memory.current",
            "active_file",
            "inactive_file",
        ],
        [
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
            "total_inactive_file",
        ],
    ];
    folder.ancestors().filter_map(|folder| {
        let number = |file: &str| {
            std::fs::read_to_string(folder.join(file))
                .ok()?
                .trim()
                .parse::<u64>()
                .ok()
        };
        VERSIONS
            .iter()
            .find_map(|[limit, usage, active, inactive]| {
                let bytes = number(limit).filter(|bytes| *bytes < UNLIMITED)?;
                let stat = Table::from_file(folder.join("memory.stat"))?;
                let used =
                    number(usage)?.saturating_sub(stat.number(active)? + stat.number(inactive)?);
                Some((
                    folder,
                    Ceiling {
                        kind: LimitKind::Cgroup,
                        bytes,
                        headroom: bytes.saturating_sub(used),
                    },
                ))
            })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_2_ancestor_limits_and_page_cache_leaves_room() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir(top.path().join("job")).unwrap();
        for (file, text) in [
            ("job/memory.max", "max\n"),
            ("memory.max", "1000\n"),
            ("memory.current", "900\n"),
            (
                "memory.stat",
                "anon 600\ninactive_file 200\nactive_file 100\n",
            ),
        ] {
            std::fs::write(top.path().join(file), text).unwrap();
        }
        let found: Vec<_> = limits(&top.path().join("job"))
            .map(|(_, ceiling)| ceiling)
            .map(|ceiling| (ceiling.bytes, ceiling.headroom))
            .collect();
        assert_eq!(found, [(1000, 400)]);
    }
}
