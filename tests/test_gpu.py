"""GPU memory without a GPU: the real nvml-wrapper and the real libc10.so, and stand-ins for the driver."""

import os
import sys
from pathlib import Path

import pytest
from harness import (
    MIB,
    NO_DAEMON,
    PROGRAMS,
    SHAPES,
    assert_rate,
    build_driver_user,
    eventually,
    finding_at,
    functions,
    gap_codes,
    inspect,
    leakwatch,
    marked,
    nvidia_headers,
    on_gpu,
    rate_at,
    site,
)

ALLOCATOR = PROGRAMS / "torch_allocator.py"


class Nvml:
    def __init__(self, build, folder, newest=3, defines=()):
        self.file, self.log = folder / "gpus", folder / "nvml.log"
        self.env = {"STAND_IN_STATE": str(self.file), "STAND_IN_LOG": str(self.log)}
        flags = ["-shared", "-fPIC", f"-DNEWEST={newest}", *defines, nvidia_headers("nvml.h")]
        self.flags = ["--nvml-library", build("nvml_stand_in.c", *flags)]
        self.log.touch()

    def calls(self):
        return self.log.read_text().split()

    def set(self, *lines):
        self.file.with_suffix(".new").write_text("\n".join(lines))
        os.replace(self.file.with_suffix(".new"), self.file)


@pytest.fixture
def nvml(build, tmp_path):
    return Nvml(build, tmp_path)


def by_gpu(watcher, name, **labels):
    return {series.labels["gpu"]: series.value / MIB for series in watcher.series(name, **labels)}


@pytest.mark.parametrize("newest", [3, 2, 1])
def test_every_list_of_processes_on_several_gpus_and_mig(start, build, daemon, tmp_path, newest):
    pid, nvml = start(sys.executable, SHAPES, "idle").pid, Nvml(build, tmp_path, newest)
    nvml.set(
        *(f"gpu {device} 8000" for device in [0, 1, 2, 3, 4, 50, 52]),
        *[f"compute 0 {pid} 100", f"graphics 0 {pid} 100", "compute 0 4194303 7", f"graphics 1 {pid} 200"],
        *[f"mps 2 {pid} 300", f"compute 3 {pid} -1", f"compute 52 {pid} 400"],
    )
    watcher = daemon("--pid", pid, *nvml.flags, env=nvml.env)
    used = eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes", pid=pid))
    assert used == {"0": 100, "1": 200, "2": 300, "4:2": 400}, "an unavailable figure has no series"
    assert by_gpu(watcher, "gpu_memory_used_bytes") == {"0": 107, "1": 0, "2": 0, "3": 0, "4:0": 0, "4:2": 400}
    assert watcher.value("gpu_memory_capacity_bytes", gpu="4:2", uuid="MIG-52") == 8000 * MIB
    assert watcher.value("gpu_memory_unwatched_bytes", gpu=0) == 7 * MIB
    assert watcher.value("job_gpu_memory_bytes") == 1000 * MIB
    assert "gpu-memory-unavailable" in gap_codes(inspect(pid, None, socket=watcher.socket))
    watcher.assert_promtool_accepts()


@pytest.mark.parametrize("defines", ["-DV3_BYTES=32", "-DV3_BYTES=16", "-DV2_BYTES=32 -DV3_BYTES=32"])
def test_a_driver_that_writes_entries_of_another_size(start, build, daemon, tmp_path, defines):
    pid, nvml = start(sys.executable, SHAPES, "idle").pid, Nvml(build, tmp_path, defines=defines.split())
    nvml.set("gpu 0 8000", "compute 0 4194302 3", "compute 0 4194303 4", f"compute 0 {pid} 100")
    watcher = daemon("--pid", pid, *nvml.flags, env=nvml.env)
    assert eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes", pid=pid)) == {"0": 100}
    assert watcher.value("gpu_memory_unwatched_bytes", gpu=0) == 7 * MIB


def test_nvml_is_held_only_while_a_process_uses_a_gpu(start, daemon, nvml):
    pid = start(sys.executable, SHAPES, "idle").pid
    nvml.set("gpu 0 8000", f"compute 0 {pid} 100")
    watcher = daemon("--pid", pid, *nvml.flags, env=nvml.env)
    eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes") == {"0": 100})
    nvml.set("gpu 0 8000", f"compute 0 {pid} 200")
    eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes") == {"0": 200})
    assert nvml.calls() == ["open"]

    nvml.set("gpu 0 8000")
    eventually(lambda: nvml.calls()[-1] == "close")
    eventually(lambda: by_gpu(watcher, "gpu_memory_used_bytes") == {"0": 0})

    def is_seen_again():
        assert watcher.value("gpu_up") == 1, "the pause between readings is no hang"
        return by_gpu(watcher, "process_gpu_memory_bytes") == {"0": 300}

    nvml.set("gpu 0 8000", f"compute 0 {pid} 300")
    eventually(is_seen_again, 60)
    assert nvml.calls().count("open") == nvml.calls().count("close") + 1


