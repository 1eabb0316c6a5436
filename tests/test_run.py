"""`leakwatch run`: the command is none the wiser, and gets a report."""

import json
import signal
import subprocess
import sys

from harness import LEAKWATCH, MIB, SHAPES, STEADY, assert_rate, leakwatch


def test_the_report_of_a_command_that_leaks(tmp_path):
    done = leakwatch("run", "--format", "json", "-o", tmp_path / "r", "--", sys.executable, SHAPES, "steady", 10)
    assert (done.returncode, done.stdout, done.stderr) == (0, "ready\n", "")
    report = json.loads((tmp_path / "r").read_text())
    assert (report["verdict"], report["ended"]["exit_code"]) == ("growing", 0)
    assert_rate(report, STEADY, 4 * MIB)


def test_streams_and_status_are_the_commands():
    done = leakwatch("run", "--", "sh", "-c", "cat; echo own >&2; exit 7", input="typed")
    assert (done.returncode, done.stdout) == (7, "typed")
    assert done.stderr.startswith("own\n") and "exited with status 7" in done.stderr
    missing = leakwatch("run", "--", "/nonexistent")
    assert missing.returncode == 127 and "cannot run /nonexistent" in missing.stderr


def test_a_signal_reaches_the_command(start):
    job = start(LEAKWATCH, "run", "--", sys.executable, SHAPES, "idle", stderr=subprocess.PIPE)
    job.terminate()
    assert "killed by SIGTERM" in job.stderr.read() and job.wait() == 128 + signal.SIGTERM


def test_under_sudo_the_command_is_the_callers(tmp_path):
    done = leakwatch("run", "-o", tmp_path / "r", "--", "id", env={"SUDO_UID": "65534", "SUDO_GID": "65534"})
    assert done.stdout.startswith("uid=65534") and "root" not in done.stdout
    assert (tmp_path / "r").stat().st_uid == 65534


def test_what_the_command_leaves_running_does_not_keep_it_waiting(start):
    job = start(LEAKWATCH, "run", "--", "sh", "-c", f"$0 {SHAPES} idle 2>&- & sleep 2", sys.executable)
    assert job.wait(20) == 0
