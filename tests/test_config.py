"""The daemon's settings: what is read, what gets a warning and what is refused."""

import os
import sys

import pytest
from harness import SHAPES, TESTS, leakwatch


@pytest.fixture
def check(tmp_path):
    def check_one(text, *flags):
        (tmp_path / "leakwatch.toml").write_text(text)
        return leakwatch("daemon", "--config", tmp_path / "leakwatch.toml", "--check", *flags, cwd=tmp_path)

    return check_one


def test_what_can_mean_one_thing_only_is_read(check, memory_cgroup):
    cgroup = memory_cgroup(1 << 30)
    for text, line in [
        ('suspect-after = "2H"', "suspect-after: 2.0 h"),
        ('suspect-after = "45 Min"', "suspect-after: 45 min"),
        ('suspect-after = "30s"', "suspect-after: 30 s"),
        ('retention = "7D"', "retention: 7.0 days"),
        ("retention = 604800", "retention: 7.0 days"),
        (f"pid = {os.getpid()}", f"scope: pids [{os.getpid()}], cgroups []"),
        (f'pid = []\ncgroup = "{cgroup}"', f'scope: pids [], cgroups ["{cgroup}"]'),
        ('web.listen-address = "localhost:9847"', "web.listen-address: localhost:9847"),
        ('nvml-library = "none"', "nvml-library: none"),
        ('own-code = "/opt/trainer"', "own-code: /opt/trainer"),
        ((TESTS.parent / "deploy/leakwatch.toml").read_text(), "scope: the whole host"),
    ]:
        done = check(text)
        assert (done.returncode, done.stderr) == (0, "") and line in done.stdout.splitlines(), (text, done)


def test_what_runs_but_was_hardly_meant_gets_a_warning(check):
    for text, words in [
        ("retention = 30", "retention is 30 s"),
        ("retention = 3650", "retention is 61 min"),
        ('retention = "6m"', "retention is 6.0 min"),
        ("suspect-after = 30", "suspect-after is 30 s"),
        ("max-state-size = 256", "max-state-size is 256 B"),
        ("min-growth = 8", "min-growth is 8 B"),
        ("pid = []", "whole host"),
        ("cgroup = []", "whole host"),
        (f"pid = {2**22}", "no process"),
        ('state-dir = "leakwatch.toml/state"', "not a folder"),
        ('state-dir = "~/leakwatch"', "not expanded"),
        ('nvml-library = "/nonexistent/libnvidia-ml.so.1"', "no GPU figures"),
        ('[[include]]\ncgroup = "/sys/fs/cgroup/slurm/*"', "matches no process"),
    ]:
        done = check(text)
        [warning] = done.stderr.splitlines()
        assert done.returncode == 0 and "warning" in warning and words in warning, (text, done)


def test_what_cannot_start_is_refused(check):
    for text, words in [
        ('web.listen-address = "19299"', "HOST:PORT"),
        ("web.listen-address = 19299", "HOST:PORT"),
        ('web.listen-address = "http://127.0.0.1:19299"', "URL"),
        ('web.listen-address = "127.0.0.1:99999"', "65535"),
        (f'socket = "{"s" * 108}"', "shorter"),
        ('socket = "leakwatch.toml"', "not a socket"),
        ("pid = 0", "no process 0"),
        ('retention = "2M"', "minutes or months"),
    ]:
        done = check(text)
        assert (done.returncode, done.stdout) == (1, "") and words in done.stderr, (text, done)


def test_flags_replace_the_files_values_and_their_faults(check, tmp_path):
    text = 'pid = []\nretention = 30\nweb.listen-address = "19299"\nown-code = ["/old"]'
    flags = ["--pid", os.getpid(), "--retention", "30d", "--web.listen-address", "127.0.0.1:0"]
    done = check(text, *flags, "--own-code", "/opt/trainer", "--own-code", "src")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith(f"own-code: /opt/trainer\nown-code: {tmp_path}/src\n") and "/old" not in done.stdout


def test_the_daemon_starts_in_spite_of_a_warning(start, daemon, tmp_path):
    (tmp_path / "leakwatch.toml").write_text("retention = 30")
    watcher = daemon("--pid", start(sys.executable, SHAPES, "idle").pid, "--config", tmp_path / "leakwatch.toml")
    assert "warning: retention is 30 s" in watcher.log.read_text()
    assert watcher.get("/healthz") == "ok\n"
