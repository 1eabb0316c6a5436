"""The daemon with no one asking: it notices growth, names the line, and keeps the answer."""

import argparse
import contextlib
import json
import signal
import sys
import time

import pytest
from cases import score
from harness import CASES, MIB, SHAPES, STEADY, eventually, gap_codes, in_cgroup, inspect, leakwatch, marked, site

LINE = "{}:{}".format(*STEADY)


def case(name):
    options = argparse.Namespace(python=sys.executable, seconds=300, fixed=False)
    return score.running(CASES / f"{name}.py", options)


def top_site(watcher):
    found = watcher.series("site_growth_bytes_per_second")
    return found and max(found, key=lambda series: series.value).labels["site"].rsplit("/", 1)[-1]


@pytest.mark.parametrize("name", ["tree_hidden_list", "cow_dataloader"])
def test_default_settings_export_the_rate_and_the_line(daemon, name):
    with case(name) as (job, _):
        before, began = score.settled_bytes(job.pid), time.monotonic()
        watcher = daemon("--pid", job.pid)
        eventually(lambda: watcher.value("job_growth_bytes_per_second"), 60)
        had_rate = time.monotonic() - began
        lines = ["{}:{}".format(*place) for place in score.marked_sites(CASES / f"{name}.py")]
        eventually(lambda: top_site(watcher) in lines, 300 - had_rate)
        print(f"{name}: the rate after {had_rate:.0f} s, the line after {time.monotonic() - began:.0f} s")
        measured = (score.settled_bytes(job.pid) - before) / (time.monotonic() - began)
        assert watcher.value("job_growth_bytes_per_second") == pytest.approx(measured, rel=0.25)
        assert "{}:{}".format(*site(inspect(job.pid, None, socket=watcher.socket)["findings"][0])) in lines
        assert watcher.value("job_leak_suspected") == 0, "it has not lasted, and no limit is near"
        watcher.assert_promtool_accepts()


@pytest.mark.busy
def test_no_healthy_case_is_suspected(daemon):
    with contextlib.ExitStack() as stack:
        pids = [stack.enter_context(case(path.stem))[0].pid for path in CASES.glob("healthy_*.py")]
        watcher = daemon(*(word for pid in pids for word in ["--pid", pid]), "--suspect-after", "30s")
        eventually(lambda: len(watcher.series("job_leak_suspected")) == len(pids))
        for _ in range(60):
            assert not any(series.value for series in watcher.series("job_leak_suspected"))
            assert not any(series.value for series in watcher.series("job_limit_alert"))
            time.sleep(1)


def test_an_oom_kill_is_reported_with_the_line_after_a_restart(start, daemon, memory_cgroup):
    limited = memory_cgroup(190 * MIB)
    job = start(*in_cgroup(limited), sys.executable, SHAPES, "steady")
    watcher = daemon("--cgroup", limited.parent)
    left = eventually(lambda: watcher.value("job_seconds_to_limit"), 40)
    # At 4 MiB/s. The clock would not do: a job that is short of CPU falls behind its pace.
    assert left == pytest.approx((190 - score.job_bytes(job.pid) / MIB) / 4, rel=0.2, abs=4)
    eventually(lambda: watcher.value("job_leak_suspected"), 40)
    assert job.wait(60) == -signal.SIGKILL
    [kill] = eventually(lambda: watcher.series("job_oom_kill_timestamp_seconds"))
    assert kill.labels["site"].endswith(LINE) and watcher.value("oom_kills_total") == 1
    eventually(lambda: watcher.reports()[0]["ended"])
    watcher.kill()

    for source in [["--state-dir", watcher.state], ["--socket", daemon("--cgroup", limited.parent).socket]]:
        [_, listed] = leakwatch("reports", *source).stdout.splitlines()
        assert "OOM-killed" in listed and listed.endswith(LINE)
        text = leakwatch("reports", 1, *source).stdout
        assert "It was OOM-killed" in text and "# @steady" in text


