"""What a user without root gets, from the wheel in a virtual environment of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from harness import (
    AS_USER,
    CASES,
    INTERPRETERS,
    MIB,
    NO_DAEMON,
    PACKAGES,
    PROGRAMS,
    SHAPES,
    STEADY,
    assert_rate,
    gap_codes,
    marked,
    outline,
    site,
)


@pytest.fixture(scope="module")
def venv():
    """Its `bin`. Beside the wheel it sees the packages of the tests."""
    folder = Path(tempfile.mkdtemp(prefix="leakwatch-wheel-"))
    folder.chmod(0o755)
    [wheel] = PACKAGES.glob("leakwatch_ml-*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-index"]
    subprocess.run([*pip, wheel], check=True)
    (next(folder.glob("lib/*/site-packages")) / "tests.pth").write_text(sysconfig.get_path("purelib"))
    yield folder / "bin"
    shutil.rmtree(folder)


def as_user(*command, **options):
    return subprocess.run([*AS_USER, *map(str, command)], capture_output=True, text=True, timeout=120, **options)


def run(venv, *command, flags=(), confine=()):
    script = '"$@" >/dev/null 2>&1; status=$?; cat $REPORT; rm $REPORT; exit $status'
    output = tempfile.mktemp(prefix="leakwatch-report-")
    tool = [venv / "leakwatch", "run", "--format", "json", "-o", output, *flags, "--"]
    done = as_user(*confine, "sh", "-c", script, "-", *tool, *command, env=os.environ | {"REPORT": output})
    return done.returncode, json.loads(done.stdout)


def inspect(venv, pid, seconds, confine=()):
    done = as_user(
        *confine, venv / "leakwatch", "inspect", pid, "--for", seconds, "--format=json", "--socket", NO_DAEMON
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_binary_needs_no_glibc_newer_than_2_17(venv):
    symbols = subprocess.check_output(["objdump", "-T", venv / "leakwatch"], text=True)
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", symbols)) <= 17
    assert as_user(venv / "python", "-m", "leakwatch", "--version").stdout.startswith("leakwatch 0.")


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.14"])
def test_inspect_names_the_holder_and_the_line(venv, start, version):
    report = inspect(venv, start(*AS_USER, INTERPRETERS[version], SHAPES, "steady").pid, 10)
    assert report["growth_bytes_per_second"] == pytest.approx(4 * MIB, rel=0.15)
    assert (report["answer"]["holder"], site(report["answer"]["kept_at"])) == ("__main__.kept", STEADY)
    # Its temporaries touch the heap's new pages first.
    assert report["findings"] and all(site(f) == STEADY or not f["confirmed"] for f in report["findings"]), outline(
        report
    )
    assert "no-bpf" in gap_codes(report) and "no-perf-events" not in gap_codes(report)
    assert "the overhead leaves out copying" in str(report["gaps"])


def test_sampled_faults_add_up_to_a_native_leaks_rate(venv, start, build):
    program = shutil.copy(build("simple_leak.c"), venv)
    report = inspect(venv, start(*AS_USER, program).pid, 10)
    assert_rate(report, marked("simple_leak.c", "leak"), report["growth_bytes_per_second"], tolerance=0.35)


@pytest.mark.busy
@pytest.mark.parametrize("confine", [[], ["--seccomp"]], ids=["perf", "seccomp"])
def test_run_names_a_tensors_holder(venv, confine):
    status, report = run(venv, venv / "python", CASES / "tree_hidden_list.py", 18, confine=confine)
    assert (status, report["verdict"], report["answer"]["holder"]) == (0, "growing", "main: model.H"), outline(report)
    if confine:
        [gap] = [gap for gap in report["gaps"] if gap["code"] == "no-perf-events"]
        assert "--cap-add=PERFMON" in gap["message"] and report["answer"]["kept_at"] is None
    else:
        assert "# keeps" in report["answer"]["kept_at"]["source"]


def test_root_in_a_container_finds_the_worker_that_holds(venv, start):
    report = inspect(venv, start(sys.executable, SHAPES, "late_workers", "spawn").pid, 14, ["--seccomp", "--stay-root"])
    assert {"no-bpf", "no-perf-events"} <= gap_codes(report)
    assert report["holders"][0]["path"].endswith(".kept") and report["holders"][0]["pid"] != report["pid"]


@pytest.mark.busy
def test_a_peak_is_named_after_its_job_has_ended(venv):
    program = "import time\ntime.sleep(1)\nblock = b'p' * (600 << 20)\ndel block\ntime.sleep(1)\nraise SystemExit(7)"
    status, report = run(
        venv, "sh", "-c", 'exec "$@"', "-", venv / "python", "-c", program, flags=["--fail-on-peak=1M"]
    )
    assert status == report["ended"]["exit_code"] == 7
    assert report["peak"]["bytes"] == pytest.approx(600 * MIB, rel=0.2)
    assert site(report["peak"]["findings"][0]) == ("<string>", 3)


def test_segments_that_are_left_behind_count(venv):
    status, report = run(venv, venv / "python", CASES / "shm_never_unlinked.py", 8, flags=["--fail-on-growth=16MiB"])
    assert status == 3 and report["growth_bytes_per_second"] == pytest.approx(4 * MIB, rel=0.25)


def test_another_users_process_is_refused_with_the_remedy(venv, start):
    pid = start(sys.executable, SHAPES, "idle").pid
    for command in ["inspect", "explain"]:
        done = as_user(venv / "leakwatch", command, pid, "--socket", NO_DAEMON)
        assert (done.returncode, done.stdout) == (1, "") and "sudo" in done.stderr


def test_doctor_says_what_is_missing(venv):
    doctor = [venv / "leakwatch", "doctor", "--socket", NO_DAEMON]
    assert re.search(r"^ok +perf events", as_user(*doctor).stdout, re.M)
    assert re.search(r"^limited +perf events .*--cap-add=PERFMON", as_user("--seccomp", *doctor).stdout, re.M | re.S)


@pytest.mark.busy
def test_a_jupyter_kernel_explains_and_watches_itself(venv):
    done = as_user(venv / "python", PROGRAMS / "notebook.py")
    assert done.returncode == 0, done.stderr
    explained, watched, holder = json.loads(done.stdout)
    assert "frames" in explained["text/plain"] and "frames" in explained["text/html"]
    assert watched["text/html"].startswith("<iframe sandbox=") and "history" in watched["text/html"]
    assert "history" in holder["text/plain"]


def test_the_module_raises_what_the_binary_says(venv):
    done = as_user(venv / "python", "-c", "import leakwatch\nwith leakwatch.watch('--budget=x'): print('ran')")
    assert done.stdout == "" and "leakwatch.Error" in done.stderr and "not a percentage" in done.stderr
