"""`cargo xtask gpu`: a real CUDA leak, with the report's figures beside nvidia-smi's and PyTorch's own."""

import json
import shutil
import subprocess
import sys
import time

import pytest
from harness import MIB, NO_DAEMON, TESTS, assert_rate, finding_at, inspect, leakwatch, marked, on_gpu, site

PROGRAM = TESTS / "gpu/cuda_leak.py"


def torch_totals(job):
    print(file=job.stdin, flush=True)
    return [*map(int, job.stdout.readline().split()), time.monotonic()]


def test_a_real_cuda_leak(start):
    assert shutil.which("nvidia-smi"), "this test needs a host with an NVIDIA GPU and its driver"
    job = start(sys.executable, PROGRAM)
    first, _, began = torch_totals(job)
    report = inspect(job.pid, 20)
    allocated, reserved, ended = torch_totals(job)
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = dict(map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    gpu, rate = on_gpu(report), (allocated - first) / (ended - began)
    print(f"leakwatch: {gpu['bytes']}, {gpu['growth_bytes_per_second']} B/s; gaps: {report['gaps']}")
    print(f"torch: {allocated} allocated, {reserved} reserved, {rate:.0f} B/s; nvidia-smi, in MiB by pid: {listed}")

    kept = marked(PROGRAM, "kept")
    assert_rate(gpu, kept, rate, tolerance=0.2)
    assert (finding_at(gpu, kept)["kind"], finding_at(gpu, kept)["block_bytes"]) == ("tensors", 4 * MIB)
    # The job goes on while the report is written.
    expected = {"allocated": allocated, "reserved": reserved, "used": listed[job.pid] * MIB}
    assert gpu["bytes"] == pytest.approx(expected, abs=5 * rate)
    assert finding_at(report, marked(PROGRAM, "pinned"))["kind"] == "pinned"
    answer = report["answer"]
    assert (answer["holder"], site(answer["kept_at"]), site(answer["allocated_at"])) == ("__main__.outputs", kept, kept)

    held = json.loads(leakwatch("explain", job.pid, "--format", "json", "--socket", NO_DAEMON).stdout)
    owner = held["owners"][0]
    assert (owner["path"], owner["gpu_bytes"]) == ("__main__.outputs", owner["items"] * 4 * MIB)
    assert all(other["retained_bytes"] < 10 * MIB for other in held["owners"] if other["path"].startswith("torch."))
