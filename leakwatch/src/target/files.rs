//! Opens files that a job names: inside its root, with its rights, and without waiting for long.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, fstat, fstatfs, openat2};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::proc_text::Table;
use crate::health::ReadFailure;

/// Far more than a slow file server takes for one file.
const PATIENCE: Duration = Duration::from_secs(3);
/// Each job has a worker process of its own, and so an allowance of its own.
const MAX_STUCK_THREADS: usize = 4;
const MAX_TEXT_BYTES: u64 = 8 << 20;
const MAX_FOLDER_ENTRIES: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileError {
    #[error("neither root nor the job's user may read it")]
    Denied,
    #[error("its filesystem does not answer")]
    Hangs,
    #[error("it cannot be read")]
    Unreadable,
}

impl<E: Into<io::Error>> From<E> for FileError {
    fn from(error: E) -> Self {
        if error.into().kind() == io::ErrorKind::PermissionDenied {
            Self::Denied
        } else {
            Self::Unreadable
        }
    }
}

/// Runs `work` on a thread that is abandoned if it hangs, as it does on a dead mount. `stuck` counts
/// those of one purpose, so that hung source files do not also cost the job its binaries.
pub(super) fn within_time<T: Send + 'static>(
    stuck: &'static AtomicUsize,
    work: impl FnOnce() -> Result<T, FileError> + Send + 'static,
) -> Result<T, FileError> {
    if stuck.load(Ordering::Relaxed) >= MAX_STUCK_THREADS {
        return Err(FileError::Hangs);
    }
    let (sender, done) = mpsc::sync_channel(0);
    let run = move || {
        if sender.send(work()).is_err() {
            stuck.fetch_sub(1, Ordering::Relaxed);
        }
    };
    std::thread::Builder::new()
        .name("files".into())
        .spawn(run)?;
    match done.recv_timeout(PATIENCE) {
        Ok(result) => result,
        Err(mpsc::RecvTimeoutError::Disconnected) => Err(FileError::Unreadable),
        Err(mpsc::RecvTimeoutError::Timeout) => {
            stuck.fetch_add(1, Ordering::Relaxed);
            Err(FileError::Hangs)
        }
    }
}

/// Opening a FIFO blocks, opening a device acts, and /proc shows what its reader may see.
pub(super) fn reopen_regular(handle: &OwnedFd) -> Result<File, FileError> {
    let is_regular = FileType::from_raw_mode(fstat(handle)?.st_mode).is_file();
    if !is_regular || [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&fstatfs(handle)?.f_type)
    {
        return Err(FileError::Unreadable);
    }
    Ok(File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?)
}

pub(super) fn resolve(root: &OwnedFd, path: &str, flags: OFlags) -> Result<OwnedFd, FileError> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    Ok(openat2(
        root,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )?)
}

pub(super) struct Credentials {
    user: Uid,
    group: Gid,
    groups: Vec<Gid>,
}

impl Credentials {
    pub fn of(status: &Table) -> Option<Self> {
        let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX);
        Some(Self {
            user: Uid::from_raw(id(status.number("Uid")?)?),
            group: Gid::from_raw(id(status.number("Gid")?)?),
            groups: status
                .numbers("Groups")
                .filter_map(id)
                .map(Gid::from_raw)
                .collect(),
        })
    }

    /// FUSE serves only a thread whose real and saved ids are its user's too. That user could then
    /// signal the thread, and so end the worker of their own job.
    pub fn assume_on_this_thread(&self) -> Result<(), FileError> {
        // Without the right to change them, the job's files are read with our own.
        if !super::is_capable(
            rustix::thread::CapabilitySet::SETUID | rustix::thread::CapabilitySet::SETGID,
        ) {
            return (self.user == rustix::process::geteuid())
                .then_some(())
                .ok_or(FileError::Denied);
        }
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(self.group, self.group, self.group)?;
        Ok(set_thread_res_uid(self.user, self.user, self.user)?)
    }
}

struct View {
    root: OwnedFd,
    credentials: Credentials,
    has_hung: AtomicBool,
}

/// A job's view of the files. It outlasts the job.
#[derive(Clone)]
pub struct Filesystem(Arc<View>);

impl Filesystem {
    pub(super) fn new(root: OwnedFd, credentials: Credentials) -> Self {
        Self(Arc::new(View {
            root,
            credentials,
            has_hung: AtomicBool::new(false),
        }))
    }

    pub fn has_hung(&self) -> bool {
        self.0.has_hung.load(Ordering::Relaxed)
    }

    fn as_job<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&OwnedFd, &str) -> Result<T, FileError> + Send + 'static,
    ) -> Option<T> {
        static STUCK: AtomicUsize = AtomicUsize::new(0);
        if self.has_hung() || !path.starts_with('/') {
            return None;
        }
        let (view, path) = (self.0.clone(), path.to_owned());
        let result = within_time(&STUCK, move || {
            view.credentials.assume_on_this_thread()?;
            work(&view.root, &path)
        });
        match result {
            Ok(value) => return Some(value),
            Err(FileError::Hangs) => {
                self.0.has_hung.store(true, Ordering::Relaxed);
                ReadFailure::FileHung.count();
            }
            Err(_) => ReadFailure::FileUnreadable.count(),
        }
        None
    }

    pub fn open(&self, path: &str) -> Option<File> {
        self.as_job(path, |root, path| {
            reopen_regular(&resolve(root, path, OFlags::PATH)?)
        })
    }

    /// What `pick` makes of the file's lines.
    pub fn with_lines<T: Send + 'static>(
        &self,
        path: &str,
        pick: impl FnOnce(&mut dyn Iterator<Item = String>) -> T + Send + 'static,
    ) -> Option<T> {
        self.as_job(path, |root, path| {
            let file = reopen_regular(&resolve(root, path, OFlags::PATH)?)?;
            let lines = BufReader::new(file.take(MAX_TEXT_BYTES))
                .split(b'\n')
                .map_while(Result::ok);
            Ok(pick(
                &mut lines.map(|line| String::from_utf8_lossy(&line).into_owned()),
            ))
        })
    }

    pub fn names_in(&self, folder: &str) -> Option<Vec<String>> {
        self.as_job(folder, |root, folder| {
            let entries =
                Dir::new(resolve(root, folder, OFlags::DIRECTORY)?)?.map_while(Result::ok);
            Ok(entries
                .take(MAX_FOLDER_ENTRIES)
                .map(|entry| entry.file_name().to_string_lossy().into_owned())
                .collect())
        })
    }
}
