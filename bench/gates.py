"""Whether `run --fail-on-growth` fails each growing case and passes its mended twin, with root and without."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import AS_USER, CASES, LEAKWATCH, Table

SECONDS, AT_ONCE, SIZE = 15, 4, "16MiB"


def status(folder: Path, case: dict, prefix: list[str], is_mended: bool) -> int:
    source = folder / case["file"]
    program = [source.with_suffix("")] if source.suffix == ".c" else [sys.executable, source]
    command = [
        *prefix,
        folder / "leakwatch",
        "run",
        "--fail-on-growth",
        SIZE,
        "--",
        *program,
        case.get("seconds", SECONDS),
    ]
    done = subprocess.run(list(map(str, command)), env=os.environ | {"FIXED": str(int(is_mended))}, capture_output=True)
    if done.returncode != (0 if is_mended else 3):
        print(source.name, prefix, is_mended, done.returncode, done.stderr.decode()[:1500], file=sys.stderr, flush=True)
    return done.returncode


def gates() -> Table:
    cases = [case for case in json.loads((CASES / "cases.json").read_text()) if case.get("kinds")]
    table = [["", "Growing cases that fail", "Mended twins that pass", "Wrong"]]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(AT_ONCE) as pool:
        folder = Path(shutil.copytree(CASES, name, dirs_exist_ok=True))
        folder.chmod(0o777)
        shutil.copy(LEAKWATCH, folder)
        for source in (folder / case["file"] for case in cases if case["file"].endswith(".c")):
            subprocess.run(["cc", "-O2", "-g", source, "-o", source.with_suffix("")], check=True)
        for label, prefix in [("With root", []), ("Without", AS_USER)]:
            row, wrong = [label], []
            for is_mended, expected in [(False, 3), (True, 0)]:
                runs = [pool.submit(status, folder, case, prefix, is_mended) for case in cases]
                failed = [case["file"] for case, run in zip(cases, runs, strict=True) if run.result() != expected]
                row.append(f"{len(cases) - len(failed)} of {len(cases)}")
                wrong += failed
            table.append([*row, ", ".join(wrong)])
    return table
