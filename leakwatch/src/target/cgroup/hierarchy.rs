//! Finds the folder of a process's memory cgroup, in either version and from any cgroup namespace.
//!
//! The kernel writes every cgroup path relative to the root of the reader's cgroup namespace. From a
//! container's own namespace, a neighbour is `/../docker-ID.scope` and the host's mount has the root `/../..`.

use std::path::{Component, Path, PathBuf};

use crate::observation::Pid;
use crate::target::proc_text::Mount;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

/// A process's place in the hierarchy that has the memory controller.
#[derive(Clone, Copy)]
pub struct Membership<'a> {
    pub version: Version,
    pub path: &'a Path,
}

impl<'a> Membership<'a> {
    /// From the controllers and paths of `/proc/PID/cgroup`.
    pub fn of(cgroups: &'a [(String, String)]) -> Option<Self> {
        let find = |version, is_wanted: fn(&str) -> bool| {
            let (_, path) = cgroups
                .iter()
                .find(|(controllers, _)| is_wanted(controllers))?;
            Some(Self {
                version,
                path: Path::new(path),
            })
        };
        find(Version::One, lists_memory).or_else(|| find(Version::Two, str::is_empty))
    }
}

fn lists_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

/// One mount of the memory hierarchy, or of a part of it.
pub struct Hierarchy {
    point: PathBuf,
    root: PathBuf,
    /// The folder of our cgroup namespace's root, if the mount begins above it.
    namespace: Option<PathBuf>,
    /// It begins at the host's root cgroup, so no ancestor's limit is hidden.
    pub is_whole: bool,
}

impl Hierarchy {
    /// Those of `mounts` that have the memory controller. `filesystem` is where their mount points
    /// begin, and `us` and `pid` are of the process that read the table.
    pub fn all(mounts: &[Mount], filesystem: &Path, us: Membership, pid: Pid) -> Vec<Self> {
        let has_memory = |mount: &&Mount| match us.version {
            Version::One => mount.filesystem == "cgroup" && lists_memory(&mount.options),
            Version::Two => mount.filesystem == "cgroup2",
        };
        let open = |mount: &Mount| {
            let point = filesystem.join(mount.point.trim_start_matches('/'));
            // Only the root cgroup has the one file, and only it lacks the other.
            let is_whole = match us.version {
                Version::One => point.join("release_agent").exists(),
                Version::Two => !point.join("cgroup.type").exists(),
            };
            let namespace = match split(Path::new(&mount.root)) {
                (depth @ 1.., rest) if rest.as_os_str().is_empty() => {
                    find_namespace(&point, depth, us.path, pid)
                }
                _ => None,
            };
            point.join("cgroup.procs").is_file().then(|| Self {
                point,
                root: mount.root.clone().into(),
                namespace,
                is_whole,
            })
        };
        mounts.iter().filter(has_memory).filter_map(open).collect()
    }

    /// `None` if the cgroup lies outside this mount.
    pub fn folder(&self, path: &Path) -> Option<PathBuf> {
        if let Some(below) = path
            .strip_prefix(&self.root)
            .ok()
            .filter(|below| !below.starts_with(".."))
        {
            return Some(self.point.join(below));
        }
        let (levels, rest) = split(path);
        let ancestor = self.namespace.as_ref()?.ancestors().nth(levels)?;
        ancestor
            .starts_with(&self.point)
            .then(|| ancestor.join(rest))
    }
}

/// How many levels a path climbs, and the way down from there.
fn split(path: &Path) -> (usize, PathBuf) {
    let levels = path
        .components()
        .filter(|part| *part == Component::ParentDir)
        .count();
    (
        levels,
        path.components()
            .filter(|part| matches!(part, Component::Normal(_)))
            .collect(),
    )
}

