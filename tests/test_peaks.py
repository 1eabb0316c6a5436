"""The flight recorder: what made the peak, and what the job died of."""

import argparse
import json
import subprocess
import sys
import time

import pytest
from cases import score_peaks
from harness import (
    CASES,
    LEAKWATCH,
    MIB,
    PROGRAMS,
    eventually,
    gap_codes,
    in_cgroup,
    inspect,
    leakwatch,
    marked,
    site,
)
from test_gpu import Nvml

SPIKES = PROGRAMS / "spikes.py"
# A spike needs three level seconds before it.
LEVEL = 7


def at(mark):
    return marked("spikes.py", mark)


def mib_by_site(peak):
    return {site(finding): finding["bytes"] / MIB for finding in peak["findings"] if finding["bytes"] > 60 * MIB}


def go(job):
    print(file=job.stdin, flush=True)


def saved(watcher, *flags, name="python"):
    [row] = eventually(lambda: [row for row in watcher.reports() if row["ended"] and row["name"].startswith(name)])
    done = leakwatch("reports", row["id"], "--socket", watcher.socket, *(flags or ["--format", "json"]))
    return done.stdout if flags else json.loads(done.stdout)


@pytest.fixture
def spike(start, daemon):
    """Runs a shape to its end under a daemon, and returns the daemon."""

    def run(shape, prefix=(), **options):
        job = start(*prefix, sys.executable, SPIKES, shape)
        watcher = daemon("--pid", job.pid, **options)
        time.sleep(LEVEL)
        go(job)
        job.wait()
        return watcher

    return run


@pytest.mark.parametrize("name, mib", json.loads((CASES / "peaks/mib.json").read_text()).items())
def test_case_under_run(name, mib):
    args = argparse.Namespace(leakwatch=LEAKWATCH, python=sys.executable, run=True)
    assert score_peaks.judge(CASES / "peaks" / name, mib, args) == "ok"


def test_what_was_freed_on_the_way_is_left_out_in_every_view(spike):
    watcher = spike("pipeline")
    report = saved(watcher)
    peak = report["peak"]
    assert mib_by_site(peak) == pytest.approx({at("joined"): 600, at("parsed"): 300, at("small"): 150}, abs=60)
    assert peak["is_spike"] and peak["bytes"] / MIB == pytest.approx(1115, abs=50) and report["death"] is None
    assert max(point["bytes"]["anonymous"] for point in report["timeline"]) == pytest.approx(peak["bytes"], abs=MIB)
    assert "@joined" in peak["findings"][0]["source"] and peak["findings"][0]["confirmed"]
    assert f"spikes.py:{at('joined')[1]}" in saved(watcher, "--format", "folded", "--peak")
    assert "It peaked at 1.1 GiB" in saved(watcher, "--format", "text")
    assert 'circle class="peak"' in saved(watcher, "--format", "html")


@pytest.mark.parametrize(
    "shape, expected",
    [
        ("among_temporaries", {"output": 600}),
        ("among_empty_mappings", {"populated": 600}),
        ("workers", {"worker": 600, "thread": 300}),
        ("huge_pages", {"read": 900}),
    ],
)
def test_the_lines_that_built_it(spike, shape, expected):
    found = mib_by_site(saved(spike(shape))["peak"])
    assert found == pytest.approx({at(mark): mib for mark, mib in expected.items()}, rel=0.25)


def test_without_the_recorder_no_line_is_guessed(start, daemon):
    job = start(sys.executable, SPIKES, "holding", 400)
    watcher = daemon("--pid", job.pid, env={"LEAKWATCH_DISABLE": "flight-recorder"})
    time.sleep(LEVEL)
    go(job)
    eventually(lambda: (watcher.value("job_peak_memory_bytes") or 0) > 460 * MIB)
    report = inspect(job.pid, None, socket=watcher.socket)
    assert report["peak"]["findings"] == [] and {"peak-not-explained", "probe-failed"} <= gap_codes(report)


@pytest.mark.parametrize(
    "shape, mark, cause", [("until_killed", "everything", "oom-kill"), ("scheduler", "nearly", "killed-at-limit")]
)
def test_the_first_sentence_says_why_it_died(spike, memory_cgroup, shape, mark, cause):
    watcher = spike(shape, in_cgroup(memory_cgroup(520 * MIB)))
    report = saved(watcher)
    assert (report["death"]["cause"], report["death"]["culprit"]) == (cause, None)
    assert site(report["peak"]["findings"][0]) == at(mark) and 0.88 < report["peak"]["limit"]["ratio"] < 1.02
    sentence = " ".join(saved(watcher, "--format", "text").split())
    assert sentence.startswith(report["death"]["explanation"])
    assert "cgroup's limit of 520 MiB" in sentence and f"spikes.py:{at(mark)[1]}." in report["death"]["explanation"]