def test_nvml_turned_off_is_a_gap_only_for_a_job_on_a_gpu(start, nvml, tmp_path):
    """The stand-in lies in the loader's path, under its usual name and under that of the setting."""
    nvml.set("gpu 0 8000")
    for name in ["libnvidia-ml.so.1", "none"]:
        (tmp_path / name).symlink_to(nvml.flags[1])
    off, env = ["--nvml-library", "none"], nvml.env | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "NVML is turned off" in leakwatch("doctor", "--socket", NO_DAEMON, *off, env=env).stdout
    assert "NVML" not in str(inspect(start(sys.executable, SHAPES, "idle").pid, 1, *off, env=env)["gaps"])
    assert "turned off" in str(inspect(start(build_driver_user(tmp_path)).pid, 10, *off, env=env)["gaps"])
    assert nvml.calls() == []


def test_a_driver_that_comes_late_loses_a_gpu_and_hangs(start, daemon, nvml):
    pid = start(sys.executable, SHAPES, "steady").pid
    healthy = ["gpu 0 8000", "gpu 1 8000", f"compute 0 {pid} 100", f"compute 1 {pid} 200"]
    nvml.set("unloaded")
    watcher = daemon("--pid", pid, *nvml.flags, env=nvml.env)
    eventually(lambda: "no GPU figures" in watcher.log.read_text())
    assert watcher.value("gpu_up") == 0
    nvml.set(*healthy)
    eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes") == {"0": 100, "1": 200})

    nvml.set(*healthy, "lost 1")
    eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes") == {"0": 100})
    assert (watcher.value("gpu_device_up", gpu=1), by_gpu(watcher, "gpu_memory_used_bytes")) == (0, {"0": 100})
    assert "gpu-lost" in gap_codes(inspect(pid, None, socket=watcher.socket))

    nvml.set(*healthy, "hang")
    report = inspect(pid, 10, socket=watcher.socket)
    assert_rate(report, marked("shapes.py", "steady"), 4 * MIB)
    assert "hangs" in str(report["gaps"])
    assert watcher.value("gpu_up") == 0 and not watcher.series("process_gpu_memory_bytes")
    nvml.set(*healthy)
    eventually(lambda: watcher.value("gpu_up") == 1)


def test_a_daemon_in_a_pid_namespace_translates_the_hosts_pids(start, daemon, nvml, build):
    """The job is pid 2 in there, and the host's pid 2 must not pass for it."""
    nvml.set("gpu 0 8000", "compute 0 2 999")
    inside = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '$0 >/dev/null & exec "$@"']
    watcher = daemon("--pid", 2, *nvml.flags, env=nvml.env, prefix=[*inside, build("mappings.c")])
    eventually(lambda: watcher.series("process_memory_bytes", pid=2))
    eventually(lambda: by_gpu(watcher, "gpu_memory_unwatched_bytes") == {"0": 999})
    assert not watcher.series("job_gpu_memory_bytes")
    pid = watcher.process.pid
    for _ in ["the daemon", "the job"]:
        pid = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]
    nvml.set("gpu 0 8000", "compute 0 2 999", f"compute 0 {pid} 100")
    eventually(lambda: by_gpu(watcher, "process_gpu_memory_bytes", pid=2) == {"0": 100})


def traced_in_part(job):
    """Whether it was, once the report is found right."""
    report = inspect(job.pid, 15)
    gpu, kept = on_gpu(report), marked("torch_allocator.py", "kept")
    assert (gpu["verdict"], site(gpu["findings"][0])) == ("growing", kept)
    assert gpu["growth_bytes_per_second"] == pytest.approx(20 * MIB, rel=0.2)
    assert_rate(gpu, kept, 20 * MIB, tolerance=0.2)
    finding = finding_at(gpu, kept)
    assert (finding["kind"], finding["evidence"], finding["block_bytes"]) == ("tensors", "gpu-allocator", 2 * MIB)
    assert finding["blocks_per_second"] == pytest.approx(10, rel=0.2) and "shapes" in finding["advice"]
    assert rate_at(gpu, marked("torch_allocator.py", "host")) == 0, "calls for the CPU are not the GPU's"
    assert report["overhead"]["estimated_ratio"] < report["overhead"]["budget_ratio"]
    return "gpu-traced-in-part" in gap_codes(report)


def keeping_tensors(start, layers):
    # Its rates are known only if a crowded host lets it keep its pace.
    return start("nice", "-n", -15, sys.executable, ALLOCATOR, "keeps", layers)


def test_the_line_that_keeps_tensors(start):
    assert not traced_in_part(keeping_tensors(start, 20))


def test_the_line_that_keeps_tensors_where_the_budget_pays_for_some_steps_only(start):
    # How many calls are too many depends on what a trap costs on this processor.
    assert any(traced_in_part(keeping_tensors(start, layers)) for layers in [1200, 2400, 4800])


