"""No job can stall the daemon: hung mounts, corrupt heaps and workers that panic cost only their own job."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import PROGRAMS, SHAPES, STEADY, eventually, gap_codes, inspect, leakwatch, marked, outline, site

USER = 61003
LEAK = marked("simple_leak.c", "leak")


@pytest.fixture
def on_fuse(start, build):
    """Runs simple_leak.c from a FUSE mount that root may not use, and returns its pid."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)

        def start_one(*fault):
            server = [sys.executable, PROGRAMS / "fuse_server.py", folder, build("simple_leak.c"), USER, *fault]
            return int(start("unshare", "--mount", *server).stdout.readline())

        yield start_one


def messages(report, code):
    return " ".join(gap["message"] for gap in report["gaps"] if gap["code"] == code)


def test_three_broken_jobs_do_not_hold_up_a_fourth(start, build, daemon, on_fuse):
    hung, corrupt = on_fuse("hangs-on-read"), start(build("corrupt_heap.c")).pid
    panicking, leaking = (start(sys.executable, SHAPES, "steady").pid for _ in range(2))
    scope = [word for pid in [hung, corrupt, panicking, leaking] for word in ["--pid", pid]]
    watcher, began = daemon(*scope, env={"LEAKWATCH_PANIC_ON": str(panicking)}), time.monotonic()
    line, slowest, found_after = "{}:{}".format(*STEADY), 0, None
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(inspect, pid, 8, socket=watcher.socket) for pid in [hung, corrupt, panicking]]
        while not (found_after and all(report.done() for report in asked)):
            assert time.monotonic() - began < 150, "the fourth job got no line, or an inspection no report"
            before = time.monotonic()
            assert watcher.get("/healthz") == "ok\n" and watcher.value("store_up") == 1
            rows = leakwatch("top", "--socket", watcher.socket).stdout.splitlines()
            slowest = max(slowest, time.monotonic() - before)
            assert len(rows) == 5
            if any(row.split()[0] == str(leaking) and line in row for row in rows):
                found_after = found_after or time.monotonic() - began
            time.sleep(0.5)
    print(f"the line after {found_after:.0f} s; /healthz, /metrics and top together took at most {slowest:.2f} s")
    of_hung, of_corrupt, of_panicking = reports = [report.result() for report in asked]
    assert [report["verdict"] for report in reports] == ["growing"] * 3
    # Which read meets the hung mount first depends on the pages that are cached.
    said = messages(of_hung, "investigation-failed") + messages(of_hung, "binary-unreadable")
    assert "mount that hangs" in said or "does not answer" in said, of_hung["gaps"]
    assert "damaged" in messages(of_corrupt, "heap-not-walked"), of_corrupt["gaps"]
    assert "panicked" in messages(of_panicking, "investigation-failed"), of_panicking["gaps"]
    eventually(lambda: "investigation-failed" in gap_codes(inspect(panicking, None, socket=watcher.socket)))
    assert watcher.value("worker_failures_total") >= 2 and watcher.value("read_failures_total", reason="heap-walk")
    assert watcher.value("stage_seconds_total", stage="unwind") > 0


def test_a_binary_that_root_may_not_open_is_read_as_the_jobs_user(on_fuse):
    report = inspect(on_fuse(), 6)
    assert site(report["findings"][0]) == LEAK, outline(report)


@pytest.mark.parametrize("fault, words", [("refuses", "may read it"), ("hangs-on-open", "does not answer")])
def test_a_binary_that_cannot_be_opened_is_a_gap(on_fuse, fault, words):
    report = inspect(on_fuse(fault), 6)
    assert words in messages(report, "binary-unreadable") and "/program" in messages(report, "binary-unreadable")
    assert report["verdict"] == "growing" and "allocator-not-traced" not in gap_codes(report)
