"""What a report on a Python job costs: time and memory of leakwatch's own, and harm to the job."""

import json
import sys
import threading
import time

from rig import CASES, PROGRAMS, Table, inspect, inspector, mib, started
from rounds import Rounds, twins
from slowdown import under_inspect

LARGE_HEAP = """
import os, sys, time
tables = [[float(n) for n in range(50_000)] for _ in range(int(sys.argv[1]) // 50_000)]
kept = []
for _ in range(int(sys.argv[2])):
    if os.fork() == 0:
        break
else:
    print("ready", flush=True)
while True:
    kept.append(os.urandom(int(sys.argv[3])))
    time.sleep(0.05)
"""


def measured(pid: int, seconds: int) -> tuple[dict, float, float]:
    """A report, the seconds that it took beyond the observation, and leakwatch's peak anonymous MiB."""
    peaks, began = [0.0], time.monotonic()
    with inspector(pid, seconds) as tracer:

        def watch() -> None:
            while tracer.returncode is None:
                try:
                    peaks.append(mib(tracer.pid, "RssAnon"))
                except OSError:
                    return
                time.sleep(0.01)

        threading.Thread(target=watch).start()
        report = json.loads(tracer.communicate()[0])
    return report, time.monotonic() - began - seconds, max(peaks)


def row(name: str, pid: int, seconds: int) -> list[str]:
    report, delay, peak = measured(pid, seconds)
    heap = (report["python_heaps"] or [{"objects": 0, "scan_seconds": 0}])[0]
    capped = ", capped" if any(gap["code"] == "holders-capped" for gap in report["gaps"]) else ""
    holder = f"`{report['holders'][0]['path']}`" if report["holders"] else "MISSED"
    return [
        name,
        f"{heap['objects']:,}",
        f"{heap['scan_seconds']:.1f} s{capped}",
        f"{peak:.0f} MiB",
        f"{delay:.1f} s",
        holder,
    ]


def reports() -> Table:
    table = [["`inspect` on", "objects", "one scan", "peak anonymous memory", "time beyond `--for`", "holder"]]
    for case in ["tree_hidden_list", "weight_snapshots"]:
        with started(sys.executable, CASES / f"{case}.py", 60) as job:
            table.append(row(f"`{case}`", job.pid, 20))
    with twins("objects") as pair:
        training = threading.Thread(target=pair.run, args=(40, True))
        training.start()
        table.append(row("`mlp` with 5 million more objects, shuffled", pair.pid, 30))
        training.join()
    with started(sys.executable, "-c", LARGE_HEAP, 50_000_000, 0, 100_000) as job:
        table.append(row("50 million floats", job.pid, 60))
    return table


def scans() -> Table:
    table = [["", "result"]]
    with started(sys.executable, PROGRAMS / "holders.py", "rebuilding", 900) as job:
        count = false_holders = 0
        while count < 200:
            report = inspect(job.pid, 8, "--min-growth", "1MiB")
            count, false_holders = count + report["python_heaps"][0]["scans"], false_holders + len(report["holders"])
        table.append([f"false holders in {count} scans of containers that are rebuilt constantly", str(false_holders)])

    with started(sys.executable, "-c", LARGE_HEAP, 5_000_000, 3, 100_000) as job:
        pids = [job.pid, *map(int, open(f"/proc/{job.pid}/task/{job.pid}/children").read().split())]

        def pss_and_rss() -> tuple[float, float]:
            return sum(mib(pid, "Pss_Anon", "smaps_rollup") for pid in pids), sum(mib(pid, "RssAnon") for pid in pids)

        pss, rss = pss_and_rss()
        heaps = inspect(job.pid, 30)["python_heaps"]
        pss_after, rss_after = pss_and_rss()
        # What the processes allocate themselves shows in both sums; a page that was unshared, only in PSS.
        unshared = (pss_after - pss) - (rss_after - rss)
        table.append(
            [
                f"PSS gained by a job with 3 forks, through {sum(heap['scans'] for heap in heaps)} scans",
                f"{unshared / pss:.2%}",
            ]
        )

    with twins("objects") as pair:
        rounds = Rounds(pair, lambda pair: under_inspect(pair, 40))
    count = sum(heap["scans"] for report in rounds.reports for heap in report["python_heaps"])
    table.append(["slowdown of `inspect` with 5 million objects", f"{rounds.slowdown('inspect', 1.05)}; {count} scans"])
    return table
