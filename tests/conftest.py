"""Every test runs the real binary, with real probes, on processes that it started itself."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import LEAKWATCH, PROGRAMS, Daemon, eventually


def pytest_configure():
    if os.geteuid() != 0 or not LEAKWATCH.exists():
        raise pytest.UsageError("these tests need root and a release build: run `cargo xtask test`")


@pytest.fixture
def start():
    """Starts a program, waits for its `ready`, and ends it and its children afterwards."""
    jobs = []

    def start_one(*command, env=None, stdin=subprocess.PIPE, **options):
        job = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (env or {}),
            text=True,
            start_new_session=True,
            stdin=stdin,
            stdout=subprocess.PIPE,
            **options,
        )
        jobs.append(job)
        assert job.stdout.readline() == "ready\n", f"{command} did not start"
        return job

    yield start_one
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.communicate()


@pytest.fixture
def build(tmp_path):
    """Compiles one of tests/programs."""

    def build_one(source, *flags, compiler="cc"):
        program = tmp_path / source.split(".")[0]
        subprocess.run([compiler, "-O2", "-g", "-pthread", PROGRAMS / source, *flags, "-o", program], check=True)
        return program

    return build_one


@pytest.fixture
def daemon(tmp_path_factory):
    """Starts a daemon with a socket, a port and a state folder of its own."""
    daemons, folder = [], tmp_path_factory.mktemp("daemon")

    def start_one(*arguments, folder=folder, **options):
        daemons.append(Daemon(folder, *arguments, **options))
        return daemons[-1]

    yield start_one
    for one in daemons:
        one.kill()


@pytest.fixture
def memory_cgroup():
    """Makes a cgroup inside a new one that has the limit, in either version of cgroups."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = [path for _, controllers, path in lines if "memory" in controllers.split(",")]
    below = Path("/sys/fs/cgroup/memory" + own[0] if own else "/sys/fs/cgroup")
    top = Path(tempfile.mkdtemp(prefix="leakwatch-test-", dir=below))

    def make(limit, path="job"):
        (top / ("memory.limit_in_bytes" if own else "memory.max")).write_text(str(limit))
        with contextlib.suppress(OSError):
            (top / ("memory.swappiness" if own else "memory.swap.max")).write_text("0")
        (top / path).mkdir(parents=True)
        return top / path

    yield make
    for folder, _, _ in os.walk(top, topdown=False):
        members = Path(folder, "cgroup.procs")
        for pid in members.read_text().split():
            os.kill(int(pid), signal.SIGKILL)
        eventually(lambda members=members: not members.read_text())
        os.rmdir(folder)
