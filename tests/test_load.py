"""The daemon under storms and rude clients: bounded memory, counted losses, and scrapes that go on."""

import contextlib
import json
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import SHAPES, eventually, gap_codes, inspect, leakwatch

MEMORY_CAP_MIB, WORKER_CAP_MIB = 256, 64
pytestmark = pytest.mark.busy


def anonymous_mib(watcher):
    """Of the daemon and its workers."""
    total = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if re.search(rf"^P?Pid:\s+{watcher.process.pid}$", text := status.read_text(), re.M):
                total += sum(map(int, re.findall(r"RssAnon:\s+(\d+)", text)))
    return total / 1024


def weather(job):
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == "done\n"


@pytest.mark.parametrize("storm", ["processes", "mappings", "blocks"])
def test_a_storm_in_a_job_that_is_inspected(start, build, daemon, storm):
    job = start(build("storm.c"), storm)
    watcher, peak = daemon("--pid", job.pid), 0
    with ThreadPoolExecutor() as pool:
        report = pool.submit(inspect, job.pid, 15, "--budget", "50%", socket=watcher.socket)
        time.sleep(1)
        raging = pool.submit(weather, job)
        while not (raging.done() and report.done()):
            assert watcher.get("/healthz") == "ok\n" and watcher.value("store_up") == 1
            peak = max(peak, anonymous_mib(watcher))
            time.sleep(0.2)
    raging.result()
    print(f"{storm}: peak {peak:.0f} MiB, {watcher.value('events_lost_total'):.0f} lost, {gap_codes(report.result())}")
    assert peak < MEMORY_CAP_MIB
    eventually(lambda: len(watcher.series("process_memory_bytes", type="anonymous")) == 1)
    if storm == "mappings":
        eventually(lambda: watcher.value("process_syscalls_total", syscall="mmap") == 1_000_000)


@pytest.mark.parametrize("storm", ["processes", "mappings"])
def test_what_a_full_ring_loses_is_counted_and_reported(start, build, daemon, storm):
    job = start(build("storm.c"), storm)
    watcher = daemon("--pid", job.pid)
    with ThreadPoolExecutor() as pool:
        report = pool.submit(inspect, job.pid, 8, socket=watcher.socket)
        time.sleep(3)
        watcher.process.send_signal(signal.SIGSTOP)
        raging = pool.submit(weather, job)
        with contextlib.suppress(TimeoutError):
            raging.result(20)
        watcher.process.send_signal(signal.SIGCONT)
        assert "events-lost" in gap_codes(report.result())
    eventually(lambda: watcher.value("events_lost_total") > 0)
    eventually(lambda: len(watcher.series("process_memory_bytes", type="anonymous")) == 1)


def test_a_hundred_queries_at_once_are_answered_or_clearly_refused(start, daemon):
    job = start(sys.executable, SHAPES, "steady")
    watcher = daemon("--pid", job.pid)

    def ask(number):
        return leakwatch("inspect", job.pid, *["--for", 10] * (number % 2), "--socket", watcher.socket)

    with ThreadPoolExecutor(100) as pool:
        answers = [pool.submit(ask, number) for number in range(100)]
        while not all(answer.done() for answer in answers):
            # Eight observations and the daemon's own investigation may all name their stacks at once.
            assert watcher.value("store_up") == 1 and anonymous_mib(watcher) < 9 * WORKER_CAP_MIB
            time.sleep(0.2)
    at_once, observing = ([answer.result() for answer in answers[start::2]] for start in (0, 1))
    assert all(done.returncode == 0 for done in at_once)
    refused = [done.stderr for done in observing if done.returncode]
    assert 0 < len(refused) <= 42 and all("try again" in message for message in refused)


def test_slow_oversized_and_senseless_requests(start, daemon):
    watcher = daemon("--pid", start(sys.executable, SHAPES, "idle").pid)
    host, port = watcher.address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection((host, int(port)))).sendall(b"GET /metr")
        assert watcher.value("store_up") == 1
        oversized = stack.enter_context(socket.create_connection((host, int(port))))
        oversized.sendall(b"GET /metrics HTTP/1.1\r\nx: " + b"x" * 20_000)
        assert oversized.recv(99).startswith(b"HTTP/1.1 431")
        for request, words in [(b"", "no query came"), (b"x" * 9000, "longer than"), (b"{]\n", "makes no sense")]:
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(watcher.socket))
            client.sendall(request)
            assert words in json.loads(client.makefile().readline())["error"]
