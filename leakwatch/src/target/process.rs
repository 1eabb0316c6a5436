//! One process, held by a descriptor of its /proc folder, which a reused pid does not inherit.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;

use rustix::fs::{
    AtFlags, Dir, Mode, OFlags, Statx, StatxFlags, openat, readlinkat, statat, statx,
};

use super::files::{self, Credentials, FileError};
use super::proc_text::{self, Mount, Table};
use super::{Filesystem, Memory, Region, Regions, Stat, TargetError, cgroup};
use crate::clock;
use crate::health::ReadFailure;
use crate::observation::{Counters, Pid, ROOT, Role, Rollup, Scheduling, Uid};

type Result<T> = std::result::Result<T, TargetError>;

pub struct Process {
    pid: Pid,
    folder: OwnedFd,
}

/// What can make a return probe fatal, in any of the threads.
#[derive(Default)]
pub struct Confinement {
    pub seccomp: bool,
    pub shadow_stack: bool,
}

impl Process {
    pub fn open(pid: Pid) -> Result<(Self, Stat)> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder =
            rustix::fs::open(format!("/proc/{pid}"), flags, Mode::empty()).map_err(|error| {
                match error {
                    rustix::io::Errno::NOENT => TargetError::NoSuchProcess(pid),
                    error => TargetError::Unreadable {
                        pid,
                        file: "",
                        cause: error.into(),
                    },
                }
            })?;
        let process = Self { pid, folder };
        let stat = process
            .stat()
            .ok()
            .filter(|stat| !stat.has_ended)
            .ok_or(TargetError::NoSuchProcess(pid))?;
        if stat.is_kernel_thread {
            return Err(TargetError::KernelThread(pid));
        }
        match process.table("status")?.number("Tgid") {
            Some(leader) if leader != u64::from(pid) => Err(TargetError::Thread {
                thread: pid,
                process: leader as Pid,
            }),
            _ => Ok((process, stat)),
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    fn failed(&self, file: &'static str) -> impl Fn(io::Error) -> TargetError {
        let pid = self.pid;
        move |cause| {
            match cause.raw_os_error() {
                Some(libc::ESRCH | libc::ENOENT) | None => ReadFailure::ProcessGone.count(),
                Some(libc::EACCES | libc::EPERM) => ReadFailure::ProcDenied.count(),
                Some(_) => ReadFailure::ProcUnreadable.count(),
            }
            TargetError::Unreadable { pid, file, cause }
        }
    }

    fn open_entry(&self, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(openat(
            &self.folder,
            name,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    /// `read_to_end` would also seek and stat, which doubles the cost of watching a process.
    fn read_entry(&self, name: &str) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (self.open_entry(name, OFlags::RDONLY)?, Vec::new());
        loop {
            bytes.reserve(4096);
            if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))? == 0 {
                return Ok(bytes);
            }
        }
    }

    fn parse<T>(&self, file: &'static str, parser: impl FnOnce(Vec<u8>) -> Option<T>) -> Result<T> {
        self.read_entry(file)
            .and_then(|bytes| parser(bytes).ok_or(ErrorKind::NotFound.into()))
            .map_err(self.failed(file))
    }

    pub(super) fn table(&self, file: &'static str) -> Result<Table> {
        self.parse(file, |bytes| Some(Table(bytes)))
    }

    fn link(&self, file: &'static str) -> Result<String> {
        let target = readlinkat(&self.folder, file, Vec::new())
            .map_err(io::Error::from)
            .map_err(self.failed(file))?;
        Ok(target
            .to_string_lossy()
            .trim_end_matches(" (deleted)")
            .to_owned())
    }

    /// The paths of the entries of `fd` or `task`.
    pub(super) fn entries(&self, folder: &'static str) -> impl Iterator<Item = String> {
        let listing = self
            .open_entry(folder, OFlags::DIRECTORY)
            .ok()
            .and_then(|opened| Dir::new(opened).ok());
        let names = listing
            .into_iter()
            .flatten()
            .map_while(|entry| Some(entry.ok()?.file_name().to_str().ok()?.to_owned()));
        names
            .filter(|name| !name.starts_with('.'))
            .map(move |name| format!("{folder}/{name}"))
    }

    /// Of what a link in the folder points to. No file server is asked, so a hung one blocks nothing.
    pub(super) fn linked_metadata(&self, link: &str) -> Option<Statx> {
        statx(
            &self.folder,
            link,
            AtFlags::STATX_DONT_SYNC,
            StatxFlags::BASIC_STATS | StatxFlags::BTIME,
        )
        .ok()
    }

    pub fn stat(&self) -> Result<Stat> {
        self.parse("stat", |bytes| Stat::parse(&bytes))
    }

    pub fn is_alive(&self) -> bool {
        self.stat().is_ok_and(|stat| !stat.has_ended)
    }

    pub fn counters(&self) -> Result<Counters> {
        self.parse("status", |bytes| Table(bytes).counters())
    }

    /// Holds up the process's mmap and brk calls for some milliseconds a GiB.
    pub fn rollup(&self) -> Result<Rollup> {
        self.parse("smaps_rollup", |bytes| Table(bytes).rollup())
    }

    pub fn regions(&self) -> Result<Regions> {
        self.parse("maps", |bytes| Some(Regions::parse(&bytes)))
    }

    pub fn scheduling(&self) -> Result<Scheduling> {
        // By pid, and so before the read that fails if the pid is no longer this process's.
        let all_ran = clock::process_time(self.pid());
        self.parse("schedstat", |bytes| {
            let mut times = str::from_utf8(&bytes)
                .ok()?
                .split(' ')
                .map_while(|word| word.parse::<f64>().ok());
            let (main_ran, main_waited) = (times.next()? / 1e9, times.next()? / 1e9);
            Some(Scheduling {
                time: clock::now(),
                main_ran,
                main_waited,
                all_ran: all_ran?,
            })
        })
    }

    /// By the ids of our PID namespace.
    pub fn threads(&self) -> Vec<Pid> {
        self.entries("task")
            .filter_map(|task| task.strip_prefix("task/")?.parse().ok())
            .collect()
    }

    pub fn thread_stat(&self, thread: Pid) -> Option<Stat> {
        Stat::parse(&self.read_entry(&format!("task/{thread}/stat")).ok()?)
    }

    /// How often one of its threads has been given a CPU.
    pub fn switches_of(&self, thread: Pid) -> Option<u64> {
        let times = self.read_entry(&format!("task/{thread}/schedstat")).ok()?;
        str::from_utf8(&times)
            .ok()?
            .split_ascii_whitespace()
            .nth(2)?
            .parse()
            .ok()
    }

    /// This reads the process's memory, and so can hang with it.
    pub fn role(&self) -> Result<Role> {
        let (stat, arguments) = (self.stat()?, self.parse("cmdline", Some)?);
        self.parse("environ", |environment| {
            Some(super::role::parse(
                &environment,
                &arguments,
                &stat.name,
                stat.is_fork,
            ))
        })
    }

    /// This too reads the process's memory.
    pub fn arguments(&self) -> Result<Vec<String>> {
        self.parse("cmdline", |bytes| {
            Some(
                String::from_utf8_lossy(&bytes)
                    .split_terminator('\0')
                    .map(str::to_owned)
                    .collect(),
            )
        })
    }

    pub(super) fn mount_namespace(&self) -> Result<String> {
        self.link("ns/mnt")
    }

    pub fn confinement(&self) -> Result<Confinement> {
        let threads = self
            .entries("task")
            .filter_map(|task| self.read_entry(&format!("{task}/status")).ok());
        let mut found = Confinement::default();
        for status in threads.map(Table).chain([self.table("status")?]) {
            found.seccomp |= status.number("Seccomp").is_some_and(|mode| mode != 0);
            found.shadow_stack |= status
                .text("x86_Thread_features")
                .is_some_and(|list| list.contains("shstk"));
        }
        Ok(found)
    }

    pub fn user(&self) -> Option<Uid> {
        self.table("status").ok()?.number("Uid")?.try_into().ok()
    }

    /// The user who could debug it. A setuid or undumpable process is root's.
    pub fn owner(&self) -> Uid {
        let sole_user = || {
            // The kernel gives the files of an undumpable process to root.
            let user = statat(&self.folder, "status", AtFlags::empty())
                .ok()?
                .st_uid;
            let status = self.table("status").ok()?;
            (status
                .numbers("Uid")
                .filter(|id| *id == u64::from(user))
                .count()
                == 4)
                .then_some(user)
        };
        sole_user().unwrap_or(ROOT)
    }

    /// The name of its executable.
    pub fn program(&self) -> Result<String> {
        Ok(self
            .link("exe")?
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_owned())
    }

    pub fn working_directory(&self) -> Result<String> {
        self.link("cwd")
    }

    /// The controllers and the path of each.
    pub fn cgroups(&self) -> Vec<(String, String)> {
        cgroup::parse_memberships(&self.read_entry("cgroup").unwrap_or_default())
    }

    pub fn memory_cgroup(&self) -> Option<PathBuf> {
        cgroup::memory_folder(&self.cgroups())
    }

    pub(super) fn mounts(&self) -> Vec<Mount> {
        proc_text::mounts(&self.read_entry("mountinfo").unwrap_or_default())
    }

    pub(super) fn root(&self) -> Result<OwnedFd> {
        self.open_entry("root", OFlags::PATH | OFlags::DIRECTORY)
            .map_err(self.failed("root"))
    }

    pub fn memory(&self) -> Result<Memory> {
        let open = |file| {
            self.open_entry(file, OFlags::RDONLY)
                .map(File::from)
                .map_err(self.failed(file))
        };
        let contents = open("mem")
            .or_else(|error| super::lender::borrow_memory(self.folder.as_fd()).ok_or(error))?;
        Ok(Memory::new(contents, open("pagemap")?))
    }

    /// The size of the mapped file and the time of its last change, as far as the kernel has them at hand.
    pub fn mapped_version(&self, region: &Region) -> Option<(u64, i64, u32)> {
        let by_name = || {
            self.linked_metadata(&format!("root{}", region.path()))
                .filter(|named| region.file.is_some_and(|file| file.inode == named.stx_ino))
        };
        let metadata = self.linked_metadata(&region.link_name()).or_else(by_name)?;
        Some((
            metadata.stx_size,
            metadata.stx_mtime.tv_sec,
            metadata.stx_mtime.tv_nsec,
        ))
    }

    /// Gives `read` the very file that is mapped, even if it was deleted or lies in another mount
    /// namespace. What root may not open (on FUSE, or NFS with root_squash) is opened as the job's user.
    pub fn with_mapped_file<T: Send + 'static>(
        &self,
        region: &Region,
        read: impl FnOnce(File) -> Option<T> + Send + 'static,
    ) -> std::result::Result<T, FileError> {
        static STUCK: AtomicUsize = AtomicUsize::new(0);
        let handle = match self.open_entry(&region.link_name(), OFlags::PATH) {
            // Only root may follow these links. Others can reach the file by its name, if that still leads to it.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                let handle = files::resolve(
                    &self.open_entry("root", OFlags::PATH)?,
                    region.path(),
                    OFlags::PATH,
                )?;
                let is_same = region.file.is_some_and(|file| {
                    rustix::fs::fstat(&handle).is_ok_and(|is| is.st_ino == file.inode)
                });
                is_same.then_some(handle).ok_or(FileError::Unreadable)?
            }
            handle => handle?,
        };
        let credentials = self.credentials().map_err(|_| FileError::Unreadable)?;
        files::within_time(&STUCK, move || {
            let file = match files::reopen_regular(&handle) {
                Err(FileError::Denied) => credentials
                    .assume_on_this_thread()
                    .and_then(|()| files::reopen_regular(&handle)),
                opened => opened,
            };
            read(file?).ok_or(FileError::Unreadable)
        })
    }

    fn credentials(&self) -> Result<Credentials> {
        self.parse("status", |bytes| Credentials::of(&Table(bytes)))
    }

    pub fn filesystem(&self) -> Result<Filesystem> {
        Ok(Filesystem::new(self.root()?, self.credentials()?))
    }
}
