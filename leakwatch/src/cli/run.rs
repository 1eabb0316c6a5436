//! `leakwatch run`: starts a command, and reports when it ends.

use std::ffi::{OsString, c_int, c_void};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use rustix::process::{
    Gid, Resource, Rlimit, Uid, WaitId, WaitIdOptions, getrlimit, setrlimit, waitid,
};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use uzers::os::unix::UserExt;

use super::output::{Output, sudo_caller};
use super::replay::Evidence;
use crate::engine::{Engine, Inspection, Scope, Terms};
use crate::gpu::GpuMonitor;
use crate::observation::Pid;
use crate::units;

/// What shells answer for a command that is missing, or cannot be run.
const NOT_FOUND: u8 = 127;
const NOT_RUNNABLE: u8 = 126;

#[derive(clap::Args)]
pub struct Arguments {
    /// The slowdown that the command may suffer
    #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = units::parse_percent)]
    budget: f64,
    /// The least that it must gain in all to count as growing [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    min_growth: Option<u64>,
    #[command(flatten)]
    gate: super::gate::Gate,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    evidence: Evidence,
    #[command(flatten)]
    nvml: super::Nvml,
    /// Accepted as by every client command; `run` needs no daemon
    #[arg(long, value_name = "PATH", hide = true)]
    socket: Option<OsString>,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    arguments.output.check()?;
    let (caller, descriptors) = (sudo_caller(), getrlimit(Resource::Nofile));
    let mut engine = Engine::start(
        Scope::Only {
            pids: Vec::new(),
            cgroups: Vec::new(),
        },
        GpuMonitor::start(arguments.nvml.library)?,
    )?;
    let recording = arguments.evidence.create_recording()?;
    let (sender, delivered) = mpsc::channel();
    let finish_early = Arc::new(AtomicBool::new(false));
    let watch = |pid| {
        engine.watch(pid);
        let terms = Terms {
            viewer: crate::target::own_user(),
            budget: arguments.budget,
            min_growth: arguments
                .min_growth
                .or(arguments.gate.min_growth())
                .unwrap_or(crate::config::DEFAULT_MIN_GROWTH),
            seconds: None,
            is_awaited: true,
            is_from_start: true,
            warm_up: arguments.gate.warm_up.unwrap_or(0.0),
            own_code: arguments.evidence.own_code.folders.clone(),
        };
        let (finish_early, deliver) = (
            finish_early.clone(),
            Box::new(move |report| drop(sender.send(report))),
        );
        engine.inspect(Inspection {
            pid,
            terms,
            recording,
            finish_early,
            progress: None,
            deliver,
        })?;
        while engine.is_preparing() {
            engine.step(None);
        }
        Ok(())
    };
    let mut child = match start(&arguments.command, caller, descriptors, watch)? {
        Ok(child) => child,
        Err(error) => {
            log::error!(
                "cannot run {}: {error}. Check its name and PATH, which sudo resets",
                arguments.command[0].display()
            );
            return Ok(ExitCode::from(
                if error.kind() == std::io::ErrorKind::NotFound {
                    NOT_FOUND
                } else {
                    NOT_RUNNABLE
                },
            ));
        }
    };
    pass_on_signals(&child);
    let report = loop {
        // What the command leaves running does not keep us. Its exit is seen first, so the step hears of it.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let has_exited = waitid(
            WaitId::Pid(rustix::process::Pid::from_child(&child)),
            options,
        )
        .is_ok_and(|status| status.is_some());
        finish_early.store(has_exited, Ordering::Relaxed);
        engine.step(None);
        if let Ok(report) = delivered.try_recv() {
            break report;
        }
    };
    CHILD.store(0, Ordering::Relaxed);
    let status = child.wait()?;
    if let Err(error) = arguments.output.write_beside_command(
        &report,
        caller.map(|(user, group)| (user.as_raw(), group.as_raw())),
    ) {
        log::error!("{error:#}");
    }
    let gate = arguments.gate.judge(&report);
    Ok(
        match status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1)
        {
            0 => gate,
            failure => ExitCode::from(failure as u8),
        },
    )
}

/// The child waits before its exec until `watch` has returned, so that nothing it does is missed.
fn start(
    words: &[OsString],
    caller: Option<(Uid, Gid)>,
    descriptors: Rlimit,
    watch: impl FnOnce(Pid) -> Result<()>,
) -> Result<std::io::Result<Child>> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let mut groups = Vec::new();
    if let Some((user, group)) =
        caller.and_then(|(user, group)| Some((uzers::get_user_by_uid(user.as_raw())?, group)))
    {
        command
            .env("HOME", user.home_dir())
            .env("USER", user.name())
            .env("LOGNAME", user.name());
        let listed = uzers::get_user_groups(user.name(), group.as_raw()).unwrap_or_default();
        // The lookup pads its answer with root's group.
        groups.extend(
            listed
                .iter()
                .map(|group| Gid::from_raw(group.gid()))
                .filter(|id| !id.is_root() || group.is_root()),
        );
    }
    let (mut ours, mut theirs) = UnixStream::pair()?;
    let prepare = move || {
        setrlimit(Resource::Nofile, descriptors)?;
        if let Some((user, group)) = caller {
            set_thread_groups(&groups)?;
            set_thread_res_gid(group, group, group)?;
            set_thread_res_uid(user, user, user)?;
        }
        theirs.write_all(&std::process::id().to_ne_bytes())?;
        theirs.read_exact(&mut [0])
    };
    // SAFETY: between fork and exec the closure only makes system calls.
    unsafe { command.pre_exec(prepare) };
    let spawning = std::thread::spawn(move || command.spawn());
    let mut pid = [0; 4];
    let watched = ours.read_exact(&mut pid).map_or(Ok(()), |()| {
        watch(Pid::from_ne_bytes(pid)).and_then(|()| Ok(ours.write_all(&[0])?))
    });
    let _ = ours.shutdown(std::net::Shutdown::Both);
    let spawned = spawning.join().ok().context("cannot start the command")?;
    watched.map(|()| spawned)
}

static CHILD: AtomicI32 = AtomicI32::new(0);

extern "C" fn pass_on(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let child = CHILD.load(Ordering::Relaxed);
    // SAFETY: the kernel passes a valid `info`, and kill is signal-safe. The child is not reaped
    // while its pid is set, so that pid is still its own.
    unsafe {
        // What the terminal sends goes to the whole group, and so has reached the command already.
        if child != 0 && (*info).si_code != libc::SI_KERNEL && (*info).si_pid() != child {
            libc::kill(child, signal);
        }
    }
}

/// Whoever signals `run` means the command, as if it had been started directly.
fn pass_on_signals(child: &Child) {
    CHILD.store(child.id() as i32, Ordering::Relaxed);
    for signal in [
        libc::SIGHUP,
        libc::SIGINT,
        libc::SIGQUIT,
        libc::SIGTERM,
        libc::SIGUSR1,
        libc::SIGUSR2,
    ] {
        // SAFETY: an all-zero `sigaction` is valid, and the handler has the signature of SA_SIGINFO.
        unsafe {
            let (sa_sigaction, sa_flags) = (
                pass_on as *const () as usize,
                libc::SA_SIGINFO | libc::SA_RESTART,
            );
            libc::sigaction(
                signal,
                &libc::sigaction {
                    sa_sigaction,
                    sa_flags,
                    ..std::mem::zeroed()
                },
                std::ptr::null_mut(),
            );
        }
    }
}
