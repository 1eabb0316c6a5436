"""What the flight recorder costs a job, and what a job can make it take."""

import contextlib
import ctypes
import fcntl
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import BENCH, PROGRAMS, Table, cpu_seconds, daemon, family, hear, mib, started, tell
from slowdown import WORKLOADS

SLICE, ROUNDS, BATCHES = 0.05, 200, 20
STUDENTS_T = 2.093  # for that many batches
PIDFD_GETFD, ENABLE, DISABLE = 438, 0x2400, 0x2401


@contextlib.contextmanager
def timers_of(pid: int) -> Iterator[list[int]]:
    """Copies of the daemon's descriptors. Its timers tick for all that runs on a CPU, so a twin would pay too."""
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if "perf_event" in os.readlink(link)]
    process = os.pidfd_open(pid)
    timers = [ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(link.name), 0) for link in links]
    assert len(timers) == os.cpu_count() and min(timers) >= 0
    yield timers
    for descriptor in [process, *timers]:
        os.close(descriptor)


def slowdown(workload: str) -> str:
    """Short slices with the timers on, off, off and on. A batch's median ignores the host's hiccups."""
    pin = ["taskset", "--cpu-list", os.environ.get("BENCH_CPU", str(max(os.sched_getaffinity(0))))]
    with started(*pin, sys.executable, BENCH / "loop.py", workload) as job, daemon(job.pid) as watcher:
        time.sleep(3)

        def step_seconds(timers: list[int], request: int) -> float:
            for timer in timers:
                fcntl.ioctl(timer, request)
            tell(job, SLICE, 0)
            return hear(job, "slice")[2]

        with timers_of(watcher.process.pid) as timers:
            rounds = [[step_seconds(timers, on) for on in (ENABLE, DISABLE, DISABLE, ENABLE)] for _ in range(ROUNDS)]
    ratios = [(first + last) / (second + third) for first, second, third, last in rounds]
    medians = [statistics.median(ratios[batch::BATCHES]) for batch in range(BATCHES)]
    return f"{statistics.mean(medians):.4f} ± {STUDENTS_T * statistics.stdev(medians) / BATCHES**0.5:.4f}"


def recorder() -> Table:
    table = [["the flight recorder (target 1.005)", "slowdown"]]
    for name in [*WORKLOADS, "faulting"]:
        table.append([f"`{name}`", slowdown(name)])
        print(table[-1], file=sys.stderr, flush=True)
    return table


def storm() -> Table:
    table = [["a job that faults without pause, never in one stack twice", "the daemon with its workers", "of a core"]]
    with started(sys.executable, PROGRAMS / "spikes.py", "storm") as job, daemon(job.pid) as watcher:
        tell(job)
        for minute in range(1, 4):
            peaks, before = [], sum(map(cpu_seconds, family(watcher.process.pid)))
            for _ in range(60):
                time.sleep(1)
                peaks.append(sum(mib(pid, "RssAnon") for pid in family(watcher.process.pid)))
            share = (sum(map(cpu_seconds, family(watcher.process.pid))) - before) / 60
            table.append([f"minute {minute}", f"{max(peaks):.1f} MiB", f"{share:.2%}"])
    return table
