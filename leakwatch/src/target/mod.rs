//! The only door to a watched process's /proc files, memory and binaries. Everything here reads.

mod cached;
pub mod cgroup;
mod counted;
pub mod discovery;
mod files;
pub mod glibc;
pub mod lender;
pub mod limits;
mod memory;
mod memory_source;
pub mod native;
pub mod places;
pub mod proc_text;
mod process;
pub mod pymalloc;
mod regions;
mod role;
pub mod shared;

pub use self::cached::{CachedMemory, Readable};
pub use self::counted::CountedPages;
pub use self::files::{FileError, Filesystem};
pub use self::memory::Memory;
pub use self::memory_source::MemorySource;
pub use self::proc_text::Stat;
pub use self::process::Process;
pub use self::regions::{Region, Regions};
use crate::observation::{Pid, Uid};

pub fn own_user() -> Uid {
    rustix::process::geteuid().as_raw()
}

/// Of this kernel's smallest page: [`crate::observation::PAGE_SIZE`], or on arm64 up to 16 times that.
pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// Whether this thread has all of these capabilities.
pub fn is_capable(wanted: rustix::thread::CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|ours| ours.effective.contains(wanted))
}

/// Yama's `ptrace_scope`, which is 0 where the kernel has no Yama.
pub fn ptrace_scope() -> u8 {
    let text = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}

/// What would let us read a process's memory.
pub fn memory_remedy() -> String {
    match (ptrace_scope(), own_user()) {
        (3.., _) => {
            "kernel.yama.ptrace_scope is 3, which allows it to nobody until the next boot".into()
        }
        (_, crate::observation::ROOT) => "in Docker, add --cap-add=SYS_PTRACE".into(),
        (0, _) => "run this as the process's user, or with sudo".into(),
        (1, _) => {
            "kernel.yama.ptrace_scope is 1: start the job with `leakwatch run`, or use sudo".into()
        }
        (2, _) => "kernel.yama.ptrace_scope is 2: use sudo".into(),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error("there is no process {0}: find the job's pid with `ps`")]
    NoSuchProcess(Pid),
    #[error("{0} is a kernel thread, which has no memory of its own: give the pid of a program")]
    KernelThread(Pid),
    #[error("{thread} is a thread of process {process}: give {process}")]
    Thread { thread: Pid, process: Pid },
    #[error("cannot read /proc/{pid}/{file}: {cause}")]
    Unreadable {
        pid: Pid,
        file: &'static str,
        cause: std::io::Error,
    },
}
