//! A job's shared memory, counted by file: what it maps, what it has open, and what it left behind.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use rustix::fs::{
    AtFlags, Dir, FileType, MemfdFlags, Mode, OFlags, ResolveFlags, Statx, StatxFlags, fstat,
    openat2, statx,
};

use super::Process;
use super::proc_text::Mount;
use crate::clock;
use crate::observation::{FileId, Seconds, Segment};

const MAX_NAMED_FILES: usize = 100_000;
const MAX_ENTRIES_SEARCHED: usize = 200_000;
const MAX_DEPTH: usize = 6;
/// More containers than any pod has.
const MAX_NAMESPACES: usize = 64;

/// Of the kernel's own tmpfs, which holds memfds, System V segments and anonymous shared mappings.
static NAMELESS_DEVICE: LazyLock<Option<u64>> = LazyLock::new(|| {
    Some(
        fstat(rustix::fs::memfd_create("leakwatch", MemfdFlags::CLOEXEC).ok()?)
            .ok()?
            .st_dev,
    )
});

pub struct SharedMemory {
    job_started_unix: Seconds,
    /// Files in a mounted tmpfs that the job has used, and that may outlast their last descriptor.
    named: HashSet<FileId>,
    /// The size at first sight of files older than the job: only what they gain since is the job's.
    older: HashMap<FileId, u64>,
}

impl SharedMemory {
    pub fn new(job_started_unix: Seconds) -> Self {
        Self {
            job_started_unix,
            named: HashSet::new(),
            older: HashMap::new(),
        }
    }

    pub fn note_use(&mut self, file: FileId) {
        if Some(file.device) != *NAMELESS_DEVICE && self.named.len() < MAX_NAMED_FILES {
            self.named.insert(file);
        }
    }

    pub fn has_named_files(&self) -> bool {
        !self.named.is_empty()
    }

