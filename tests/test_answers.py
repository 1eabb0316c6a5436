"""The answer that leads a report: what keeps the memory, and at which line."""

import json
import signal
import sys
import threading

import pytest
from harness import (
    INTERPRETERS,
    MIB,
    NO_DAEMON,
    PROGRAMS,
    SHAPES,
    STEADY,
    eventually,
    gap_codes,
    inspect,
    leakwatch,
    marked,
    outline,
    site,
)

KEEPERS = PROGRAMS / "keepers.py"


def line(mark):
    return marked("keepers.py", mark)


def keeping_lines(report):
    return {holder["path"]: [site(place) for place in holder["kept_at"]] for holder in report["holders"]}


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.14"])
def test_lists_dicts_sets_and_deques(start, version):
    report = inspect(start(INTERPRETERS[version], KEEPERS, "containers").pid, 12)
    expected = {f"containers: {name}": [line(name)] for name in ["listed", "keyed", "members", "queued"]}
    assert keeping_lines(report) == expected, report["gaps"]


def test_a_queues_consumer_is_not_its_keeper(start):
    report = inspect(start(sys.executable, KEEPERS, "slow_consumer").pid, 10)
    assert list(keeping_lines(report).values()) == [[line("put")]], report["gaps"]


def test_the_kernel_switches_off_a_watchpoint_on_a_hot_list(start):
    report = inspect(start(sys.executable, KEEPERS, "hot").pid, 8)
    assert site(report["answer"]["kept_at"]) == line("hot"), outline(report)
    assert not {"stacks-lost", "events-lost"} & gap_codes(report)
    assert report["overhead"]["estimated_ratio"] < 0.06


def test_a_job_whose_copying_a_watchpoint_can_slow_gets_its_line_within_the_budget(start):
    report = inspect(start(sys.executable, KEEPERS, "copying").pid, 12)
    assert site(report["answer"]["kept_at"]) == line("copying"), outline(report)
    assert report["overhead"]["estimated_ratio"] < 0.06


def test_a_site_in_a_librarys_model_names_the_function_and_the_module(start):
    job = start(sys.executable, KEEPERS, "in_a_model", env={"MALLOC_MMAP_THRESHOLD_": "262144"})
    first = inspect(job.pid, 8)["findings"][0]
    assert (first["library_function"], first["module_path"]) == (
        "Linear.forward",
        "TransformerEncoder.layers.*.linear1",
    )


@pytest.mark.parametrize(
    "job, allocates",
    [
        ("strings_after_a_temporary", "described"),
        ("arrays_after_a_temporary", "predicted"),
        ("graph_beside_a_temporary", "activation"),
    ],
)
def test_where_no_window_sees_a_payload_the_temporary_before_it_is_not_confirmed(start, job, allocates):
    report = inspect(start(sys.executable, KEEPERS, job).pid, 12, env={"LEAKWATCH_DISABLE": "uprobes"})
    assert site(report["answer"]["kept_at"]) == line(job), outline(report)
    first, allocated_at = report["findings"][0], report["answer"]["allocated_at"]
    assert not first["confirmed"] or site(first) == line(allocates), outline(report)
    assert not allocated_at or site(allocated_at) == line(allocates), outline(report)


def test_every_view_leads_with_the_users_call_into_a_library(start, daemon):
    job = start(sys.executable, KEEPERS, "through_a_library")
    watcher, kept_at = daemon("--pid", job.pid), "{}:{}".format(*line("cached"))
    [answer] = eventually(lambda: [a for a in watcher.series("job_answer_info") if a.labels["kept_at"]], 110)
    assert answer.labels["kept_at"].endswith(kept_at) and "cached" in answer.labels["holder"]
    assert kept_at in leakwatch("top", "--socket", watcher.socket).stdout
    head = "\n".join(leakwatch("inspect", job.pid, "--socket", watcher.socket).stdout.splitlines()[:12])
    assert kept_at in head and "# @cached" in head and "maxsize" in head, head
    assert kept_at in leakwatch("inspect", job.pid, "--format", "html", "--socket", watcher.socket).stdout
    watcher.assert_promtool_accepts()


def test_without_a_debug_register_the_holder_comes_with_a_gap(start):
    without = {"LEAKWATCH_DISABLE": "watchpoints"}
    report = inspect(start(sys.executable, KEEPERS, "through_a_library").pid, 8, env=without)
    assert list(keeping_lines(report).values()) == [[]] and "no-watchpoints" in gap_codes(report)
    assert "limited watchpoints" in " ".join(leakwatch("doctor", "--socket", NO_DAEMON, env=without).stdout.split())


def test_inspect_waits_for_a_holder_that_grows_once_an_epoch(start):
    report = inspect(start(sys.executable, KEEPERS, "once_an_epoch").pid, None)
    assert site(report["answer"]["kept_at"]) == line("checkpoints"), outline(report)


def test_growth_that_stops_before_inspect_is_sure_keeps_its_answer(start, tmp_path):
    job = start(sys.executable, SHAPES, "steady")
    threading.Timer(16, job.send_signal, [signal.SIGSTOP]).start()
    report = inspect(job.pid, None, "--record", tmp_path / "r")
    assert json.loads(leakwatch("replay", tmp_path / "r", "--format", "json").stdout) == report
    assert site(report["answer"]["kept_at"]) == STEADY, outline(report)
    assert report["verdict"] == "growing" or "earlier-findings" in gap_codes(report)


def test_start_up_is_no_leak_however_the_job_ends(tmp_path):
    leakwatch("run", "--format", "json", "-o", tmp_path / "r", "--", sys.executable, KEEPERS, "after_start_up")
    report = json.loads((tmp_path / "r").read_text())
    assert report["ended"]["signal"] == 9 and report["growth_bytes_per_second"] == pytest.approx(2 * MIB, rel=0.25)
    assert site(report["findings"][0]) == line("after_start_up"), outline(report)
    assert line("made") not in map(site, report["findings"]) and "start-up-left-out" in gap_codes(report)
    assert [holder["path"] for holder in report["holders"]] == ["after_start_up: kept"]
