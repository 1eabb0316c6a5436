"""A watched job computes the same, whatever happens to the daemon, through LEAKWATCH_WINDOWS and LEAKWATCH_KILLS."""

import os
import subprocess

import pytest
from harness import LEAKWATCH, PROGRAMS, inspect
from ordeal import JOBS, KILLS, PATCHES, STRESS, WINDOWS, assert_left_alone, assert_unharmed, build_jobs, build_patched


@pytest.mark.busy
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


@pytest.mark.parametrize("patch", PATCHES)
def test_no_probe_goes_on_code_that_the_job_has_patched(start, tmp_path, patch):
    build_patched(tmp_path)
    arguments, preloaded, _ = PATCHES[patch]
    job = start(tmp_path / "patched", *arguments, env={"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": preloaded})
    report = inspect(job.pid, 6, "--budget", "50%")
    job.communicate()
    assert_left_alone(patch, report, job.returncode)
