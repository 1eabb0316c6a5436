"""Runs benchmarks, and prints each as a table. All of them take about three hours."""

import argparse

import answers
import gates
import gpu
import host
import looks
import python_heaps
import recorder
import slowdown
from rig import markdown

BENCHMARKS = {
    "slowdown": slowdown.slowdown,
    "variants": slowdown.variants,
    "slow-leaks": answers.slow_leaks,
    "watchpoints": answers.watchpoints,
    "daemon-watchpoints": answers.daemon_watchpoints,
    "recorder": recorder.recorder,
    "storm": recorder.storm,
    "explain": looks.explain,
    "gates": gates.gates,
    "bystander": host.bystander,
    "crowd": host.crowd,
    "big-job": host.big_job,
    "reports": python_heaps.reports,
    "scans": python_heaps.scans,
    "soak": host.soak,
    "gpu": gpu.gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} [default: all but gpu]")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for name in args.names or [name for name in BENCHMARKS if name != "gpu"]:
        print(name, markdown(BENCHMARKS[name]()), sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
