"""Records the programs of tests/cases anew: `cargo xtask record [NAME...]`.

A recording holds the paths of the code that ran. So the programs run in a mount namespace of their
own, with Debian's Python, the packages at /opt and themselves in /srv.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

from cases import score  # noqa: E402

CASES = HERE.parent / "cases"


def record(name: str, case: dict) -> None:
    options = argparse.Namespace(python="/usr/bin/python3", seconds=case.get("seconds", 20), fixed=False)
    with score.running(CASES / case["file"], options) as (job, _):
        command = [os.environ["LEAKWATCH"], "inspect", str(job.pid), "--for", str(options.seconds)]
        subprocess.run([*command, "--record", HERE / f"{name}.rec"], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    subprocess.run(["mount", "-t", "tmpfs", "none", "/srv"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/opt"], check=True)
    subprocess.run(["mount", "--mkdir", "--bind", sysconfig.get_path("purelib"), "/opt/site-packages"], check=True)
    os.environ["PYTHONPATH"], tempfile.tempdir = "/opt/site-packages", "/srv"
    cases = {Path(case["file"]).stem: case for case in json.loads((CASES / "cases.json").read_text())}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: record(name, cases[name]), sys.argv[1:] or cases))


if __name__ == "__main__":
    if os.readlink("/proc/self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
        os.execvp("unshare", ["unshare", "--mount", sys.executable, *sys.argv])
    main()