def test_several_suspects_a_restart_and_growth_that_stops(start, daemon):
    killed, stopped = (start(sys.executable, SHAPES, "steady") for _ in range(2))
    arguments = ["--pid", killed.pid, "--pid", stopped.pid, "--suspect-after", "25s"]
    watcher = daemon(*arguments)
    eventually(lambda: sum(report["leak_suspected"] for report in watcher.reports()) == 2, 70)
    watcher.process.terminate()
    watcher.process.wait()

    watcher = daemon(*arguments)
    eventually(lambda: sum(series.value for series in watcher.series("job_leak_suspected")) == 2, 12)
    since = inspect(killed.pid, None, "--since", "20s", socket=watcher.socket)
    gained = since["comparison"]["to"]["bytes"]["anonymous"] - since["comparison"]["from"]["bytes"]["anonymous"]
    assert gained == pytest.approx(80 * MIB, rel=0.15), "the history reaches back past the restart"
    assert "history-too-short" in gap_codes(inspect(killed.pid, None, "--since", "1h", socket=watcher.socket))

    killed.terminate()
    stopped.send_signal(signal.SIGSTOP)
    eventually(lambda: watcher.value("job_growth_bytes_per_second", job_id=job_of(watcher, stopped)) == 0, 60)
    assert watcher.value("job_leak_suspected") == 0 and not top_site(watcher)
    reports = {report["pid"]: report for report in watcher.reports()}
    assert len(watcher.reports()) == 2 and all(report["top_site"].endswith(LINE) for report in reports.values())
    assert (reports[killed.pid]["ended"]["signal"], reports[stopped.pid]["ended"]) == (signal.SIGTERM, None)


def test_sampling_pauses_when_faults_alone_cost_more_than_the_budget(start, daemon):
    watcher = daemon("--pid", start(sys.executable, SHAPES, "faulting").pid, "--budget", "0.1%")
    eventually(lambda: top_site(watcher) and watcher.value("job_overhead_ratio") > 0.002, 60)
    eventually(lambda: watcher.value("job_overhead_ratio") < 0.001, 120)
    assert top_site(watcher) == "{}:{}".format(*marked("shapes.py", "faulting"))


def job_of(watcher, process):
    return watcher.series("process_memory_bytes", pid=process.pid)[0].labels["job_id"]


def test_the_config_file_sets_scope_and_rules(start, build, daemon, tmp_path):
    included, excluded, other = (
        start(sys.executable, SHAPES, "idle"),
        start(build("simple_leak.c")),
        start(build("mappings.c")),
    )
    config = tmp_path / "leakwatch.toml"
    config.write_bytes(
        f"\ufeffpid = {[included.pid, excluded.pid, other.pid]}\r\nbudget = '2 %'\r\n"
        "[[include]]\r\nname = 'python*'\r\n[[include]]\r\nname = 'simple*'\r\n"
        "[[exclude]]\r\nname = 'simple_leak'\r\nuser = 'root'\r\n".encode()
    )
    assert "budget: 2.0%" in leakwatch("daemon", "--config", config, "--check").stdout
    watcher = daemon("--config", config)
    assert [
        job["pid"] for job in json.loads(leakwatch("top", "--format", "json", "--socket", watcher.socket).stdout)
    ] == [included.pid]
    config.write_text("budget = '1%'\nsuspect_after = '1h'\n")
    refused = leakwatch("daemon", "--config", config, "--check")
    assert refused.returncode == 1 and all(words in refused.stderr for words in ["line 2", "suspect-after"])


def test_a_slurm_job_is_one_job_however_many_programs_it_runs(start, daemon, memory_cgroup):
    step = memory_cgroup(1024 * MIB, "slurm/uid_0/job_88123/step_0")
    for _ in range(2):
        start(*in_cgroup(step), sys.executable, SHAPES, "steady", 77.7)
    watcher = daemon("--cgroup", step)
    eventually(lambda: len(watcher.series("process_memory_bytes", job_id="slurm-88123", type="anonymous")) == 2)
    assert "shapes" not in watcher.get("/metrics"), "metrics carry no arguments"


def test_an_oom_kill_ends_a_job_whose_first_process_goes_on(start, daemon, memory_cgroup):
    step = memory_cgroup(110 * MIB, "slurm/job_5")
    script = start(*in_cgroup(step), "sh", "-c", f"$0 {SHAPES} steady; sleep 99", sys.executable)
    watcher = daemon("--cgroup", step)
    [report] = eventually(lambda: [report for report in watcher.reports() if report["ended"]], 60)
    assert (report["job_id"], report["ended"]["oom_killed"], script.poll()) == ("slurm-5", True, None)
