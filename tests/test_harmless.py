"""A watched job computes the same, whatever happens to the daemon, through LEAKWATCH_WINDOWS and LEAKWATCH_KILLS."""

import os
import subprocess

import pytest
from harness import LEAKWATCH, PROGRAMS
from ordeal import JOBS, KILLS, STRESS, WINDOWS, assert_unharmed, build_jobs


@pytest.mark.parametrize("job, disabled", [*((job, "") for job in JOBS), ("c++", "uprobe-multi")])
def test_windows_and_kills_in_mid_window_leave_a_job_intact(tmp_path, job, disabled):
    build_jobs(tmp_path)
    program, *arguments = JOBS[job]
    command = [PROGRAMS / "ordeal.sh", LEAKWATCH, tmp_path / "traps", str(WINDOWS), str(KILLS), tmp_path / program]
    env = os.environ | STRESS | {"LEAKWATCH_DISABLE": disabled}
    account = subprocess.check_output(
        [*command, *arguments], text=True, env=env, timeout=200 + 2 * WINDOWS + 10 * KILLS
    )
    assert_unharmed(job, account)
