"""`leakwatch explain`: what a job holds now."""

import argparse
import json
import os
import shutil
import signal
import sys
import sysconfig

import pytest
from cases import score_explain
from harness import (
    CASES,
    INTERPRETERS,
    LEAKWATCH,
    MIB,
    NO_DAEMON,
    PROGRAMS,
    eventually,
    gap_codes,
    in_cgroup,
    leakwatch,
)
from playwright.sync_api import sync_playwright
from test_gpu import Nvml

HOLDINGS = PROGRAMS / "holdings.py"
TORCH_PYTHON = os.environ.get("LEAKWATCH_TORCH_PYTHON", sys.executable)


def explain(pid, *arguments, socket=NO_DAEMON, **options):
    done = leakwatch("explain", pid, "--format", "json", "--socket", socket, *arguments, **options)
    assert done.returncode == 0, done.stderr
    held = json.loads(done.stdout)
    assert sum(held["parts"].values()) == held["memory_bytes"]
    return held


def counted(job):
    return json.loads(job.stdout.readline())


def mib_at(held, path):
    return sum(owner["retained_bytes"] for owner in held["owners"] if owner["path"] == path) / MIB


@pytest.mark.parametrize(
    "name",
    [*(pytest.param(n, marks=pytest.mark.torch) for n in ["cuda_tensors", "long_running_trainer"]), "data_service"],
)
def test_case(name):
    args = argparse.Namespace(leakwatch=LEAKWATCH, python=TORCH_PYTHON, uid=None)
    assert score_explain.judge(CASES / f"explain/{name}.py", args) == []


def test_a_low_pointer_is_not_taken_for_the_size_of_a_block(start):
    """Debian's Python is loaded at 4 MiB, and its heap follows. The tests' own lies high."""
    program = "import torch, torch._dynamo; print('ready', flush=True); input()"
    packages = {"PYTHONPATH": sysconfig.get_path("purelib")}
    low, high = (explain(start(INTERPRETERS[name], "-c", program, env=packages).pid) for name in ["debian", "own"])
    assert low["parts"]["python-objects"] == pytest.approx(high["parts"]["python-objects"], abs=8 * MIB)


@pytest.mark.parametrize("model", [pytest.param("own_model", marks=pytest.mark.torch), "hugging_face"])
def test_a_model_is_summed_up_as_torch_counts_it(start, model):
    job = start(TORCH_PYTHON, HOLDINGS, model)
    expected, held = counted(job), explain(job.pid)
    assert {role: held["model"][role]["host_bytes"] for role in expected} == pytest.approx(expected, rel=0.02)
    assert held["model"]["activations"]["host_bytes"] >= 16 * MIB
    [weights] = [owner for owner in held["owners"] if owner["path"].endswith(": model") and owner["shared_with"]]
    assert weights["retained_bytes"] == pytest.approx(expected["parameters"] + expected["gradients"], rel=0.05)
    assert any("optimizer" in path for path in weights["shared_with"]), weights["shared_with"]
    loss = next(owner for owner in held["owners"] if owner["path"] == "train: loss")
    assert ".detach()" in loss["advice"] and held["gaps"] == []


