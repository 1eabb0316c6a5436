//! Finds the processes of a scope.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use super::Stat;
use crate::observation::Pid;

pub fn all_processes() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn stat_of(pid: Pid) -> Option<Stat> {
    Stat::parse(&fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// Of other processes, only who their parent is gets read: not every kernel lists children.
pub fn with_descendants(roots: &[Pid]) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for pid in if roots.is_empty() {
        Vec::new()
    } else {
        all_processes()
    } {
        if let Some(stat) = stat_of(pid) {
            children.entry(stat.parent).or_default().push(pid);
        }
    }
    let (mut found, mut next) = (roots.to_vec(), 0);
    while let Some(parent) = found.get(next) {
        // A job that looks at itself has us among its descendants.
        found.extend(
            children
                .remove(parent)
                .into_iter()
                .flatten()
                .filter(|pid| *pid != std::process::id()),
        );
        next += 1;
    }
    found
}

/// With those of the cgroups below it.
pub fn in_cgroup(folder: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    let below = fs::read_dir(folder).into_iter().flatten().flatten();
    let below = below.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    // A process of another PID namespace is listed as 0.
    let own = listed
        .lines()
        .filter_map(|line| line.parse().ok())
        .filter(|pid| *pid != 0);
    own.chain(below.flat_map(|entry| in_cgroup(&entry.path())))
        .collect()
}
