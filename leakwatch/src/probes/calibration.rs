//! Learns on a child of our own what a trap costs on this host, and whether a return probe is safe
//! under seccomp: from Linux 6.11 until a later fix it makes a system call that filters may kill for.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use leakwatch_common::{Counters, cookie};

use super::attach::{Handler, close_in};
use super::helper::Link;
use super::point::Point;
use super::refusal::Refusal;
use crate::arch::specimen;
use crate::clock;
use crate::observation::{Pid, Seconds};
use crate::stacks::Binary;
use crate::target::Process;

const SPECIMENS: [extern "C" fn(u64); 3] =
    [specimen::emulated, specimen::stepped, specimen::returning];
/// In a real job each trap also evicts the job's own code and data from the caches.
const CACHE_EFFECT: f64 = 1.35;

#[derive(Clone, Copy, Debug)]
pub struct Calibration {
    pub emulated_hit: Seconds,
    pub stepped_hit: Seconds,
    pub return_hit: Seconds,
    /// How long closing one link takes.
    pub close: Seconds,
    pub safe_under_seccomp: bool,
}

impl Calibration {
    /// From the hits that were emulated, stepped, and on return.
    pub(super) fn traps(&self, [emulated, stepped, returned]: [u64; 3]) -> Seconds {
        emulated as f64 * self.emulated_hit
            + stepped as f64 * self.stepped_hit
            + returned as f64 * self.return_hit
    }

    pub(super) fn stall(&self, counters: &Counters) -> Seconds {
        self.traps([
            counters.emulated_hits,
            counters.stepped_hits,
            counters.return_hits,
        ]) + counters.block_stacks as f64 * crate::observation::STACK_COST
    }

    pub(super) fn allows_return_probes(&self, process: &Process) -> Result<(), Refusal> {
        match process.confinement().map_err(|_| Refusal::Ended)? {
            confinement if confinement.seccomp && !self.safe_under_seccomp => Err(Refusal::Seccomp),
            confinement if confinement.shadow_stack => Err(Refusal::ShadowStack),
            _ => Ok(()),
        }
    }

    /// `attach` puts entry or return probes on a process.
    pub(super) fn measure(
        mut attach: impl FnMut(&Binary, &[Point], Pid, Handler) -> Result<Vec<Link>>,
    ) -> Result<Self> {
        let (binary, points) =
            specimen_points().context("cannot find leakwatch's own code in its binary")?;
        let mut child = Child::start()?;
        let mut links = attach(&binary, &points, child.pid as Pid, Handler::MallocCall)?;
        links.extend(attach(
            &binary,
            &points[2..],
            child.pid as Pid,
            Handler::MallocReturn,
        )?);
        let mut costs = [0.0_f64; 3];
        child.socket.write_all(&[0])?;
        child
            .socket
            .read_exact(bytemuck::bytes_of_mut(&mut costs))?;
        let survived = child.socket.read_exact(&mut [0]).is_ok();
        let (count, closing) = (links.len(), clock::now());
        std::thread::scope(|scope| close_in(scope, links));
        let [emulated_hit, stepped_hit, entry_and_return] = costs.map(|cost| cost * CACHE_EFFECT);
        Ok(Self {
            emulated_hit,
            stepped_hit,
            return_hit: (entry_and_return - emulated_hit).max(0.0),
            close: (clock::now() - closing) / count as f64,
            safe_under_seccomp: survived && !super::is_disabled("uretprobe-seccomp"),
        })
    }
}

fn specimen_points() -> Option<(Binary, Vec<Point>)> {
    let (us, _) = Process::open(std::process::id()).ok()?;
    let regions = us.regions().ok()?;
    let addresses = SPECIMENS.map(|function| function as usize as u64);
    let region = regions.containing(addresses[0])?;
    let point = |(address, cookie): (u64, u64)| Point {
        file_offset: address - region.range.start + region.offset,
        cookie,
    };
    let points = addresses
        .into_iter()
        .zip([cookie::FREE, cookie::FREE, cookie::MALLOC])
        .map(point)
        .collect();
    Some((
        us.with_mapped_file(region, |file| Binary::open(file, "leakwatch"))
            .ok()?,
        points,
    ))
}

struct Child {
    pid: libc::pid_t,
    socket: UnixStream,
}

impl Child {
    fn start() -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // SAFETY: the child only makes system calls, so locks held by other threads do not matter.
        match unsafe { libc::fork() } {
            -1 => Err(std::io::Error::last_os_error()).context("cannot fork"),
            0 => {
                drop(socket);
                let _ = run_specimens(theirs);
                // SAFETY: ends the child without running the parent's destructors.
                unsafe { libc::_exit(0) }
            }
            pid => Ok(Self { pid, socket }),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        // SAFETY: waits for our own child, which ends once its socket is closed.
        unsafe { libc::waitpid(self.pid, std::ptr::null_mut(), 0) };
    }
}

fn run_specimens(mut socket: UnixStream) -> std::io::Result<()> {
    const CALLS: u32 = 100;
    socket.read_exact(&mut [0])?;
    let costs = SPECIMENS.map(|function| {
        let mut rounds = [0.0; 7].map(|_| {
            // Time spent waiting for a CPU is no cost of the trap.
            let start = clock::thread_time();
            (0..CALLS).for_each(|_| function(0));
            (clock::thread_time() - start) / f64::from(CALLS)
        });
        rounds.sort_unstable_by(f64::total_cmp);
        rounds[rounds.len() / 2]
    });
    socket.write_all(bytemuck::bytes_of(&costs))?;
    die_on_uretprobe_syscall()?;
    specimen::returning(0);
    socket.write_all(&[0])
}

fn die_on_uretprobe_syscall() -> std::io::Result<()> {
    /// Made by the kernel's own trampoline on x86-64. No call has this number on arm64.
    const URETPROBE: u32 = 335;
    let statement = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        statement(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, URETPROBE),
        statement(
            libc::BPF_RET | libc::BPF_K,
            0,
            libc::SECCOMP_RET_KILL_PROCESS,
        ),
        statement(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the program outlives the call. Not being dumpable spares the host a core file.
    let installed = unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program,
            ) == 0
    };
    if installed {
        Ok(())
    } else {
        Err(std::io::Error::last_os_error())
    }
}