/// The kernel hides the names between a mount's root and the namespace's. Of the folders at that
/// depth, the right one is that below which our own path leads to our own pid.
fn find_namespace(folder: &Path, depth: usize, own_path: &Path, pid: Pid) -> Option<PathBuf> {
    if depth == 0 {
        let members = std::fs::read_to_string(
            folder
                .join(own_path.strip_prefix("/").ok()?)
                .join("cgroup.procs"),
        )
        .ok()?;
        return members
            .lines()
            .any(|line| line.parse() == Ok(pid))
            .then(|| folder.to_owned());
    }
    let mut below = std::fs::read_dir(folder)
        .ok()?
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    below.find_map(|entry| find_namespace(&entry.path(), depth - 1, own_path, pid))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::proc_text;

    const US: Pid = 77;

    /// A version 2 host, on which we are in `system.slice/docker-us.scope`.
    fn host() -> tempfile::TempDir {
        let top = tempfile::tempdir().unwrap();
        for (cgroup, members) in [
            ("", "1"),
            ("system.slice", ""),
            ("system.slice/docker-job.scope", "7\n770"),
            ("system.slice/docker-us.scope", "76\n77"),
            ("user.slice", ""),
            ("user.slice/session.scope", "9"),
        ] {
            let folder = top.path().join("host").join(cgroup);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("cgroup.procs"), members).unwrap();
            if !cgroup.is_empty() {
                std::fs::write(folder.join("cgroup.type"), "domain").unwrap();
            }
        }
        top
    }

    fn mounted(filesystem: &Path, root: &str, point: &str, own_path: &str) -> Hierarchy {
        let table = format!(
            "1 1 0:1 / / rw - overlay overlay rw\n2 1 0:2 {root} {point} rw - cgroup2 cgroup rw"
        );
        let us = Membership {
            version: Version::Two,
            path: Path::new(own_path),
        };
        let mut all = Hierarchy::all(&proc_text::mounts(table.as_bytes()), filesystem, us, US);
        assert_eq!(all.len(), 1);
        all.remove(0)
    }

    #[test]
    fn the_hosts_mount_leads_to_every_cgroup_from_a_private_namespace() {
        let top = host();
        let hierarchy = mounted(top.path(), "/../..", "/host", "/");
        assert!(hierarchy.is_whole);
        for (path, folder) in [
            ("/", "system.slice/docker-us.scope"),
            ("/child", "system.slice/docker-us.scope/child"),
            ("/..", "system.slice"),
            ("/../docker-job.scope", "system.slice/docker-job.scope"),
            (
                "/../../user.slice/session.scope",
                "user.slice/session.scope",
            ),
        ] {
            assert_eq!(
                hierarchy.folder(Path::new(path)),
                Some(top.path().join("host").join(folder)),
                "{path}"
            );
        }
        assert_eq!(hierarchy.folder(Path::new("/../../../beyond")), None);
    }

    #[test]
    fn a_containers_own_mount_leads_only_below_itself() {
        let top = host();
        let hierarchy = mounted(top.path(), "/", "/host/system.slice/docker-us.scope", "/");
        assert!(!hierarchy.is_whole);
        assert_eq!(
            hierarchy.folder(Path::new("/")),
            Some(top.path().join("host/system.slice/docker-us.scope"))
        );
        assert_eq!(hierarchy.folder(Path::new("/../docker-job.scope")), None);
    }

    #[test]
    fn in_the_hosts_namespace_a_path_is_a_folder() {
        let top = host();
        let hierarchy = mounted(top.path(), "/", "/host", "/system.slice/docker-us.scope");
        assert!(hierarchy.is_whole);
        assert_eq!(
            hierarchy.folder(Path::new("/user.slice")),
            Some(top.path().join("host/user.slice"))
        );
    }

    #[test]
    fn on_a_hybrid_host_version_1_has_the_memory_controller() {
        let cgroups = [("", "/two"), ("cpu,memory", "/one")]
            .map(|(list, path)| (list.to_owned(), path.to_owned()));
        let found = Membership::of(&cgroups).unwrap();
        assert_eq!(
            (found.version, found.path),
            (Version::One, Path::new("/one"))
        );
    }
}
