"""A watched job computes the same, whatever happens to the daemon. LEAKWATCH_WINDOWS sets the number of windows."""

import os
import subprocess

import pytest
from harness import LEAKWATCH, PROGRAMS
from ordeal import JOBS, STRESS, WINDOWS, assert_unharmed, build_jobs


@pytest.mark.parametrize("job", JOBS)
def test_windows_and_a_kill_in_mid_window_leave_a_job_intact(tmp_path, job):
    build_jobs(tmp_path)
    program, *arguments = JOBS[job]
    command = [PROGRAMS / "ordeal.sh", LEAKWATCH, tmp_path / "traps", str(WINDOWS), tmp_path / program, *arguments]
    assert_unharmed(job, subprocess.check_output(command, text=True, env=os.environ | STRESS, timeout=200 + WINDOWS))
