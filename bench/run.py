"""Runs benchmarks, and prints each as a table of docs/performance.md. All of them take about two hours."""

import argparse
import re

import answers
import host
import python_heaps
import slowdown
from rig import BENCH, markdown

PAGE = BENCH.parent / "docs/performance.md"
BENCHMARKS = {
    "slowdown": slowdown.slowdown,
    "variants": slowdown.variants,
    "slow-leaks": answers.slow_leaks,
    "watchpoints": answers.watchpoints,
    "bystander": host.bystander,
    "crowd": host.crowd,
    "big-job": host.big_job,
    "reports": python_heaps.reports,
    "scans": python_heaps.scans,
    "soak": host.soak,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} [default: all]")
    parser.add_argument("--write", action="store_true", help="also replace the tables in docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for name in args.names or BENCHMARKS:
        block = f"<!-- {name} -->\n{markdown(BENCHMARKS[name]())}"
        print(block, flush=True)
        if args.write:
            before, after = re.split(rf"<!-- {name} -->\n(?:\|.*\n)*", PAGE.read_text())
            PAGE.write_text(before + block + after)


if __name__ == "__main__":
    main()
