"""What the flight recorder costs a job, and what a job can make it take."""

import contextlib
import ctypes
import fcntl
import os
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import BENCH, PROGRAMS, Table, cpu_seconds, daemon, family, hear, mib, started, tell
from slowdown import WORKLOADS

SLICE, ROUNDS, BATCHES = 0.05, 140, 20
STUDENTS_T = 2.093  # for that many batches
PIDFD_GETFD, ENABLE, DISABLE, SET_PERIOD = 438, 0x2400, 0x2401, 0x40082404
# The recorder's own rate, and a multiple of it whose cost stands clear of a training loop's noise.
TICKS, HASTE = 97, 10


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


def excess(job: subprocess.Popen[str], timers: list[int], haste: int) -> str:
    """Short slices with the timers on, off, off and on. A batch's median ignores the host's hiccups."""

    def step_seconds(request: int) -> float:
        for timer in timers:
            fcntl.ioctl(timer, request)
        tell(job, SLICE, 0)
        return hear(job, "slice")[2]

    for timer in timers:
        fcntl.ioctl(timer, SET_PERIOD, struct.pack("Q", 10**9 // (TICKS * haste)))
    rounds = [[step_seconds(on) for on in (ENABLE, DISABLE, DISABLE, ENABLE)] for _ in range(ROUNDS)]
    added = [((first + last) / (second + third) - 1) / haste for first, second, third, last in rounds]
    medians = [statistics.median(added[batch::BATCHES]) for batch in range(BATCHES)]
    return f"{1 + statistics.mean(medians):.4f} ± {STUDENTS_T * statistics.stdev(medians) / BATCHES**0.5:.4f}"


def slowdowns(workload: str) -> list[str]:
    pin = ["taskset", "--cpu-list", os.environ.get("BENCH_CPU", str(max(os.sched_getaffinity(0))))]
    with started(*pin, sys.executable, BENCH / "loop.py", workload) as job, daemon(job.pid) as watcher:
        time.sleep(3)
        with timers_of(watcher.process.pid) as timers:
            return [excess(job, timers, haste) for haste in (1, HASTE)]


def recorder() -> Table:
    table = [["the flight recorder (target 1.005)", "slowdown", f"a tick's share, from {HASTE} times as many"]]
    for name in ["faulting", *WORKLOADS]:
        table.append([f"`{name}`", *slowdowns(name)])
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
