//! The only door to a watched process's /proc files, memory and binaries. Everything here reads.

mod cached;
pub mod cgroup;
mod counted;
pub mod discovery;
mod files;
pub mod glibc;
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
use crate::observation::Pid;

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