@pytest.mark.torch
def test_each_dtype_is_named_and_an_unknown_layout_is_a_gap(start):
    job = start(TORCH_PYTHON, HOLDINGS, "dtypes")
    expected, held = counted(job)["dtypes"], explain(job.pid)
    [typed] = [owner["tensors"] for owner in held["owners"] if owner["path"] == "dtypes: typed"]
    assert {group["dtype"] for group in typed} == set(expected)
    assert {tuple(group["shape"]) for group in typed} == {(2, 1, 1, 1, 1, MIB // 4)}
    assert gap_codes(held) == {"unknown-tensor-layout"}


def test_what_nvml_has_beyond_the_tensors_is_a_number(start, build, tmp_path):
    for name in ["cuda_tensors.py", "truth.py"]:
        shutil.copy(CASES / "explain" / name, tmp_path)
    job, nvml = start(sys.executable, tmp_path / "cuda_tensors.py"), Nvml(build, tmp_path)
    nvml.set("gpu 0 80000", f"compute 0 {job.pid} 15000")
    gpu = explain(job.pid, *nvml.flags, env=nvml.env)["gpu"]
    assert {name: bytes / MIB for name, bytes in gpu.items()} == {
        "tensor_bytes": 13524,
        "used_bytes": 15000,
        "other_bytes": 1476,
    }
    assert "nvml-unavailable" in gap_codes(explain(job.pid, "--nvml-library", "none"))


@pytest.mark.parametrize("version", INTERPRETERS)
def test_garbage_and_joint_owners_but_no_data(start, version):
    job = start(INTERPRETERS[version], HOLDINGS, "plain")
    held = explain(job.pid)
    assert (mib_at(held, "plain: by_user"), mib_at(held, "<garbage>")) == pytest.approx((30, 20), rel=0.02)
    assert held["parts"]["python-garbage"] / MIB == pytest.approx(20, rel=0.05)
    assert "collector is off" in held["advice"]["python-garbage"]
    [rows] = [owner for owner in held["owners"] if owner["shared_with"] and owner["retained_bytes"] > 15 * MIB]
    assert {rows["path"], *rows["shared_with"]} == {"plain: records", "plain: recent"}
    assert held["parts"]["native"] + held["parts"]["unknown"] < 6 * MIB, held["parts"]
    assert f"secret{job.pid}" not in json.dumps(held) and "secretsecret" not in json.dumps(held)


def test_pages_that_forks_share_count_once(start):
    job = start(sys.executable, HOLDINGS, "forks")
    held = explain(job.pid)
    assert 190 < held["memory_bytes"] / MIB < 215 and held["parts"]["unknown"] < 8 * MIB, held["parts"]
    assert (mib_at(held, "forks: table"), mib_at(held, "forks: batch")) == pytest.approx((100, 90), rel=0.02)
    assert len({owner["pid"] for owner in held["owners"]}) == 4


def test_a_program_that_is_not_python_gets_parts_and_blocks(start, build):
    held = explain(start(build("blocks.c")).pid)
    parts = {name: round(bytes / MIB) for name, bytes in held["parts"].items() if bytes > MIB}
    assert parts == pytest.approx({"native": 16 + 40, "allocator-free": 16, "stacks": 4}, abs=1)
    assert [(blocks["block_bytes"], blocks["count"]) for blocks in held["malloc_blocks"][:2]] == [
        (4 * MIB, 10),
        (8192, 2048),
    ]
    assert held["owners"] == [] and "malloc_trim" in held["advice"]["allocator-free"]


def test_a_heap_that_changes_or_is_corrupt_is_survived(start, build):
    changing = start(sys.executable, HOLDINGS, "churn")
    for _ in range(10):
        assert explain(changing.pid)["python_objects"] > 5000
    corrupt = start(build("corrupt_heap.c"))
    eventually(lambda: explain(corrupt.pid)["parts"]["unknown"] > 4 * MIB)
    assert (changing.poll(), corrupt.poll()) == (None, None)


def test_past_its_limit_it_samples_and_says_so(start):
    job = start(sys.executable, HOLDINGS, "many")
    expected, held = counted(job)["bytes"], explain(job.pid)
    assert mib_at(held, "many: floats") * MIB == pytest.approx(expected, rel=0.1) and "objects-sampled" in gap_codes(
        held
    )


@pytest.mark.busy
def test_the_text_fits_a_screen_and_the_page_opens(start, tmp_path):
    job = start(sys.executable, HOLDINGS, "plain")
    text = leakwatch("explain", job.pid, "--socket", NO_DAEMON).stdout
    assert len(text.splitlines()) <= 24 and "plain: by_user" in text and "\x1b" not in text, text
    assert leakwatch("explain", job.pid, "--format", "pprof").returncode == 2
    leakwatch("explain", job.pid, "--format", "html", "-o", tmp_path / "held.html", "--socket", NO_DAEMON)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((tmp_path / "held.html").as_uri())
        assert "<img src=x>" in page.inner_text(".treemap") and page.locator("img").count() == 0
        large, small = (page.locator(".tile", has_text=name).bounding_box() for name in ["by_user", "<garbage>"])
        assert large["width"] * large["height"] / (small["width"] * small["height"]) == pytest.approx(1.5, rel=0.05)
        inside = page.get_by_text("in plain: by_user[*]")
        assert not inside.is_visible()
        page.locator(".tile", has_text="by_user").click()
        inside.wait_for()


def test_the_daemon_looks_at_a_job_near_its_limit_and_when_asked(start, daemon, memory_cgroup):
    limited = memory_cgroup(170 * MIB)
    watcher = daemon("--cgroup", limited)
    job = start(*in_cgroup(limited), sys.executable, HOLDINGS, "near_its_limit")
    eventually(lambda: watcher.value("job_memory_bytes"))
    assert explain(job.pid, socket=watcher.socket)["owners"][0]["path"] == "near_its_limit: table"
    eventually(lambda: "Near its limit" in leakwatch("inspect", job.pid, "--socket", watcher.socket).stdout, 60)
    job.send_signal(signal.SIGKILL)
    [saved] = eventually(watcher.reports)
    report = json.loads(leakwatch("reports", saved["id"], "--format", "json", "--socket", watcher.socket).stdout)
    assert mib_at(report["holdings"], "near_its_limit: table") == pytest.approx(150, rel=0.02)
