//! Opens files that a job names: inside its root, with its rights, and without waiting for long.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, fstatfs, openat2};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::proc_text::Table;

const PATIENCE: Duration = Duration::from_secs(1);
const MAX_STUCK_THREADS: usize = 16;
const MAX_SOURCE_BYTES: u64 = 8 << 20;
const MAX_LINE_CHARACTERS: usize = 160;

/// Runs `work` on a thread that is abandoned if it hangs, as it does on a dead mount. `threads` counts
/// those of one purpose, so that hung source files do not also cost every job its binaries.
pub(super) fn within_time<T: Send + 'static>(
    threads: &'static AtomicUsize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    struct Slot(&'static AtomicUsize);
    impl Drop for Slot {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let (running, slot) = (threads.fetch_add(1, Ordering::Relaxed), Slot(threads));
    if running >= MAX_STUCK_THREADS {
        return None;
    }
    let (sender, done) = mpsc::channel();
    let run = move || {
        let result = work();
        drop(slot);
        let _ = sender.send(result);
    };
    std::thread::Builder::new().name("files".into()).spawn(run).ok()?;
    done.recv_timeout(PATIENCE).ok()
}

/// Opening a FIFO blocks, opening a device acts, and /proc shows what its reader may see.
pub(super) fn reopen_regular(handle: &OwnedFd) -> Option<File> {
    let is_regular = FileType::from_raw_mode(fstat(handle).ok()?.st_mode).is_file();
    let is_kernels = [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&fstatfs(handle).ok()?.f_type);
    (is_regular && !is_kernels).then(|| File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok())?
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
            groups: status.numbers("Groups").filter_map(id).map(Gid::from_raw).collect(),
        })
    }

    /// The real and saved ids stay root's, so that the job's user cannot signal the thread.
    fn assume_on_this_thread(&self) -> Option<()> {
        set_thread_groups(&self.groups).ok()?;
        set_thread_res_gid(None, self.group, None).ok()?;
        set_thread_res_uid(None, self.user, None).ok()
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
        Self(Arc::new(View { root, credentials, has_hung: AtomicBool::new(false) }))
    }

    fn with_file<T: Send + 'static>(
        &self,
        path: &str,
        read: impl FnOnce(File) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        if self.0.has_hung.load(Ordering::Relaxed) || !path.starts_with('/') {
            return None;
        }
        let (view, path) = (self.0.clone(), path.to_owned());
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        let result = within_time(&THREADS, move || {
            view.credentials.assume_on_this_thread()?;
            let (flags, resolve) =
                (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
            read(reopen_regular(&openat2(&view.root, path, flags, Mode::empty(), resolve).ok()?)?)
        });
        self.0.has_hung.store(result.is_none(), Ordering::Relaxed);
        result?
    }

    pub fn open(&self, path: &str) -> Option<File> {
        self.with_file(path, Some)
    }

    pub fn source_line(&self, path: &str, line: u32) -> Option<String> {
        self.with_file(path, move |file| {
            let mut lines = BufReader::new(file.take(MAX_SOURCE_BYTES)).split(b'\n').map_while(Result::ok);
            let text = lines.nth(line.checked_sub(1)? as usize)?;
            Some(String::from_utf8_lossy(&text).trim().chars().take(MAX_LINE_CHARACTERS).collect())
        })
    }
}
