"""Attribution in C programs: malloc windows, mappings, other allocators."""

import shutil
import subprocess

import pytest
from harness import MIB, assert_rate, finding_at, functions, gap_codes, inspect, leakwatch, marked, outline, rate_at

LEAK = marked("simple_leak.c", "leak")


@pytest.mark.busy
@pytest.mark.parametrize("sizes", [(20_000, 1000, 200), (3000, 3000, 3000)], ids=["different-sizes", "one-size"])
def test_three_leaks_beside_heavy_churn(start, build, sizes):
    report = inspect(start(build("three_leaks.c"), *sizes).pid, 30, "--budget", "50%")
    for mark, mib in [("fast", 2), ("medium", 1), ("slow", 0.5)]:
        assert_rate(report, marked("three_leaks.c", mark), mib * MIB, tolerance=0.2)
    assert rate_at(report, marked("three_leaks.c", "churn")) == 0, outline(report)


@pytest.mark.parametrize("disabled", ["", "uprobe-multi,fexit"], ids=["best", "fallbacks"])
def test_each_function_of_the_malloc_family(start, build, disabled):
    report = inspect(start(build("every_allocator.c")).pid, 20, "--budget", "50%", env={"LEAKWATCH_DISABLE": disabled})
    for function in ["malloc", "calloc", "realloc", "aligned_alloc", "memalign", "posix_memalign"]:
        place = marked("every_allocator.c", function)
        assert_rate(report, place, MIB)
        assert (finding_at(report, place)["evidence"], finding_at(report, place)["block_bytes"]) == ("malloc", 8192)


def test_mappings_count_by_their_resident_pages(start, build):
    report = inspect(start(build("mappings.c")).pid, 15)
    for mark in ["trimmed", "fixed", "sparse", "populated", "remapped", "read", "huge"]:
        assert_rate(report, marked("mappings.c", mark), 2 * MIB, tolerance=0.2)
    assert rate_at(report, marked("mappings.c", "replaced"), marked("mappings.c", "refused")) == 0
    assert {finding["kind"] for finding in report["findings"]} == {"mmap"}


@pytest.mark.parametrize("compiler, flags", [("cc", ["-static"]), ("musl-gcc", []), ("musl-gcc", ["-static"])])
def test_static_and_musl_programs(start, build, compiler, flags):
    report = inspect(start(build("simple_leak.c", *flags, compiler=compiler)).pid, 8)
    assert_rate(report, LEAK, 4 * MIB)
    assert finding_at(report, LEAK)["kind"] == "heap"
    assert ("allocator-not-traced" if flags else "heap-not-walked") in gap_codes(report)


def test_stacks_need_neither_frame_pointers_nor_debug_info(start, build):
    program = build("simple_leak.c", "-fomit-frame-pointer", "-g0", "-no-pie")
    finding = inspect(start(program).pid, 8)["findings"][0]
    assert finding["site"] == {"file": None, "line": None, "function": "remember"}
    assert functions(finding["stacks"][0])[-1] == "_start"
    assert "main" in functions(finding["stacks"][0])


def test_a_deleted_program_with_a_deleted_libc_of_its_own_is_traced(start, build, tmp_path):
    libc = shutil.copy(subprocess.check_output(["cc", "-print-file-name=libc.so.6"], text=True).strip(), tmp_path)
    program = build("simple_leak.c")
    job = start(program, env={"LD_LIBRARY_PATH": str(tmp_path)})
    program.unlink()
    (tmp_path / libc).unlink()
    assert finding_at(inspect(job.pid, 8), LEAK)["evidence"] == "malloc"


def test_a_program_that_was_replaced_on_disk_keeps_its_own_lines(start, build):
    program = build("simple_leak.c")
    job = start(program)
    build("three_leaks.c").replace(program)
    assert_rate(inspect(job.pid, 6), LEAK, 4 * MIB)


def test_a_probe_that_cannot_load_degrades_one_feature_visibly(start, build, daemon):
    job, env = start(build("simple_leak.c")), {"LEAKWATCH_DISABLE": "uprobes"}
    watcher = daemon("--pid", job.pid, env=env)
    assert [series.labels["probe"] for series in watcher.series("probe_up") if not series.value] == ["malloc"]
    report = inspect(job.pid, 6, socket=watcher.socket)
    assert {"probe-failed", "malloc-not-traced"} <= gap_codes(report) and report["findings"]
    assert "limited malloc probes" in leakwatch("doctor", "--socket", watcher.socket, env=env).stdout


def test_no_return_probe_where_seccomp_could_kill(start, build):
    job = start(build("simple_leak.c"), "confined")
    unsafe = inspect(job.pid, 12, env={"LEAKWATCH_DISABLE": "uretprobe-seccomp"})
    assert unsafe["overhead"]["windows"] == 0
    assert "seccomp" in str(unsafe["gaps"])
    assert_rate(unsafe, LEAK, 4 * MIB)
    # Whatever this kernel does about that system call, the job must live.
    assert_rate(inspect(job.pid, 6), LEAK, 4 * MIB)
    assert job.poll() is None