def test_the_victim_is_told_which_job_filled_the_memory(start, daemon, memory_cgroup):
    first = memory_cgroup(900 * MIB, "victim")
    (second := first.with_name("culprit")).mkdir()
    victim = start(*in_cgroup(first), sys.executable, SPIKES, "holding", 500)
    culprit = start(*in_cgroup(second), sys.executable, SPIKES, "holding", 400)
    go(victim)
    victim.stdout.readline()
    watcher = daemon("--cgroup", first.parent)
    eventually(lambda: len(watcher.series("job_peak_limit_ratio")) == 2)
    assert max(series.value for series in watcher.series("job_peak_limit_ratio")) == pytest.approx(0.63, abs=0.02)
    watcher.assert_promtool_accepts()
    go(culprit)
    victim.wait()
    death = saved(watcher)["death"]
    assert f"-{culprit.pid}-" in death["culprit"]["job_id"] and death["culprit"]["job_id"] in death["explanation"]


def test_run_tells_of_a_full_dev_shm_and_its_recording_replays(tmp_path):
    script = f"mount -t tmpfs -o size=200m none /dev/shm && sleep 1 && exec {sys.executable} {SPIKES} shared"
    command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script]
    flags = ["--record", tmp_path / "recording", "--format", "json", "-o", tmp_path / "report"]
    with subprocess.Popen([LEAKWATCH, "run", *flags, "--", *command], stdin=subprocess.PIPE, text=True) as job:
        time.sleep(LEVEL)
        go(job)
    report = json.loads((tmp_path / "report").read_text())
    first = report["peak"]["findings"][0]
    assert (report["death"]["cause"], first["kind"], site(first)) == (
        "shared-memory-full",
        "shared-memory",
        at("segment"),
    )
    assert json.loads(leakwatch("replay", tmp_path / "recording", "--format", "json").stdout) == report
    assert leakwatch("replay", tmp_path / "recording").stdout.startswith("It died of SIGBUS because /dev/shm (200 MiB)")


def test_a_job_that_only_starts_and_ends_leaves_no_report(start, daemon):
    shell = start("sh", "-c", f"echo ready; read _; echo | {sys.executable} {SPIKES} pipeline; echo done; sleep 60")
    watcher = daemon("--pid", shell.pid)
    go(shell)
    assert [shell.stdout.readline(), shell.stdout.readline()] == ["ready\n", "done\n"]
    time.sleep(3)
    assert watcher.reports() == []


@pytest.mark.parametrize("mode, cause", [("overflows", "live-tensors"), ("splinters", "fragmentation")])
def test_the_gpus_peak_and_its_out_of_memory_error(tmp_path, mode, cause):
    flags = ["--budget", "50%", "--format", "json", "-o", tmp_path / "report"]
    leakwatch("run", *flags, "--", sys.executable, PROGRAMS / "torch_allocator.py", mode, 8)
    report = json.loads((tmp_path / "report").read_text())
    error, peak = report["gpu"]["out_of_memory"], report["gpu"]["peak"]
    assert (error["cause"], error["requested_bytes"], error["device"]) == (cause, 512 * MIB, 1)
    assert site(error["requested_at"]) == marked("torch_allocator.py", "full")
    assert mib_by_site(peak)[marked("torch_allocator.py", "logits")] == pytest.approx(800, rel=0.05)
    assert (peak["bytes"], report["death"]["cause"]) == ((800 + 4 * 32 + 20) * MIB, "gpu-out-of-memory")


def test_the_daemon_hears_of_an_out_of_memory_error_of_a_job_that_never_grew(start, daemon, build, tmp_path):
    job, nvml = start(sys.executable, PROGRAMS / "torch_allocator.py", "overflows", 8, 120), Nvml(build, tmp_path)
    nvml.set("gpu 0 80000", f"compute 0 {job.pid} 15000")
    watcher = daemon("--pid", job.pid, *nvml.flags, env=nvml.env)
    job.wait()
    report = saved(watcher)
    assert site(report["gpu"]["out_of_memory"]["requested_at"]) == marked("torch_allocator.py", "full")
    assert report["death"]["cause"] == "gpu-out-of-memory" and report["gpu"]["peak"]["bytes"] == 15000 * MIB
