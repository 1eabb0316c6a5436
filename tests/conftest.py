"""Every test runs the real binary, with real probes, on processes that it started itself."""

import contextlib
import os
import signal
import subprocess

import pytest
from harness import LEAKWATCH, PROGRAMS, Daemon


def pytest_configure():
    if os.geteuid() != 0 or not LEAKWATCH.exists():
        raise pytest.UsageError("these tests need root and a release build: run `cargo xtask test`")


@pytest.fixture
def start():
    """Starts a program, waits for its `ready`, and ends it and its children afterwards."""
    jobs = []

    def start_one(*command, env=None, **options):
        job = subprocess.Popen(
            list(map(str, command)), env=os.environ | (env or {}), text=True, start_new_session=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options,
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

    def start_one(*arguments, **options):
        daemons.append(Daemon(folder, *arguments, **options))
        return daemons[-1]

    yield start_one
    for one in daemons:
        one.process.kill()
        one.process.wait()
