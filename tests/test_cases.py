"""The programs in cases/, judged by cases/score.py, and what their reports must say besides."""

import argparse
import json
import subprocess
import sys
import time

import pytest
from cases import score
from harness import CASES, LEAKWATCH, MIB, SHAPES, TESTS, functions, inspect, leakwatch, outline

ALL = {case["file"].split(".")[0]: case for case in json.loads((CASES / "cases.json").read_text())}


# One of each way to grow runs live. All are judged on their recordings, here and by `cargo test`.
LIVE = """tree_hidden_list total_loss cow_dataloader shm_kept_batches glibc_fragmentation threads_never_joined
python_small_objects cext_missing_free raw_mmap_deferred workers_never_closed shm_never_unlinked leak_behind_queue
lazy_replay_buffer spawned_pool_cache healthy_steady_training healthy_mmap_dataset""".split()


def judged(name, fixed):
    case, source = ALL[name], CASES / ALL[name]["file"]
    args = argparse.Namespace(
        leakwatch=LEAKWATCH, python=sys.executable, seconds=20, fixed=fixed, holders=True, keepers=True
    )
    with score.running(source, args) as (job, _):
        before, start = score.settled_bytes(job.pid), time.monotonic()
        report = inspect(job.pid, args.seconds)
        assert job.poll() is None, "the watched program ended"
        rate = (score.settled_bytes(job.pid) - before) / (time.monotonic() - start)
    rate = case["mib_per_second"] * MIB if "mib_per_second" in case else rate
    assert not list(score.faults(case, source, report, rate, args)), outline(report)


def first(report):
    return report["findings"][0]


def has_frame(report, text):
    return any(text in name for f in report["findings"] for stack in f["stacks"] for name in functions(stack))


def keeps_graph(report):
    return first(report)["origin"] == "autograd-graph" and ".detach()" in first(report)["advice"]


def fragments(report):
    heap = first(report)["heap"]
    return (
        heap["live_bytes_per_second"] < heap["resident_bytes_per_second"] / 4
        and first(report)["pinned_by"]["line"] is not None
        and "MALLOC_MMAP_THRESHOLD_" in first(report)["advice"]
    )


def near(value, expected):
    return value == pytest.approx(expected, rel=0.25)


DIAGNOSES = {
    "weight_snapshots": lambda r: has_frame(r, "c10::alloc_cpu") and first(r)["origin"] in ("tensor-storage", None),
    "tree_hidden_list": lambda r: has_frame(r, "torch::autograd::") and keeps_graph(r),
    "total_loss": lambda r: keeps_graph(r) and ".item()" in r["answer"]["fix"],
    "loss_list": lambda r: first(r)["kind"] == "fragmentation" or keeps_graph(r),
    "detached_outputs": fragments,
    "glibc_fragmentation": lambda r: fragments(r) and first(r)["pinned_by"]["function"] == "embed",
    "cow_dataloader": lambda r: len(set(first(r)["pids"]) - {r["pid"]}) == 2,
    "shm_kept_batches": lambda r: (
        near(first(r)["shared"]["descriptors"], 160) and r["pid"] in first(r)["shared"]["holder_pids"]
    ),
    "shm_never_unlinked": lambda r: (
        near(first(r)["shared"]["orphaned"], 160) and first(r)["shared"]["creator"]["function"] == "handle"
    ),
    "threads_never_joined": lambda r: near(first(r)["started_per_second"], 5) and "start()" in first(r)["source"],
    "workers_never_closed": lambda r: near(first(r)["started_per_second"], 1) and "start()" in first(r)["source"],
    "cext_missing_free": lambda r: (
        (first(r)["origin"], first(r)["block_bytes"]) == ("c-extension", 65536)
        and near(first(r)["blocks_per_second"], 64)
    ),
    "growing_concat": lambda r: "getting larger" in first(r)["title"],
    "pandas_history": lambda r: first(r)["origin"] == "numpy",
    "healthy_steady_training": lambda r: r["reason"] in ("flat", "released-each-cycle"),
    "healthy_cache_plateau": lambda r: r["reason"] in ("levelled-off", "flat"),
    "healthy_sawtooth": lambda r: r["reason"] == "released-each-cycle",
    "healthy_mmap_dataset": lambda r: r["reason"] == "page-cache",
    "healthy_reserved_only": lambda r: r["reason"] == "only-reserved",
}


@pytest.mark.parametrize("name", DIAGNOSES)
def test_diagnosis_of_a_recording(name):
    report = json.loads(leakwatch("replay", TESTS / f"recordings/{name}.rec", "--format", "json").stdout)
    assert DIAGNOSES[name](report), f"{report['reason']} {report['answer']} {outline(report)}"


@pytest.mark.parametrize("name", LIVE)
def test_case(name):
    judged(name, fixed=False)


@pytest.mark.parametrize("name", ["tree_hidden_list", "cow_dataloader", "shm_kept_batches", "glibc_fragmentation"])
def test_mended_case_does_not_grow(name):
    judged(name, fixed=True)


def test_a_user_without_root_replays_the_same_report(start, tmp_path):
    job = start(sys.executable, SHAPES, "workers", 2)
    live = inspect(job.pid, 8, "--record", tmp_path / "run.rec")
    with open(LEAKWATCH, "rb") as binary, open(tmp_path / "run.rec", "rb") as recording:
        (tmp_path / "run.rec").chmod(0o644)
        files = [binary.fileno(), recording.fileno()]
        command = [f"/proc/self/fd/{files[0]}", "replay", f"/proc/self/fd/{files[1]}", "--format", "json"]
        replayed = subprocess.check_output(command, user=65534, pass_fds=files)
    assert live["answer"]["kept_at"] and json.loads(replayed) == live