    /// Named files are looked for in each mount namespace of the `members`: a pod's first process, or a
    /// launcher, does not see the /dev/shm of the others.
    pub fn segments<'a>(
        &mut self,
        members: impl Iterator<Item = &'a Process>,
        users: impl Iterator<Item = &'a Process>,
    ) -> Vec<Segment> {
        let mut namespaces = HashSet::new();
        let viewers = members.filter(|member| {
            member
                .mount_namespace()
                .is_ok_and(|name| namespaces.insert(name))
        });
        let views: Vec<_> = viewers
            .take(MAX_NAMESPACES)
            .filter_map(|viewer| {
                let mut mounts = viewer.mounts();
                mounts.retain(|mount| mount.filesystem == "tmpfs");
                Some((viewer.root().ok()?, mounts))
            })
            .collect();
        let devices: HashSet<_> = views
            .iter()
            .flat_map(|(_, mounts)| mounts)
            .map(|mount| mount.device)
            .collect();
        let is_in_memory =
            |file: &FileId| Some(file.device) == *NAMELESS_DEVICE || devices.contains(&file.device);
        let mut found: HashMap<FileId, Segment> = HashMap::new();
        for user in users {
            let regions = user.regions();
            let mapped = regions
                .iter()
                .flat_map(|regions| regions.iter())
                .filter(|region| region.shared);
            let mapped = mapped.filter(|region| region.file.as_ref().is_some_and(is_in_memory));
            let links = mapped
                .map(|region| (region.link_name(), 0))
                .chain(user.entries("fd").map(|link| (link, 1)));
            for (link, descriptors) in links {
                let Some(metadata) = user
                    .linked_metadata(&link)
                    .filter(|m| is_regular(m) && is_in_memory(&id(m)))
                else {
                    continue;
                };
                let segment = found
                    .entry(id(&metadata))
                    .or_insert_with(|| self.segment(&metadata));
                segment.descriptors += descriptors;
                if segment.holders.last() != Some(&user.pid()) {
                    segment.holders.push(user.pid());
                }
            }
        }
        if !views.is_empty() {
            let devices: HashSet<_> = self.named.iter().map(|file| file.device).collect();
            let (mut named, mut entries_left, mut searched) =
                (Vec::new(), MAX_ENTRIES_SEARCHED, HashSet::new());
            for (root, mount) in views
                .iter()
                .flat_map(|(root, mounts)| mounts.iter().map(move |mount| (root, mount)))
            {
                if devices.contains(&mount.device)
                    && !searched.contains(&(mount.device, &mount.root))
                    && let Some(folder) = open_mount(root, mount)
                {
                    searched.insert((mount.device, &mount.root));
                    self.search(
                        folder,
                        mount.device,
                        &mount.point,
                        MAX_DEPTH,
                        &mut entries_left,
                        &mut named,
                    );
                }
            }
            self.named = named.iter().map(|(_, metadata)| id(metadata)).collect();
            for (path, metadata) in named {
                found
                    .entry(id(&metadata))
                    .or_insert_with(|| self.segment(&metadata))
                    .path = Some(path);
            }
        }
        self.older.retain(|file, _| found.contains_key(file));
        found.into_values().collect()
    }

    fn segment(&mut self, metadata: &Statx) -> Segment {
        /// File times and process start times are both coarse.
        const SLACK: Seconds = 1.5;
        let (file, bytes) = (id(metadata), metadata.stx_blocks * 512);
        // tmpfs has birth times since Linux 5.18.
        let born = if metadata.stx_mask & StatxFlags::BTIME.bits() != 0 {
            metadata.stx_btime
        } else {
            metadata.stx_ctime
        };
        let is_older = (born.tv_sec as f64) < self.job_started_unix.min(clock::unix_now()) - SLACK;
        let earlier = if is_older {
            *self.older.entry(file).or_insert(bytes)
        } else {
            self.older.get(&file).copied().unwrap_or(0)
        };
        Segment {
            file,
            bytes: bytes.saturating_sub(earlier),
            holders: Vec::new(),
            descriptors: 0,
            path: None,
        }
    }

    fn search(
        &self,
        folder: OwnedFd,
        device: u64,
        path: &str,
        depth: usize,
        entries_left: &mut usize,
        found: &mut Vec<(String, Statx)>,
    ) {
        for entry in Dir::read_from(&folder)
            .into_iter()
            .flatten()
            .map_while(Result::ok)
        {
            let Some(left) = entries_left.checked_sub(1) else {
                return;
            };
            *entries_left = left;
            let name = entry.file_name();
            let path = || format!("{path}/{}", name.to_string_lossy());
            if entry.file_type().is_dir() && depth > 0 && ![c".", c".."].contains(&name) {
                let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
                if let Ok(below) = openat2(
                    &folder,
                    name,
                    OFlags::DIRECTORY | OFlags::CLOEXEC,
                    Mode::empty(),
                    resolve,
                ) {
                    self.search(below, device, &path(), depth - 1, entries_left, found);
                }
            } else if self.named.contains(&FileId {
                device,
                inode: entry.ino(),
            }) {
                let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
                let metadata = statx(
                    &folder,
                    name,
                    flags,
                    StatxFlags::BASIC_STATS | StatxFlags::BTIME,
                );
                found.extend(
                    metadata
                        .ok()
                        .filter(is_regular)
                        .map(|metadata| (path(), metadata)),
                );
            }
        }
    }
}

fn id(metadata: &Statx) -> FileId {
    FileId {
        device: rustix::fs::makedev(metadata.stx_dev_major, metadata.stx_dev_minor),
        inode: metadata.stx_ino,
    }
}

fn is_regular(metadata: &Statx) -> bool {
    FileType::from_raw_mode(metadata.stx_mode.into()).is_file()
}

/// The path is followed in the kernel's cache alone, so a hung mount on the way blocks nothing.
pub(super) fn open_mount(root: &OwnedFd, mount: &Mount) -> Option<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED;
    // Any rename or mount on the host can make one such attempt fail.
    let handle = (0..8).find_map(|_| {
        openat2(
            root,
            &mount.point,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            resolve,
        )
        .ok()
    })?;
    let metadata = statx(
        &handle,
        "",
        AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
        StatxFlags::INO,
    )
    .ok()?;
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    (id(&metadata).device == mount.device)
        .then(|| rustix::fs::openat(&handle, ".", flags, Mode::empty()).ok())?
}
