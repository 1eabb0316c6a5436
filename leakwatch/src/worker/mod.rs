//! The process that does, for one investigation, look or flight recorder, all that a job can make slow or crash: it reads
//! the job's memory and binaries, unwinds and names stacks, and runs the analysis. The engine
//! starts it, feeds it, and kills it when it does not answer.

mod checks;
mod faults;
mod flight;
mod journal;
mod look;
mod merge;
mod module_paths;
mod naming;
mod orders;
mod own_code;
pub mod protocol;
mod sampled;
mod scans;
mod session;
mod stack_table;
mod watchpoints;

use std::io::{BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};

use self::protocol::{Reply, Request};
use crate::analysis::holdings;
use crate::framing;

/// Several times what a scan of the largest Python heap takes.
const MAX_MEMORY_BYTES: u64 = 1536 << 20;

/// Standard input is a socket to the engine, and standard output the recording, if one is made.
pub fn main() -> Result<()> {
    confine()?;
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut replies = socket.try_clone()?;
    let cause = match std::panic::catch_unwind(|| serve(&socket)) {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => format!("{error:#}"),
        Err(panic) => format!("it panicked: {}", scans::panic_message(&*panic)),
    };
    // If the engine has gone, nobody is left to tell.
    let _ = replies.write_all(&framing::encode(&Reply::Failed(cause))?);
    Ok(())
}

fn serve(mut socket: &UnixStream) -> Result<()> {
    let mut requests = BufReader::with_capacity(1 << 18, socket);
    match framing::read(&mut requests)? {
        Request::Prepare(preparation) => session::serve(preparation, requests, socket),
        Request::RecordFlight { viewer, own_code } => {
            flight::serve(viewer, own_code, requests, socket)
        }
        Request::Look(request) => {
            let holdings = holdings::of(look::take(&request)?);
            Ok(socket.write_all(&framing::encode(&Reply::Holdings(Box::new(holdings)))?)?)
        }
        _ => anyhow::bail!("the engine did not prepare it"),
    }
}

fn confine() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"leakwatch-work")?;
    // A core file would hold the job's memory.
    for (resource, bytes) in [(Resource::Data, MAX_MEMORY_BYTES), (Resource::Core, 0)] {
        let limit = rustix::process::getrlimit(resource)
            .current
            .map_or(bytes, |current| current.min(bytes));
        setrlimit(
            resource,
            Rlimit {
                current: Some(limit),
                maximum: Some(limit),
            },
        )?;
    }
    // If memory runs out, we go before any job does.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // systemd signals the whole cgroup, but the engine still needs our last report.
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Ok(())
}
