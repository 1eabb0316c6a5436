"""`cargo xtask gpu`: each kind of GPU finding, from PyTorch's real CUDA allocator and the real driver."""

import json
import subprocess
import sys

import pytest
from harness import MIB, TESTS, assert_rate, eventually, finding_at, inspect, leakwatch, marked, on_gpu, outline, site

JOBS, RUNTIME_USER = TESTS / "gpu/cuda_jobs.py", TESTS / "gpu/runtime_user.cu"


def inspect_gpu(job):
    return on_gpu(inspect(job.pid, 20))


def run_to_its_end(folder, *arguments):
    leakwatch("run", "--format", "json", "-o", folder / "report", "--", sys.executable, JOBS, *arguments)
    return json.loads((folder / "report").read_text())["gpu"]


def test_healthy_training_is_steady(start):
    gpu = inspect_gpu(start(sys.executable, JOBS, "healthy"))
    assert (gpu["verdict"], gpu["findings"]) == ("steady", []), outline(gpu)


@pytest.mark.parametrize(
    "fault, settings", [("outputs", ""), ("outputs", "expandable_segments:True"), ("graphs", ""), ("gradients", "")]
)
def test_the_line_that_keeps_tensors(start, fault, settings):
    gpu = inspect_gpu(start(sys.executable, JOBS, fault, env={"PYTORCH_CUDA_ALLOC_CONF": settings}))
    [finding] = gpu["findings"]
    assert (finding["kind"], finding["block_bytes"]) == ("tensors", 4 * MIB), outline(gpu)
    assert site(gpu["answer"]["kept_at"]) == marked(JOBS, fault)
    assert_rate(gpu, marked(JOBS, "batch" if fault == "graphs" else fault), 40 * MIB, tolerance=0.2)
    assert finding.get("backward_node") == ("AddmmBackward0" if fault == "gradients" else None)


def test_a_steps_activations_are_no_holder(start):
    gpu = inspect_gpu(start(sys.executable, JOBS, "transformer"))
    assert [holder["path"] for holder in gpu["holders"]] == ["__main__.kept"]
    assert site(gpu["answer"]["allocated_at"]) == marked(JOBS, "transformer")


def test_the_allocator_that_leaves_caching_to_the_driver(start):
    gpu = inspect_gpu(
        start(sys.executable, JOBS, "outputs", env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    )
    assert [(found["kind"], site(found)) for found in gpu["findings"]] == [("driver", marked(JOBS, "outputs"))]


def test_a_cache_that_fragments(start):
    gpu = inspect_gpu(start(sys.executable, JOBS, "fragments"))
    assert [(found["kind"], site(found)) for found in gpu["findings"]] == [("cache", marked(JOBS, "fragments"))]


def test_tensors_that_are_freed_at_exit_are_not_taken_for_fragmentation(tmp_path):
    gpu = run_to_its_end(tmp_path, "outputs", 200)
    assert [(found["kind"], site(found)) for found in gpu["findings"]] == [("tensors", marked(JOBS, "outputs"))]


def test_an_out_of_memory_error(tmp_path):
    gpu = run_to_its_end(tmp_path, "overflows")
    assert "cache" not in [finding["kind"] for finding in gpu["findings"]]
    error = gpu["out_of_memory"]
    assert (error["cause"], error["requested_bytes"]) == ("live-tensors", 1024 * MIB)
    assert site(error["requested_at"]) == marked(JOBS, "full")
    assert site(gpu["peak"]["findings"][0]) == marked(JOBS, "logits")


def test_the_allocators_of_the_cuda_runtime(start, tmp_path):
    subprocess.run(["nvcc", "-O1", "-g", RUNTIME_USER, "-o", tmp_path / "runtime_user"], check=True)
    report = inspect(start(tmp_path / "runtime_user").pid, 20)
    for findings, kind, rates in [
        (on_gpu(report), "driver", {"plain": 64, "pitched": 48, "async": 32}),
        (report, "pinned", {"pinned": 16, "registered": 8}),
    ]:
        for mark, mib in rates.items():
            assert_rate(findings, marked(RUNTIME_USER, mark), mib * MIB, tolerance=0.2)
            assert finding_at(findings, marked(RUNTIME_USER, mark))["kind"] == kind


def test_the_daemon_suspects_a_leak_from_nvml_and_finds_its_line(start, daemon):
    watcher = daemon("--pid", start(sys.executable, JOBS, "outputs").pid, "--suspect-after", 30)
    [line] = eventually(lambda: watcher.series("site_growth_bytes_per_second", kind="tensors"), 60)
    assert line.labels["site"].endswith("{}:{}".format(*marked(JOBS, "outputs")))
    eventually(lambda: watcher.value("job_gpu_leak_suspected"), 60)
    assert watcher.value("job_gpu_growth_bytes_per_second") == pytest.approx(40 * MIB, rel=0.15)
