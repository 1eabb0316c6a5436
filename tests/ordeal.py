"""The self-checking jobs of programs/ordeal.sh, and what must become of them, on the host and in the guests."""

import os
import re
import subprocess

from harness import PROGRAMS, build_driver_user

JOBS = {"c++": ["self_checking"], "go": ["self_checking_go"], "seccomp": ["self_checking", "confined"]}
WINDOWS = int(os.environ.get("LEAKWATCH_WINDOWS", 30))
KILLS = int(os.environ.get("LEAKWATCH_KILLS", 6))
STRESS = {"LEAKWATCH_WINDOW_SCALE": "0.01"}


def build_jobs(folder):
    for compiler, source in [("cc", "traps.c"), ("c++", "self_checking.cc")]:
        subprocess.run(
            [compiler, "-O2", "-pthread", PROGRAMS / source, "-o", folder / source.split(".")[0]], check=True
        )
    go = ["go", "build", "-o", folder / "self_checking_go", PROGRAMS / "self_checking.go"]
    subprocess.run(go, check=True, env=os.environ | {"CGO_ENABLED": "1"})


def assert_unharmed(job, account):
    print(job, account.splitlines())
    assert "traps left 0\nstatus 0 intact" in account
    if job != "seccomp" or "refused for seccomp" not in account:
        assert int(re.search(r"windows (\d+)", account)[1]) >= WINDOWS and f"kills {KILLS}\n" in account


# The arguments of programs/patched.c, what is preloaded, and what its report must say.
PATCHES = {
    "malloc": (["libc.so.6", "malloc"], "", ("malloc-not-traced", "patched malloc")),
    "libcuda": (["libcuda.so.1", "cuMemAlloc_v2"], "", ("gpu-not-traced", "patched cuMemAlloc_v2")),
    "ucx": (["libcuda.so.1", "-"], "libucm.so.0", ("gpu-not-traced", "UCX")),
}


def build_patched(folder):
    """With the stand-in libcuda, and a library that is named like UCX's."""
    build_driver_user(folder)
    subprocess.run(["cc", "-O0", "-g", "-fno-builtin", PROGRAMS / "patched.c", "-o", folder / "patched"], check=True)
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", folder / "libucm.so.0"], check=True)


def assert_left_alone(patch, report, status):
    code, words = PATCHES[patch][2]
    assert status == 0, "the job crashed, or its jump was overwritten"
    assert any(gap["code"] == code and words in gap["message"] for gap in report["gaps"]), report["gaps"]
    assert "cannot be walked" not in str(report["gaps"]), "a patched glibc is still glibc"
