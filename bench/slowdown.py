"""The slowdown of a training loop, by the method of twins.py: two copies share a core, and one is traced.

The copies never run at quite one speed, so each figure is divided by their ratio in untraced
stretches before and after it. Intervals are 95%, from the spread over slices of two seconds,
widened by however far the untraced control is from 1.
"""

import contextlib
import ctypes
import json
import math
import os
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rig import BENCH, Table, daemon, hear, inspect, inspector, mib, started, tell
from twins import FIXED_HEAP

WORKLOADS = ["tree", "mlp", "cnn", "transformer"]
SLICE = 2
MIN_WINDOWS = 5
MAX_STRETCH = 640
LEAK_LINE = next(n for n, text in enumerate((BENCH / "loop.py").read_text().splitlines(), 1) if "# the leak" in text)


@dataclass
class Stretch:
    ratios: list[float] = field(default_factory=list)
    slowest: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def against(self, *controls: "Stretch") -> tuple[float, float]:
        """The slowdown, and half its interval."""
        samples = [self.ratios, [ratio for control in controls for ratio in control.ratios]]
        error = math.sqrt(sum(statistics.variance(ratios) / len(ratios) for ratios in samples))
        return statistics.mean(samples[0]) / statistics.mean(samples[1]), 2.05 * error


def judged(figure: tuple[float, float], target: float | None = None, control: float = 1.0) -> str:
    ratio, margin = figure[0], figure[1] + abs(control - 1)
    if target is None:
        return f"{ratio:.3f} ± {margin:.3f}"
    verdict = "met" if ratio + margin <= target else "missed" if ratio - margin > target else "inconclusive"
    return f"{ratio:.3f} ± {margin:.3f}, {verdict}"


class Twins:
    def __init__(self, plain: subprocess.Popen[str], traced: subprocess.Popen[str]) -> None:
        self.both, self.pid = [plain, traced], traced.pid

    def run(self, seconds: float, leaks: bool = False, until: Callable[[], bool] = lambda: True) -> Stretch:
        stretch = Stretch()
        while len(stretch.ratios) * SLICE < seconds or (len(stretch.ratios) % 5 or not until()):
            for twin in self.both:
                tell(twin, SLICE - 0.1, int(leaks))
            (plain, traced), slowest = zip(*(hear(twin, "slice") for twin in self.both), strict=True)
            stretch.ratios.append(traced / plain)
            stretch.slowest = list(map(max, stretch.slowest, slowest))
            if any(mib(twin.pid, "RssAnon") > 5000 for twin in self.both):
                raise MemoryError("a copy has outgrown 5 GB: stopping before the host runs out")
            if len(stretch.ratios) * SLICE >= MAX_STRETCH:
                break
        return stretch


@contextlib.contextmanager
def twins(workload: str, wrap: Sequence[str] = (sys.executable,), default_heap: bool = False) -> Iterator[Twins]:
    pin = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    env = {"PYTHONHASHSEED": "0"} | ({} if default_heap else FIXED_HEAP)
    with (
        started(*pin, sys.executable, BENCH / "loop.py", workload, env=env) as plain,
        started(*pin, *wrap, BENCH / "loop.py", workload, env=env) as traced,
    ):
        yield Twins(plain, traced)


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


def outcome(report: dict) -> str:
    sites = [finding[key] or {} for finding in report["findings"][:1] for key in ["site", "pinned_by"]]
    found = any(site.get("line") == LEAK_LINE for site in sites)
    return f"{(report['overhead'] or {}).get('windows', 0)} windows, leak {'found' if found else 'MISSED'}"


def suspect(pair: Twins) -> tuple[Stretch, str]:
    with daemon(pair.pid) as watcher:
        pair.run(10, leaks=True, until=lambda: bool(watcher.value("job_growth_bytes_per_second")))

        def saved() -> dict:
            return inspect(pair.pid, None, socket=watcher.socket)

        stretch = pair.run(60, leaks=True, until=lambda: (saved()["overhead"] or {}).get("windows", 0) >= MIN_WINDOWS)
        return stretch, outcome(saved())


def inspected(pair: Twins, seconds: int = 40) -> tuple[Stretch, dict]:
    with inspector(pair.pid, seconds) as tracer:
        return pair.run(seconds, leaks=True), json.loads(tracer.communicate()[0])


def slowest_step(stretch: Stretch) -> str:
    return "{1:.0f} ms ({0:.0f} ms)".format(*(seconds * 1000 for seconds in stretch.slowest))


def column(workload: str) -> dict[str, str]:
    with twins(workload) as pair:
        first = pair.run(20)
        with daemon(pair.pid):
            watching = pair.run(30)
        second = pair.run(20, leaks=True)
        on_demand, report = inspected(pair)
        attributing, result = suspect(pair)
        third = pair.run(20, leaks=True)
        with probes_left_attached(pair.pid):
            attached = pair.run(10)
    control = second.against(first, third)
    unasked = judged(attributing.against(second, third), 1.01, control[0])
    asked = judged(on_demand.against(second, third), 1.05, control[0])
    cells = {
        "untraced control": judged(control),
        "daemon, watching (target 1.005)": judged(watching.against(first, second), 1.005, control[0]),
        "daemon, attributing a leak (target 1.01)": f"{unasked}; {result}",
        "its slowest step (the untraced copy's)": slowest_step(attributing),
        "`inspect` (budget 1.05)": f"{asked}; {outcome(report)}",
        "probes left attached": f"{attached.against(third)[0]:.2f}",
    }
    with tempfile.TemporaryDirectory() as folder:
        memray = [sys.executable, "-m", "memray", "run", "--quiet", "--native", "--output", f"{folder}/memray"]
        for name, wrap in [
            ("Memray `--native`", memray),
            ("heaptrack", ["heaptrack", "-o", f"{folder}/h", sys.executable]),
        ]:
            with twins(workload, wrap) as pair:
                cells[name] = f"{statistics.mean(pair.run(10).ratios):.2f}"
    return cells


def slowdown() -> Table:
    columns = []
    for workload in WORKLOADS:
        columns.append(column(workload))
        print(workload, columns[-1], file=sys.stderr, flush=True)
    return [
        ["", *(f"`{name}`" for name in WORKLOADS)],
        *([row, *(cells[row] for cells in columns)] for row in columns[0]),
    ]


def variants() -> Table:
    table = [
        ["", "untraced control", "daemon, attributing a leak (target 1.01)", "its slowest step (the untraced copy's)"]
    ]
    for name, workload, default_heap in [
        ("`mlp`, glibc's default heap", "mlp", True),
        ("a step of 2 s that mostly sleeps", "sleeping", False),
        ("8 allocating threads", "threads", False),
    ]:
        with twins(workload, default_heap=default_heap) as pair:
            before = pair.run(20, leaks=True)
            attributing, result = suspect(pair)
            after = pair.run(20, leaks=True)
        figure = f"{judged(attributing.against(before, after), 1.01, after.against(before)[0])}; {result}"
        table.append([name, judged(after.against(before)), figure, slowest_step(attributing)])
    return table
