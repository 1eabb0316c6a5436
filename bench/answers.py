"""How often the answer on a slow leak is right, and what its watchpoints cost."""

import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from rig import BENCH, Table, daemon, inspect, inspector, started, tell
from rounds import Rounds, Stretch, Twins, twins
from slowdown import LEAK_LINE, WORKLOADS, under_inspect
from twins import FIXED_HEAP

RUNS, RUNS_OF_ONE_PROCESS, SECONDS = 20, 5, 20
DAEMON_SECONDS = 40
LOOPS = [
    *((f"`{name}`", name) for name in WORKLOADS),
    ("a list that is appended to", "appending"),
    ("a loop that only copies", "copying"),
]


def reports_on(workload: str) -> list[dict]:
    reports = []
    for _ in range(RUNS // RUNS_OF_ONE_PROCESS):
        with started(sys.executable, BENCH / "loop.py", workload, env=FIXED_HEAP) as job:
            tell(job, 3600, 1)
            for _ in range(RUNS_OF_ONE_PROCESS):
                with inspector(job.pid, SECONDS) as tracer:
                    reports.append(json.loads(tracer.communicate()[0]))
                print(workload, reports[-1]["answer"], file=sys.stderr, flush=True)
    return reports


def lines(report: dict) -> dict[str, int]:
    answer = report["answer"] or {}
    return {key: answer[key]["line"] for key in ["kept_at", "allocated_at"] if answer.get(key)}


def is_right(report: dict) -> bool:
    holder = (report["answer"] or {}).get("holder")
    return holder == "__main__.kept" if holder else lines(report).get("allocated_at") == LEAK_LINE


def states_a_wrong_line(report: dict) -> bool:
    first = [finding["site"] for finding in report["findings"][:1] if finding["confirmed"] and finding["site"]]
    return any(line != LEAK_LINE for line in [*lines(report).values(), *(site["line"] for site in first)])


def slow_leaks() -> Table:
    with ThreadPoolExecutor(len(WORKLOADS)) as pool:
        columns = list(pool.map(reports_on, WORKLOADS))
    rows = {
        "the right holder or line leads": is_right,
        "with the keeping line": lambda report: lines(report).get("kept_at") == LEAK_LINE,
        "with the allocating line": lambda report: lines(report).get("allocated_at") == LEAK_LINE,
        "a wrong line is stated as confirmed": states_a_wrong_line,
    }
    return [
        [f"of {RUNS} runs", *(f"`{name}`" for name in WORKLOADS)],
        *([title, *(str(sum(map(holds, reports))) for reports in columns)] for title, holds in rows.items()),
    ]


def watchpoints() -> Table:
    table = [["`inspect` (budget 1.05)", "slowdown", "keeping line found"]]
    for title, workload in LOOPS:
        with twins(workload) as pair:
            rounds = Rounds(pair, under_inspect)
        found = sum("kept_at" in lines(report) for report in rounds.reports)
        table.append([title, rounds.slowdown("inspect", 1.05), f"{found} of {len(rounds.reports)}"])
    return table


def as_a_daemon_explains(pair: Twins) -> tuple[dict[str, Stretch], dict]:
    """An investigation's dearest part: its first window is had on credit, and its scans and watchpoints come early."""
    with daemon(pair.pid) as watcher:
        pair.run(until=lambda: bool(watcher.value("job_growth_bytes_per_second")))
        return {"daemon": pair.run(DAEMON_SECONDS)}, inspect(pair.pid, None, socket=watcher.socket)


def daemon_row(loop: tuple[str, str], cpu: int) -> list[str]:
    with twins(loop[1], cpu=str(cpu)) as pair:
        rounds = Rounds(pair, as_a_daemon_explains)
    found = sum("kept_at" in lines(report) for report in rounds.reports)
    estimate = 1 + statistics.mean(report["overhead"]["estimated_ratio"] for report in rounds.reports)
    row = [loop[0], rounds.slowdown("daemon", 1.01), f"{estimate:.3f}", f"{found} of {len(rounds.reports)}"]
    print(row, file=sys.stderr, flush=True)
    return row


def daemon_watchpoints() -> Table:
    """A loop on each core at once."""
    table = [["the daemon (budget 1.01)", "slowdown", "its own estimate", "keeping line found"]]
    cpus = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(len(cpus)) as pool:
        for first in range(0, len(LOOPS), len(cpus)):
            table += pool.map(daemon_row, LOOPS[first:], cpus)
    return table
