"""The slowdown of training loops under leakwatch, and under other tools."""

import contextlib
import ctypes
import json
import os
import statistics
import struct
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import BENCH, Table, daemon, inspect, inspector
from rounds import SLICE, Rounds, Stretch, Twins, judged, twins

WORKLOADS = ["tree", "mlp", "cnn", "transformer"]
LEAK_LINE = next(n for n, text in enumerate((BENCH / "loop.py").read_text().splitlines(), 1) if "# the leak" in text)


@contextlib.contextmanager
def probes_left_attached(pid: int) -> Iterator[None]:
    """Uprobes that only count, at the entries of malloc, posix_memalign and free."""
    perf_event_open, libc = 298, ctypes.CDLL(None, use_errno=True)
    mapping = next(line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "/libc.so" in line)
    base, path = int(mapping[0].split("-")[0], 16), ctypes.create_string_buffer(mapping[-1].encode())
    kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    with contextlib.ExitStack() as stack:
        for function in [libc.malloc, libc.posix_memalign, libc.free]:
            offset = (ctypes.cast(function, ctypes.c_void_p).value or 0) - base
            attributes = struct.pack("II48xQQ40x", kind, 112, ctypes.addressof(path), offset)
            if (event := libc.syscall(perf_event_open, attributes, pid, -1, -1, 0)) < 0:
                raise OSError(ctypes.get_errno(), "cannot attach a uprobe")
            stack.callback(os.close, event)
        yield


def windows(report: dict) -> int:
    return (report["overhead"] or {}).get("windows", 0)


def names_the_leak(report: dict) -> bool:
    sites = [finding[key] or {} for finding in report["findings"][:1] for key in ["site", "pinned_by"]]
    return any(site.get("line") == LEAK_LINE for site in sites)


def outcome(reports: list[dict]) -> str:
    found = sum(map(names_the_leak, reports))
    return f"{sum(map(windows, reports))} windows, leak found in {found} of {len(reports)}"


def under_a_daemon(pair: Twins) -> tuple[dict[str, Stretch], dict]:
    with daemon(pair.pid) as watcher:

        def saved() -> dict:
            return inspect(pair.pid, None, socket=watcher.socket)

        stretches = {"watching": pair.run(until=lambda: bool(watcher.value("job_growth_bytes_per_second")))}
        stretches["starting"] = pair.run(until=lambda: windows(saved()) >= 1)
        # From the end of one window to the end of the next: the cycle that repeats from then on.
        stretches["attributing"] = pair.run(until=lambda: windows(saved()) >= 2)
        return stretches, saved()


def under_inspect(pair: Twins, seconds: int = 20) -> tuple[dict[str, Stretch], dict]:
    """The loop goes on until the report is there, and all that it lost is put down to the seconds observed."""
    with inspector(pair.pid, seconds) as tracer, ThreadPoolExecutor(1) as reader:
        output = reader.submit(tracer.communicate)
        stretch = pair.run(seconds, until=output.done)
    stretch.observed_share = seconds / (len(stretch.ratios) * SLICE)
    return {"inspect": stretch}, json.loads(output.result()[0])


def daemon_cells(workload: str, default_heap: bool = False) -> dict[str, str]:
    with twins(workload, default_heap=default_heap) as pair:
        rounds = Rounds(pair, under_a_daemon)
    return {
        "untraced control": judged(rounds.controls()),
        "daemon, watching (target 1.005)": rounds.slowdown("watching", 1.005),
        "from noticing the leak to the end of its first window": rounds.slowdown("starting"),
        "attributing from then on (target 1.01)": rounds.slowdown("attributing", 1.01),
        "its outcome": outcome(rounds.reports),
        "its slowest step (the untraced copy's)": rounds.slowest_step(),
    }


def comparison_cells(workload: str) -> dict[str, str]:
    with twins(workload) as pair:
        rounds = Rounds(pair, under_inspect)
        with probes_left_attached(pair.pid):
            attached = pair.run(10)
    cells = {
        "`inspect` (budget 1.05)": f"{rounds.slowdown('inspect', 1.05)}; {outcome(rounds.reports)}",
        "probes left attached": f"{attached.against(rounds.pauses[-1]):.2f}",
    }
    with tempfile.TemporaryDirectory() as folder:
        memray = [sys.executable, "-m", "memray", "run", "--quiet", "--native", "--output", f"{folder}/memray"]
        for name, wrap in [
            ("Memray `--native`", memray),
            ("heaptrack", ["heaptrack", "-o", f"{folder}/h", sys.executable]),
        ]:
            with twins(workload, wrap) as pair:
                cells[name] = f"{statistics.mean(pair.run(10, leaks=False).ratios):.2f}"
    return cells


def side_by_side(columns: Iterator[tuple[str, dict[str, str]]]) -> Table:
    done = {}
    for title, cells in columns:
        print(title, cells, file=sys.stderr, flush=True)
        done[title] = cells
    rows = next(iter(done.values()))
    return [["", *done], *([row, *(column[row] for column in done.values())] for row in rows)]


def slowdown() -> Table:
    return side_by_side((f"`{name}`", daemon_cells(name) | comparison_cells(name)) for name in WORKLOADS)


def variants() -> Table:
    return side_by_side(
        (title, daemon_cells(workload, default_heap))
        for title, workload, default_heap in [
            ("`mlp`, glibc's default heap", "mlp", True),
            ("a step of 2 s that mostly sleeps", "sleeping", False),
            ("8 allocating threads", "threads", False),
        ]
    )
