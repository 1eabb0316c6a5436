"""What `explain` costs, and how much of a job it explains beside tools that run inside it."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from rig import BENCH, LEAKWATCH, MIB, NO_DAEMON, Table, family, hear, mib, started, tell

RUNS = 3


def look(pid: int) -> tuple[dict, float, float]:
    """The answer, the seconds until it came, and the highest resident MiB of leakwatch's processes."""
    command = [str(LEAKWATCH), "explain", str(pid), "--format", "json", "--socket", NO_DAEMON]
    began, highest = time.monotonic(), dict[int, float]()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as explain, ThreadPoolExecutor(1) as reader:
        output = reader.submit(explain.communicate)
        while not output.done():
            with contextlib.suppress(OSError):
                highest |= {pid: max(highest.get(pid, 0), mib(pid, "VmHWM")) for pid in family(explain.pid)}
            time.sleep(0.01)
    return json.loads(output.result()[0]), time.monotonic() - began, sum(highest.values())


def ask(job: subprocess.Popen[str], tool: str = "") -> list[float]:
    tell(job, tool)
    return hear(job, "done")


def explain() -> Table:
    table = [["objects, tensors", "tool", "time", "its memory", "explained", "the job's longest stall"]]
    for objects, tensor_mib, tools in [
        (10**6, 0, []),
        (10**7, 0, []),
        (10**6, 8000, []),
        (10**6, 800, ["guppy", "gc"]),
    ]:
        with started(sys.executable, BENCH / "held.py", objects, tensor_mib) as job:
            title, resident = f"{objects:,}, {tensor_mib} MiB", mib(job.pid, "RssAnon") * MIB
            ask(job)
            (held, *_), seconds, peaks = zip(*(look(job.pid) for _ in range(RUNS)), strict=True)
            memory = f"{max(peaks):.0f} MiB, {max(peaks) * MIB / held['python_objects']:.0f} B an object"
            owned = sum(held["parts"][part] for part in ["python-objects", "python-garbage", "tensors", "arrays"])
            stall = f"{ask(job)[2] * 1000:.0f} ms"
            table.append(
                [title, "`explain`", f"{statistics.median(seconds):.2f} s", memory, f"{owned / resident:.0%}", stall]
            )
            for tool in tools:
                took, found, longest = ask(job, tool)
                table.append([title, tool, f"{took:.2f} s", "", f"{found / resident:.0%}", f"{longest * 1000:.0f} ms"])
    return table
