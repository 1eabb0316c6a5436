//! Where cgroups are mounted, in either version, and the memory limits that they set.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::proc_text::{self, Mount, Table};
use crate::observation::{Ceiling, LimitKind};

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

static MOUNTS: LazyLock<Vec<Mount>> = LazyLock::new(|| {
    let mut mounts = proc_text::mounts(&std::fs::read("/proc/self/mountinfo").unwrap_or_default());
    mounts.retain(|mount| mount.filesystem.starts_with("cgroup"));
    mounts
});

fn lists_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

/// `path` is a folder, or a path as `/proc/PID/cgroup` shows it.
pub fn find_folder(path: &Path) -> Option<PathBuf> {
    let relative = path.strip_prefix("/").unwrap_or(path);
    let below_mounts = MOUNTS.iter().map(|mount| Path::new(&mount.point).join(relative));
    let mut candidates = [path.to_owned()].into_iter().chain(below_mounts);
    candidates.find(|folder| folder.join("cgroup.procs").is_file())?.canonicalize().ok()
}

/// From a process's controllers and paths.
pub(super) fn memory_folder(cgroups: &[(String, String)]) -> Option<PathBuf> {
    let version_1 = cgroups.iter().find(|(controllers, _)| lists_memory(controllers));
    let (_, path) = version_1.or_else(|| cgroups.iter().find(|(controllers, _)| controllers.is_empty()))?;
    let is_right =
        |mount: &&Mount| if version_1.is_some() { lists_memory(&mount.options) } else { mount.filesystem == "cgroup2" };
    MOUNTS.iter().filter(is_right).find_map(|mount| {
        // Seen from inside a cgroup namespace, the paths of other cgroups climb with `..`.
        let below = Path::new(path).strip_prefix(&mount.root).ok().filter(|below| !below.starts_with(".."))?;
        Some(Path::new(&mount.point).join(below))
    })
}

/// Of the folder and its ancestors. Page cache is not counted as used: the kernel drops it first.
pub(super) fn ceilings(folder: &Path) -> impl Iterator<Item = Ceiling> {
    const VERSIONS: [[&str; 4]; 2] = [
        ["memory.max", "memory.current", "active_file", "inactive_file"],
        ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"],
    ];
    folder.ancestors().filter_map(|folder| {
        let number = |file: &str| std::fs::read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
        VERSIONS.iter().find_map(|[limit, usage, active, inactive]| {
            let bytes = number(limit).filter(|bytes| *bytes < UNLIMITED)?;
            let stat = Table::from_file(folder.join("memory.stat"))?;
            let used = number(usage)?.saturating_sub(stat.number(active)? + stat.number(inactive)?);
            Some(Ceiling { kind: LimitKind::Cgroup, bytes, headroom: bytes.saturating_sub(used) })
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
            ("memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
        ] {
            std::fs::write(top.path().join(file), text).unwrap();
        }
        let found: Vec<_> =
            ceilings(&top.path().join("job")).map(|ceiling| (ceiling.bytes, ceiling.headroom)).collect();
        assert_eq!(found, [(1000, 400)]);
    }
}
