"""The exit status that CI goes by, choosing a process by name, and showing a saved report again."""

import json
import subprocess
import sys

import pytest
from harness import LEAKWATCH, NO_DAEMON, SHAPES, leakwatch

RIGHTS = pytest.mark.parametrize("env", [{}, {"LEAKWATCH_DISABLE": "bpf"}], ids=["bpf", "no-bpf"])
# Gains 40 MiB in four seconds, and then does as it is told.
GROWS = "import time\nkept = []\nfor _ in range(400): kept.append(b'k' * 104857); time.sleep(0.01)\n"


def gate(program, *flags, env=None):
    return leakwatch("run", *flags, "--", sys.executable, "-c", program, env=env)


@RIGHTS
def test_growth_fails_only_above_the_size(env):
    done = gate(GROWS, "--fail-on-growth", "20MiB", env=env)
    assert done.returncode == 3 and "--fail-on-growth allows 20" in done.stderr
    assert gate(GROWS, "--fail-on-growth", "60MiB", env=env).returncode == 0


@RIGHTS
def test_a_peak_fails_only_above_the_size(env):
    program = "import time\ntime.sleep(0.5)\nblock = b'p' * (200 << 20)\ntime.sleep(0.5)\ndel block\ntime.sleep(0.5)"
    assert gate(program, "--fail-on-peak", "150MiB", env=env).returncode == 3
    assert gate(program, "--fail-on-peak", "250MiB", "--fail-on-growth", "8MiB", env=env).returncode == 0


def test_a_short_pause_before_the_exit_hides_no_leak_and_a_long_one_is_a_plateau():
    slowly = GROWS.replace("0.01", "0.025")
    assert gate(slowly + "time.sleep(3.5)", "--fail-on-growth", "20MiB").returncode == 3
    assert gate(GROWS + "time.sleep(6)", "--fail-on-growth", "20MiB").returncode == 0


def test_the_commands_own_failure_comes_first():
    assert gate(GROWS + "raise SystemExit(9)", "--fail-on-growth", "1MiB").returncode == 9


def test_the_warm_up_is_left_out():
    assert gate(GROWS + "time.sleep(0.3)", "--fail-on-growth", "25MiB").returncode == 3
    assert gate(GROWS + "time.sleep(0.3)", "--fail-on-growth", "25MiB", "--warm-up", "2.5s").returncode == 0


def test_inspect_reports_as_usual_and_the_report_can_be_shown_again(start, tmp_path):
    pid, saved = start(sys.executable, SHAPES, "steady").pid, tmp_path / "report.json"
    flags = ["--for", "5", "--fail-on-growth", "4MiB", "--format", "json", "-o", saved, "--socket", NO_DAEMON]
    assert leakwatch("inspect", pid, *flags).returncode == 3
    assert json.loads(saved.read_text())["growth_bytes"] == pytest.approx(20 << 20, rel=0.25)
    text = leakwatch("render", saved).stdout
    assert "shapes.py" in text
    saved.write_text("\ufeff" + saved.read_text().replace("\n", "\r\n"))
    assert leakwatch("render", saved).stdout == text
    done = leakwatch("render", SHAPES)
    assert done.returncode == 1 and "--format json" in done.stderr


def test_a_job_is_found_by_name_or_listed(tmp_path):
    (tmp_path / "train.py").write_text("import time\nheld = b'h' * (64 << 20)\nprint(flush=True)\ntime.sleep(60)")
    script = f"""mkfifo ready; explain() {{ $1 explain $2 --socket {NO_DAEMON} 2>&1; echo "status $?"; echo ===; }}
    $0 $JOB >ready & read _ <ready; explain $1 $JOB; explain $1; explain $1 other.py
    $0 $JOB >ready & read _ <ready; explain $1 $JOB"""
    command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, sys.executable, LEAKWATCH]
    output = subprocess.check_output(command, cwd=tmp_path, env={"JOB": "train.py"}, text=True, timeout=60)
    found, listed, missing, several, _ = output.split("===")
    assert "__main__.held" in found and "status 0" in found
    assert listed.count("train.py") == 1 and "MEMORY" in listed and "status 2" in listed
    assert "none of your processes runs other.py" in missing
    assert "2 of your processes run train.py" in several