def test_the_allocator_of_an_older_torch(start, build, tmp_path):
    library = build("old_c10_stand_in.cc", "-shared", "-fPIC", "-g0", compiler="c++").rename(tmp_path / "libc10.so")
    report = inspect(start(sys.executable, ALLOCATOR, "keeps", 20, env={"OLD_LIBC10": str(library)}).pid, 8)
    assert report["gpu"], "the allocator's calls were not seen"
    assert finding_at(on_gpu(report), marked("torch_allocator.py", "kept"))["kind"] == "tensors"


def test_a_thread_of_the_autograd_engine_is_blamed_on_the_line_that_waits_for_it(start):
    report = inspect(start(sys.executable, PROGRAMS / "backward_thread.py").pid, 10)
    finding = finding_at(report, marked("backward_thread.py", "waits"))
    assert finding["backward_node"] == "MulBackward0"
    assert any("Engine::reentrant_thread_init" in name for name in functions(finding["stacks"][0]))


def test_a_cache_that_fragments_is_told_from_tensors_that_are_kept(start):
    gpu = on_gpu(inspect(start(sys.executable, ALLOCATOR, "fragments", 20).pid, 8))
    assert [(finding["kind"], site(finding)) for finding in gpu["findings"]] == [
        ("cache", marked("torch_allocator.py", "ragged"))
    ]
    assert_rate(gpu, marked("torch_allocator.py", "ragged"), 50 * MIB, tolerance=0.2)
    assert gpu["bytes"]["reserved"] > 2 * gpu["bytes"]["allocated"]


def test_a_report_states_both_memories(start, nvml):
    pid = start(sys.executable, ALLOCATOR, "healthy", 20).pid
    nvml.set("gpu 0 8000", f"compute 0 {pid} 1000")
    text = leakwatch("inspect", pid, "--for", 8, "--socket", NO_DAEMON, *nvml.flags, env=nvml.env).stdout
    assert "Host memory is flat; GPU memory is flat." in text
    assert "in tensors, 178 MiB reserved by PyTorch, 1000 MiB used according to NVML" in text


def test_driver_allocations_and_pinned_memory(start, tmp_path):
    report = inspect(start(build_driver_user(tmp_path)).pid, 10)
    for findings, kind, rates in [
        (on_gpu(report), "driver", {"plain": 64, "pitched": 48, "async": 32, "created": 16}),
        (report, "pinned", {"pinned": 4, "registered": 2, "on_host": 4, "on_node": 4}),
    ]:
        for mark, mib in rates.items():
            assert_rate(findings, marked("driver_user.c", mark), mib * MIB, tolerance=0.2)
            assert finding_at(findings, marked("driver_user.c", mark))["kind"] == kind
    assert len(report["gpu"]["findings"]) == 4, "what is freed, what lies on the host and a failed call are no growth"
    assert rate_at(report, marked("driver_user.c", "borrowed")) < MIB, "a handle goes once released and unmapped"


def test_the_daemon_suspects_a_gpu_leak_and_saves_its_line(start, daemon, nvml):
    job = start(sys.executable, ALLOCATOR, "keeps", 20)
    nvml.set("gpu 0 80000", "gpu 1 9000", f"compute 0 {job.pid} 500", f"compute 1 {job.pid} 1000 20")
    watcher = daemon("--pid", job.pid, "--suspect-after", 30, *nvml.flags, env=nvml.env)
    [line] = eventually(lambda: watcher.series("site_growth_bytes_per_second", kind="tensors"), 60)
    assert line.labels["site"].endswith("{}:{}".format(*marked("torch_allocator.py", "kept")))
    eventually(lambda: watcher.value("job_gpu_leak_suspected"), 60)
    assert watcher.value("job_gpu_growth_bytes_per_second") == pytest.approx(20 * MIB, rel=0.15)
    free = 9000 * MIB - watcher.value("gpu_memory_used_bytes", gpu=1)
    assert watcher.value("job_gpu_seconds_to_limit") == pytest.approx(free / (20 * MIB), rel=0.15)
    assert watcher.value("job_leak_suspected") == 0
    job.kill()
    eventually(lambda: watcher.reports()[0]["ended"])
    text = leakwatch("reports", 1, "--socket", watcher.socket).stdout
    assert text.startswith("GROWING on the GPU") and "# @kept" in text and "killed by SIGKILL" in text


def test_suspects_without_findings_have_saved_reports(start, daemon, nvml):
    """Six are sampled to no avail, and the seventh waits for its turn."""
    pids = [start(sys.executable, SHAPES, "idle").pid for _ in range(7)]
    nvml.set("gpu 0 80000", *(f"compute 0 {pid} 1000 20" for pid in pids))
    scope = [word for pid in pids for word in ["--pid", pid]]
    watcher = daemon(*scope, "--suspect-after", 15, *nvml.flags, env=nvml.env)
    eventually(lambda: sum(series.value for series in watcher.series("job_gpu_leak_suspected")) == 7, 60)
    eventually(lambda: {report["pid"] for report in watcher.reports() if report["leak_suspected"]} == set(pids), 40)
