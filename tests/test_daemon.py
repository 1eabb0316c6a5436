"""The daemon: metrics, queries, scope, start and stop."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MIB, SHAPES, STEADY, assert_rate, eventually, inspect, leakwatch


def test_metrics_follow_a_process_that_started_earlier(start, build, daemon):
    job, bystander = start(build("mappings.c")), start(sys.executable, SHAPES, "steady")
    watcher = daemon("--pid", job.pid, "--nvml-library", "/nonexistent.so")
    first = eventually(lambda: watcher.value("process_memory_bytes", pid=job.pid, name="mappings", type="anonymous"))
    eventually(lambda: (watcher.value("job_memory_bytes") or 0) > first + 30 * MIB)
    calls = {s.labels["syscall"]: s.value for s in watcher.series("process_syscalls_total", pid=job.pid)}
    # Each step makes one mremap, two munmap and six mmap calls, failed ones included.
    assert calls["mremap"] > 8 and calls["brk"] == 0
    assert (calls["munmap"], calls["mmap"]) == pytest.approx((2 * calls["mremap"], 6.125 * calls["mremap"]), abs=7)
    assert not watcher.series("process_memory_bytes", pid=bystander.pid)
    assert (watcher.value("gpu_up"), watcher.value("events_lost_total"), watcher.get("/healthz")) == (0, 0, "ok\n")
    assert {series.value for series in watcher.series("probe_up")} == {1}
    watcher.assert_promtool_accepts()
    job.kill()
    eventually(lambda: f'"{job.pid}"' not in watcher.get("/metrics") and not watcher.series("job_memory_bytes"))


def test_inspect_through_the_daemon(start, daemon):
    job, outsider = start(sys.executable, SHAPES, "steady"), start(sys.executable, SHAPES, "steady")
    watcher = daemon("--pid", job.pid)
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda pid: inspect(pid, 10, socket=watcher.socket), [job.pid, job.pid, outsider.pid]))
    for report in reports:
        assert_rate(report, STEADY, 4 * MIB)
    at_once = inspect(job.pid, None, socket=watcher.socket)
    assert (at_once["verdict"], at_once["job_id"]) == ("growing", reports[0]["job_id"])
    assert at_once["observed_seconds"] > 8, "it comes from what the daemon has seen"
    assert "no process" in leakwatch("inspect", 2**22, "--socket", watcher.socket).stderr


def test_two_programs_from_one_shell_are_two_jobs_under_the_same_ids_after_a_restart(start, daemon):
    shell = start("bash", "-c", f"echo ready; read; $0 {SHAPES} workers 2 & $0 {SHAPES} idle & wait", sys.executable)

    def sizes(watcher):
        ids = [series.labels["job_id"] for series in watcher.series("process_memory_bytes", type="anonymous")]
        return len(ids) == 5 and {job_id: ids.count(job_id) for job_id in ids}

    watcher = daemon("--pid", shell.pid)
    print(file=shell.stdin, flush=True)
    jobs = eventually(lambda: sizes(watcher))
    assert sorted(jobs.values()) == [1, 1, 3]
    assert len(inspect(shell.pid, None, socket=watcher.socket)["processes"]) == 3, "a shell stands for its largest job"
    watcher.kill()
    restarted = daemon("--pid", shell.pid)
    assert eventually(lambda: sizes(restarted)) == jobs


def test_an_awkward_name_stays_text(start, daemon):
    job = start(sys.executable, SHAPES, "named", os.fsdecode(b'a"\n\x1b[2J\\\xff'))
    watcher = daemon("--pid", job.pid)
    eventually(lambda: watcher.series("process_memory_bytes", name='a"\n\x1b[2J\\\ufffd'))
    watcher.assert_promtool_accepts()
    assert "\x1b" not in leakwatch("inspect", job.pid, "--socket", watcher.socket).stdout


def test_conflicts_at_start_name_the_remedy(start, daemon, tmp_path):
    pid = start(sys.executable, SHAPES, "idle").pid
    watcher = daemon("--pid", pid)
    for socket, address, scope, words in [
        (watcher.socket, "127.0.0.1:0", ["--pid", pid], ["another leakwatch daemon", "--socket"]),
        (tmp_path / "s", watcher.address, ["--pid", pid], ["already in use", "--web.listen-address"]),
        (tmp_path / "s", "127.0.0.1:0", ["--pid", 2**22], ["no process"]),
        (tmp_path / "s", "127.0.0.1:0", ["--cgroup", tmp_path], ["not a cgroup"]),
    ]:
        done = leakwatch("daemon", "--socket", socket, "--web.listen-address", address, "--state-dir", tmp_path, *scope)
        assert done.returncode == 1 and all(word in done.stderr for word in words), done.stderr
    assert f"pid {watcher.process.pid}" in leakwatch("doctor", "--socket", watcher.socket).stdout


def test_shutdown_answers_whoever_waits_and_cleans_up(start, daemon):
    job = start(sys.executable, SHAPES, "steady")
    watcher = daemon("--pid", job.pid)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(inspect, job.pid, "1h", socket=watcher.socket)
        first = eventually(lambda: watcher.value("job_memory_bytes"))
        eventually(lambda: (watcher.value("job_memory_bytes") or 0) > first + 20 * MIB)
        watcher.process.send_signal(signal.SIGTERM)
        assert_rate(waiting.result(), STEADY, 4 * MIB)
    assert watcher.process.wait(15) == 0
    assert not watcher.socket.exists() and job.poll() is None
