"""What `inspect` costs a loop that trains on a real GPU, and keeps a tensor there now and then.

Twins would share the GPU, so one loop's wall time is divided by that of the untraced pauses around it.
"""

import json
import statistics
import subprocess
import sys

from answers import lines
from rig import BENCH, Table, hear, inspector, started, tell
from rounds import ROUNDS, judged

TRACED_SECONDS, PAUSE_SECONDS = 15, 6


def step_seconds(loop: subprocess.Popen[str], seconds: float) -> float:
    tell(loop, seconds, 1)
    return hear(loop, "slice")[2]


def row(workload: str) -> list[str]:
    with started(sys.executable, BENCH / "loop.py", workload, "cuda") as loop:
        step_seconds(loop, PAUSE_SECONDS)
        pauses, slowdowns, reports = [step_seconds(loop, PAUSE_SECONDS)], [], []
        for _ in range(ROUNDS):
            watcher = inspector(loop.pid, TRACED_SECONDS)
            traced = step_seconds(loop, TRACED_SECONDS)
            tell(loop, 2, 1)
            reports.append(json.loads(watcher.communicate()[0]))
            hear(loop, "slice")
            pauses.append(step_seconds(loop, PAUSE_SECONDS))
            slowdowns.append(traced / statistics.mean(pauses[-2:]))
    estimate = 1 + statistics.mean(report["overhead"]["estimated_ratio"] for report in reports)
    found = sum("kept_at" in lines(report) for report in reports)
    step = f"{1000 * statistics.mean(pauses):.1f} ms"
    return [workload, step, judged(slowdowns, 1.05), f"{estimate:.3f}", f"{found} of {ROUNDS}"]


def gpu() -> Table:
    heading = ["`inspect` (budget 1.05)", "a step", "slowdown", "its own estimate", "keeping line found"]
    return [heading, row("tree"), row("transformer")]
