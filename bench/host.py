"""What the daemon costs a host: processes that it does not watch, many that it does, and a very large job."""

import contextlib
import os
import statistics
import sys
import time

from rig import BENCH, PROGRAMS, Table, compiled, cpu_seconds, daemon, hear, mib, started, tell


def bystander() -> Table:
    table = [["a process that is not watched", "system call", "page fault", "slowest fork"]]
    with compiled(BENCH / "bystander.c") as program, started(program) as process:
        for name, shape, settling in [
            ("no daemon", None, 0),
            ("daemon watching", "idle", 1),
            ("daemon attributing", "steady", 25),
        ]:
            with contextlib.ExitStack() as stack:
                if shape:
                    job = stack.enter_context(started(sys.executable, PROGRAMS / "shapes.py", shape))
                    # The large budget makes sure that windows open and close while forks are timed.
                    stack.enter_context(daemon(job.pid, "--budget", "20%"))
                time.sleep(settling)
                tell(process)
                call, fault, fork = hear(process, "costs")
            table.append([name, f"{call:.0f} ns", f"{fault:.0f} ns", f"{fork:.1f} ms"])
    return table


def crowd() -> Table:
    table = [["idle processes, each a job", "share of one core", "resident memory", "scrape"]]
    for count in [1000, 10_000]:
        script = f"for _ in $(seq {count}); do sleep 900 & done; echo ready; wait"
        with started("sh", "-c", script) as shell, daemon(shell.pid) as watcher:
            time.sleep(30)
            pid, scrapes = watcher.process.pid, []
            cpu, began = cpu_seconds(pid), time.monotonic()
            for _ in range(3):
                time.sleep(15)
                asked = time.monotonic()
                watcher.get("/metrics")
                scrapes.append(time.monotonic() - asked)
            share = (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
            table.append(
                [
                    f"{count:,}",
                    f"{share:.2%}",
                    f"{mib(pid, 'VmRSS'):.0f} MiB",
                    f"{statistics.median(scrapes) * 1000:.0f} ms",
                ]
            )
    return table


def big_job() -> Table:
    table = [
        ["8 GiB and 64 forked workers", "time blocked, summed over all", "longest block", "the daemon's own estimate"]
    ]
    with compiled(BENCH / "big_job.c") as program, started(program, "leaks") as job:
        for name, seconds in [("no daemon", 30), ("daemon, from its start", 120)]:
            tell(job)
            before, _ = hear(job, "lost")
            with daemon(job.pid) if name != "no daemon" else contextlib.nullcontext() as watcher:
                time.sleep(seconds)
                estimate = f"{watcher.value('job_overhead_ratio'):.2%}" if watcher else ""
                if watcher and not watcher.series("site_growth_bytes_per_second"):
                    estimate += ", leak MISSED"
            tell(job)
            lost, longest = hear(job, "lost")
            table.append([name, f"{(lost - before) / seconds:.2%}", f"{longest * 1000:.0f} ms", estimate])
    return table


def soak() -> Table:
    """Leaking and idle jobs come and go for 20 minutes."""
    script = f"""echo ready; while :; do
        $0 {PROGRAMS}/shapes.py steady 45 & timeout 40 $0 {PROGRAMS}/shapes.py workers 2 &
        for _ in $(seq 100); do sleep 0.5; /bin/true; done; wait; sleep 8; done >/dev/null"""
    table = [["minutes", "least anonymous memory", "most", "fewest descriptors", "most", "reports saved"]]
    with started("bash", "-c", script, sys.executable) as shell, daemon(shell.pid) as watcher:
        for quarter in range(4):
            memory, descriptors = [], []
            for _ in range(300):
                time.sleep(1)
                memory.append(mib(watcher.process.pid, "RssAnon"))
                descriptors.append(len(os.listdir(f"/proc/{watcher.process.pid}/fd")))
            figures = [
                f"{min(memory):.1f} MiB",
                f"{max(memory):.1f} MiB",
                min(descriptors),
                max(descriptors),
                len(watcher.reports()),
            ]
            table.append([f"{5 * quarter} to {5 * quarter + 5}", *map(str, figures)])
    return table
