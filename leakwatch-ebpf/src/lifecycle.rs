//! Fork, exec, exit and OOM kills. A fork carries the scope and the sampling over to the child.
#![expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a copy would take room on the 512-byte stack"
)]

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use leakwatch_common::{Event, Watched, kind};

use crate::kernel::{self, layout, read};
use crate::maps::{self, INTERPRETERS, SAMPLED, WATCHED};
use crate::output::{self, event};

#[raw_tracepoint(tracepoint = "sched_process_fork")]
pub fn on_fork(context: RawTracePointContext) -> u32 {
    let pid = kernel::current_pid();
    if maps::watched(pid).is_none() {
        return 0;
    }
    let task: u64 = context.arg(1);
    let thread: u32 = read(task, layout!(task_pid));
    let sampling = maps::sampled(pid);
    let mut start = Event {
        child: thread,
        ..event(kind::THREAD_START, pid)
    };
    if thread == read::<u32>(task, layout!(task_tgid)) {
        let child = kernel::pid_of(task);
        // SAFETY: it is made of integers.
        let fresh = Watched {
            host_pid: thread.into(),
            ..unsafe { core::mem::zeroed() }
        };
        if WATCHED.insert(child, &fresh, 0).is_err() {
            maps::count(|counters| counters.processes_lost += 1);
            debug!(&context, "no room to watch process {}", child);
            return 0;
        }
        if let Some(sampling) = &sampling
            && SAMPLED.insert(child, &**sampling, 0).is_err()
        {
            maps::count(|counters| counters.processes_lost += 1);
        }
        if let Some(python) = maps::interpreter(pid) {
            let _ = INTERPRETERS.insert(child, python, 0);
        }
        start.child = child;
        start.kind = kind::FORK;
        output::send_lifecycle(&start);
        start.kind = kind::PROCESS_START;
    }
    if let Some(sampling) = sampling {
        output::send_with_stack_by_chance(&start, sampling);
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn on_exec(_: RawTracePointContext) -> u32 {
    let pid = kernel::current_pid();
    let Some(process) = maps::watched(pid) else {
        return 0;
    };
    process.program_break = 0;
    // SAFETY: it is made of integers.
    process.flight = unsafe { core::mem::zeroed() };
    let _ = INTERPRETERS.remove(pid);
    if let Some(sampling) = maps::sampled(pid) {
        sampling.python.thread_list = 0;
    }
    output::send_lifecycle(&event(kind::EXEC, pid));
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn on_exit(_: RawTracePointContext) -> u32 {
    let pid = kernel::current_pid();
    if maps::watched(pid).is_none() {
        return 0;
    }
    let task = kernel::current_task();
    let signal: u64 = read(task, layout!(task_signal));
    if read::<u32>(signal, layout!(signal_live)) != 0 {
        if maps::sampled(pid).is_some() {
            output::send(&event(kind::THREAD_END, pid));
        }
    // Several last threads may get here at once: the one that removes the entry reports.
    } else if WATCHED.remove(pid).is_ok() {
        let _ = SAMPLED.remove(pid);
        let _ = INTERPRETERS.remove(pid);
        let flags = read(task, layout!(task_exit_code));
        output::send_lifecycle(&Event {
            flags,
            ..event(kind::EXIT, pid)
        });
    }
    0
}

#[raw_tracepoint(tracepoint = "mark_victim")]
pub fn on_oom_kill(context: RawTracePointContext) -> u32 {
    // A task since Linux 6.9; before that, a thread id as the host numbers it.
    let victim: u64 = context.arg(0);
    let pid = if victim > u32::MAX.into() {
        kernel::pid_of(victim)
    } else if layout!(pid_namespace) == 0 {
        victim as u32
    } else {
        return 0;
    };
    if maps::watched(pid).is_some() {
        output::send_lifecycle(&event(kind::OOM_KILL, pid));
    }
    0
}
