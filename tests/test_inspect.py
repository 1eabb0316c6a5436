"""`inspect` and `doctor` as a user meets them: output, endings and errors."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from harness import (
    LEAKWATCH,
    MIB,
    NO_DAEMON,
    SHAPES,
    STEADY,
    assert_rate,
    gap_codes,
    inspect,
    leakwatch,
    marked,
    site,
)


def test_the_first_screen_answers(start):
    job = start(sys.executable, SHAPES, "workers", 3)
    done = leakwatch("inspect", job.pid, "--for", "8s", "--socket", NO_DAEMON)
    screen = "\n".join(done.stdout.splitlines()[:24])
    assert re.match(r"GROWING at [56]\.\d MiB/s", screen), screen
    line = marked("shapes.py", "worker")[1]
    for expected in [
        "At this rate",
        "% of the growth",
        f"shapes.py:{line} in worker",
        "# @worker",
        "called from",
        "3 × ",
    ]:
        assert expected in screen, screen
    assert done.stderr == "" and "\x1b" not in done.stdout


def test_json_has_every_promised_field(start, tmp_path):
    job = start(sys.executable, SHAPES, "steady")
    done = leakwatch("inspect", job.pid, "--for", 6, "--format", "json", "-o", tmp_path / "r", "--socket", NO_DAEMON)
    assert (done.returncode, done.stdout) == (0, "")
    report = json.loads((tmp_path / "r").read_text())
    assert (report["schema_version"], report["pid"], report["gpu"]) == (1, job.pid, None)
    assert report["holders"][0].keys() >= {"pid", "path", "type", "items", "items_per_second", "item_type"}
    assert report["job_id"] and report["observed_seconds"] == pytest.approx(6, abs=1)
    assert report["limit"].keys() == {"kind", "bytes", "seconds_left"}
    assert report["timeline"][0]["bytes"].keys() == {"anonymous", "shared", "swap", "file"}
    assert report["timeline"][-1]["unix_seconds"] == pytest.approx(time.time(), abs=30)
    assert report["processes"][0]["growth_bytes_per_second"] == pytest.approx(4 * MIB, rel=0.2)
    explained = sum(finding["bytes_per_second"] for finding in report["findings"])
    assert explained + report["unexplained_bytes_per_second"] == report["growth_bytes_per_second"]
    finding = report["findings"][0]
    assert finding.keys() >= {"kind", "pids", "bytes", "blocks_per_second", "samples", "evidence", "site", "advice"}
    assert finding["stacks"][0].keys() >= {"bytes", "blocks", "frames"}
    assert finding["stacks"][0]["frames"][0].keys() >= {"language", "function", "module", "file", "line"}


def test_a_terminal_gets_a_progress_bar(start):
    job = start(sys.executable, SHAPES, "idle")
    ours, theirs = pty.openpty()
    command = [LEAKWATCH, "inspect", str(job.pid), "--for", "3s", "--socket", NO_DAEMON]
    done = subprocess.run(command, stderr=theirs, stdout=subprocess.PIPE, text=True, env=os.environ | {"TERM": "xterm"})
    assert b"s left" in os.read(ours, 4096)
    assert done.stdout.startswith("STEADY")


@pytest.mark.parametrize("killed", [False, True])
def test_a_target_that_ends_midway_gets_a_report(start, killed):
    job = start(sys.executable, SHAPES, "steady", 100 if killed else 9)
    if killed:
        threading.Timer(9, job.kill).start()
    report = inspect(job.pid, 100)
    assert report["observed_seconds"] < 10 and "target-exited" in gap_codes(report)
    assert (report["ended"]["exit_code"], report["ended"]["signal"]) == ((None, 9) if killed else (0, None))
    assert report["verdict"] == "growing"
    assert_rate(report, STEADY, 4 * MIB)


def test_ctrl_c_reports_early(start):
    job = start(sys.executable, SHAPES, "steady")
    command = [LEAKWATCH, "inspect", str(job.pid), "--for", "1h", "--format", "json", "--socket", NO_DAEMON]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as inspector:
        time.sleep(8)
        inspector.send_signal(signal.SIGINT)
        assert site(json.load(inspector.stdout)["findings"][0]) == STEADY


def test_files_written_to_tmpfs_count_and_its_size_is_a_limit(start):
    script = f"mount -t tmpfs -o size=400m none /dev/shm && exec $0 {SHAPES} written_files /dev/shm"
    report = inspect(start("unshare", "--mount", "sh", "-c", script, sys.executable).pid, 10)
    assert_rate(report, marked("shapes.py", "written"), 4 * MIB)
    assert report["findings"][0]["shared"]["orphaned_paths"][0].startswith("/dev/shm/shard-")
    assert (report["limit"]["kind"], report["limit"]["bytes"]) == ("shared-memory", 400 * MIB)
    assert report["limit"]["seconds_left"] == pytest.approx(88, rel=0.15)


def test_inside_a_pid_namespace_of_its_own():
    script = f"$0 {SHAPES} workers 2 >/dev/null & sleep 1; $1 inspect $! --for 8s --format json --socket {NO_DAEMON}"
    command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, sys.executable, LEAKWATCH]
    assert_rate(json.loads(subprocess.check_output(command)), marked("shapes.py", "worker"), 4 * MIB)


def assert_fails(done, *words, status=1):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def test_errors_name_the_cause_and_the_remedy(start, tmp_path):
    pid, alone = start(sys.executable, SHAPES, "idle").pid, ["--socket", NO_DAEMON]
    unused_pid = Path("/proc/sys/kernel/pid_max").read_text().strip()
    assert_fails(leakwatch("inspect", unused_pid, *alone), "no process", "ps")
    assert_fails(leakwatch("inspect", pid, "-o", tmp_path / "no/folder", *alone), "cannot write", "-o")
    assert_fails(leakwatch("inspect", pid, "--for", "soon"), "not a duration", "30s", status=2)
    assert_fails(leakwatch("inspect", pid, "--budget", "5"), "not a percentage", status=2)
    hide_btf = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/kernel/btf && exec "$@"', "-"]
    assert_fails(
        leakwatch(
            "daemon",
            "--pid",
            pid,
            "--state-dir",
            tmp_path,
            "--socket",
            tmp_path / "socket",
            "--web.listen-address",
            "127.0.0.1:0",
            prefix=hide_btf,
        ),
        "BTF",
        "CONFIG_DEBUG_INFO_BTF",
    )
    gaps = {gap["code"]: gap["message"] for gap in inspect(pid, 1, prefix=hide_btf)["gaps"]}
    assert "CONFIG_DEBUG_INFO_BTF" in gaps["no-bpf"]
    assert re.search(r"^limited +kernel .*BTF", leakwatch("doctor", *alone, prefix=hide_btf).stdout, re.M)


def test_a_kernel_thread_is_refused():
    assert Path("/proc/2/comm").read_text() == "kthreadd\n", "this test needs the host's PID namespace"
    assert_fails(leakwatch("inspect", 2, "--socket", NO_DAEMON), "kernel thread")


def test_doctor_tries_every_probe():
    done = leakwatch("doctor", "--socket", NO_DAEMON)
    assert done.returncode == 0
    for topic in ["kernel", "lifecycle probes", "mappings probes", "pages probes", "malloc probes", "trap cost"]:
        assert re.search(rf"^ok +{topic}", done.stdout, re.M), done.stdout
    assert re.search(r"^limited +daemon .*leakwatch\.sock", done.stdout, re.M)
