"""Jobs as people run them: in pods, as ranks, in notebooks, with libraries in odd places, and many at once."""

import signal
import sys
import time

import pytest
from harness import (
    MIB,
    NO_DAEMON,
    SHAPES,
    STEADY,
    assert_rate,
    eventually,
    in_cgroup,
    inspect,
    leakwatch,
    marked,
    outline,
    site,
)
from jupyter_client import KernelManager


def test_a_childs_own_dev_shm_counts_for_its_launcher(start):
    child = f"mount -t tmpfs -o size=400m none /dev/shm && exec {sys.executable} {SHAPES} written_files /dev/shm"
    report = inspect(start("sh", "-c", 'unshare --mount sh -c "$0"; exit', child).pid, 10)
    assert report["verdict"] == "growing" and report["limit"]["kind"] == "shared-memory", outline(report)
    assert_rate(report, marked("shapes.py", "written"), 4 * MIB)


def test_the_one_rank_that_leaks_is_named(start):
    ranks = f"RANK=0 $0 {SHAPES} idle >/dev/null & RANK=1 $0 {SHAPES} steady; exit"
    launcher = start("sh", "-c", ranks, sys.executable)
    text = leakwatch("inspect", launcher.pid, "--for", 7, "--socket", NO_DAEMON).stdout
    assert "rank 1" in "\n".join(text.splitlines()[:12]) and "2 ×" not in text, text


def test_top_and_inspect_give_one_verdict_and_the_daemon_finds_the_holder(start, daemon):
    job = start(sys.executable, SHAPES, "steady")
    watcher = daemon("--pid", job.pid)

    def report():
        return inspect(job.pid, None, socket=watcher.socket)

    [holder] = eventually(lambda: report()["holders"], 120)
    assert holder["path"] == "__main__.kept" and "--for" not in str(report()["gaps"])
    eventually(lambda: "__main__.kept" in leakwatch("top", "--socket", watcher.socket).stdout)
    job.send_signal(signal.SIGSTOP)
    eventually(lambda: "steady" in leakwatch("top", "--socket", watcher.socket).stdout, 120)
    assert (report()["verdict"], report()["limit"]["seconds_left"]) == ("steady", None)


def test_a_notebooks_outputs_and_cells_are_named(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel()
    try:
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)
        cell = "import time, numpy\ndef frame():\n    time.sleep(0.2)\n    return numpy.ones(1 << 17)"
        client.execute_interactive(cell)
        for _ in range(300):
            client.execute("frame()")
        time.sleep(1)
        report = inspect(manager.provisioner.pid, 14)
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    first = report["findings"][0]
    assert (first["site"]["cell"], first["site"]["line"], first["source"]) == (1, 4, "return numpy.ones(1 << 17)")
    assert report["answer"]["holder"].endswith("Out") and "semicolon" in report["answer"]["fix"], report["holders"]


def test_a_job_near_its_limit_takes_the_place_of_one_that_can_wait(start, build, daemon, memory_cgroup):
    program, limited = build("simple_leak.c"), memory_cgroup(200 * MIB)
    others = [word for _ in range(6) for word in ["--pid", start(program).pid]]
    watcher = daemon(*others, "--cgroup", limited)
    eventually(lambda: len(watcher.series("site_growth_bytes_per_second")) >= 6, 120)
    urgent = start(*in_cgroup(limited), sys.executable, SHAPES, "steady")
    assert urgent.wait(90) == -signal.SIGKILL
    [saved] = eventually(lambda: [report for report in watcher.reports() if report["ended"]])
    assert (saved["kept_at"] or saved["top_site"] or "").endswith("{}:{}".format(*STEADY)), saved


@pytest.mark.parametrize("is_own", [False, True])
def test_a_library_outside_site_packages_is_not_the_users_code_unless_they_say_so(start, tmp_path, is_own):
    target = tmp_path / "vendor"
    (target / "store-1.0.dist-info").mkdir(parents=True)
    (target / "store-1.0.dist-info/RECORD").write_text("store.py,,\n")
    (target / "store.py").write_text("kept = []\ndef add(size):\n    kept.append(b'k' * size)\n")
    train = "import store, time\nprint('ready', flush=True)\nwhile True:\n    store.add(65536)\n    time.sleep(0.02)\n"
    (tmp_path / "train.py").write_text(train)
    job = start(sys.executable, tmp_path / "train.py", env={"PYTHONPATH": str(target)})
    report = inspect(job.pid, 6, *["--own-code", target] * is_own)
    assert site(report["findings"][0]) == (("store.py", 3) if is_own else ("train.py", 4)), outline(report)
