"""Measures a slowdown by the method of twins.py: two copies of a loop share a core, and one is traced.

The copies never run at quite one speed, and their ratio drifts by more than is to be measured. So tracing
alternates with untraced pauses, each traced stretch is divided by the pauses around it, and the 95% interval
comes from the spread over those rounds, widened by however far the untraced control is from 1.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from rig import BENCH, hear, mib, started, tell
from twins import FIXED_HEAP

ROUNDS = 5
STUDENTS_T = 2.776  # for that many
SLICE = 2
PAUSE = 18
MAX_STRETCH = 240
CPU = os.environ.get("BENCH_CPU", str(max(os.sched_getaffinity(0))))


@dataclass
class Stretch:
    ratios: list[float] = field(default_factory=list)
    slowest: list[float] = field(default_factory=lambda: [0.0, 0.0])
    observed_share: float = 1.0

    def against(self, untraced: Sequence[float]) -> float:
        return 1 + (statistics.mean(self.ratios) / statistics.mean(untraced) - 1) / self.observed_share


class Twins:
    def __init__(self, plain: subprocess.Popen[str], traced: subprocess.Popen[str]) -> None:
        self.both, self.pid = [plain, traced], traced.pid

    def run(self, seconds: float = SLICE, leaks: bool = True, until: Callable[[], bool] = lambda: True) -> Stretch:
        stretch = Stretch()
        while len(stretch.ratios) * SLICE < seconds or not until():
            for twin in self.both:
                tell(twin, SLICE - 0.1, int(leaks))
            (plain, traced), slowest, _ = zip(*(hear(twin, "slice") for twin in self.both), strict=True)
            stretch.ratios.append(traced / plain)
            stretch.slowest = list(map(max, stretch.slowest, slowest))
            if any(mib(twin.pid, "RssAnon") > 7000 for twin in self.both):
                raise MemoryError("a copy has outgrown 7 GB: stopping before the host runs out")
            if len(stretch.ratios) * SLICE >= MAX_STRETCH:
                break
        return stretch


@contextlib.contextmanager
def twins(
    workload: str, wrap: Sequence[str] = (sys.executable,), default_heap: bool = False, cpu: str = CPU
) -> Iterator[Twins]:
    pin = ["taskset", "--cpu-list", cpu]
    env = {"PYTHONHASHSEED": "0"} | ({} if default_heap else FIXED_HEAP)
    with (
        started(*pin, sys.executable, BENCH / "loop.py", workload, env=env) as plain,
        started(*pin, *wrap, BENCH / "loop.py", workload, env=env) as traced,
    ):
        yield Twins(plain, traced)


def judged(slowdowns: Sequence[float], target: float | None = None, control: float = 1.0) -> str:
    ratio = statistics.mean(slowdowns)
    margin = STUDENTS_T * statistics.stdev(slowdowns) / len(slowdowns) ** 0.5 + abs(control - 1)
    if target is None:
        return f"{ratio:.3f} ± {margin:.3f}"
    verdict = "met" if ratio + margin <= target else "missed" if ratio - margin > target else "inconclusive"
    return f"{ratio:.3f} ± {margin:.3f}, {verdict}"


class Rounds:
    """`trace` runs one round, and returns its stretches by name with the report that it ended in."""

    def __init__(self, pair: Twins, trace: Callable[[Twins], tuple[dict[str, Stretch], dict]]) -> None:
        self.pauses = [pair.run(PAUSE).ratios]
        self.stretches: list[dict[str, Stretch]] = []
        self.reports: list[dict] = []
        for _ in range(ROUNDS):
            stretches, report = trace(pair)
            self.stretches.append(stretches)
            self.reports.append(report)
            self.pauses.append(pair.run(PAUSE).ratios)

    def slowdown(self, name: str, target: float | None = None) -> str:
        rounds = zip(self.stretches, self.pauses, self.pauses[1:], strict=False)
        slowdowns = [stretches[name].against(before + after) for stretches, before, after in rounds]
        return judged(slowdowns, target, statistics.mean(self.controls()))

    def controls(self) -> list[float]:
        """The middle third of each pause, taken as if it had been traced."""
        third = PAUSE // SLICE // 3
        return [Stretch(p[third:-third]).against(p[:third] + p[-third:]) for p in self.pauses[1:]]

    def slowest_step(self) -> str:
        slowest = [stretch.slowest for stretches in self.stretches for stretch in stretches.values()]
        plain, traced = (1000 * max(seconds) for seconds in zip(*slowest, strict=True))
        return f"{traced:.0f} ms ({plain:.0f} ms)"
