"""Python frames and lines, on real interpreters."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    CACHE,
    INTERPRETERS,
    MIB,
    PROGRAMS,
    SHAPES,
    assert_rate,
    finding_at,
    gap_codes,
    inspect,
    marked,
    outline,
    site,
)


def heaviest_stack(report, mark):
    return finding_at(report, marked("python_frames.py", mark))["stacks"][0]


def python_sites(stack):
    return [site(frame) for frame in stack["frames"] if frame["language"] == "python"]


@pytest.mark.parametrize("version", INTERPRETERS)
def test_exact_lines(start, version):
    report = inspect(start(INTERPRETERS[version], "python_frames.py", cwd=PROGRAMS).pid, 8)
    for mark in ["released", "generator", "deep", "callback"]:
        assert_rate(report, marked("python_frames.py", mark), 2 * MIB)
    assert not report["gaps"]

    assert python_sites(heaviest_stack(report, "generator"))[1] == marked("python_frames.py", "consumer")
    assert heaviest_stack(report, "deep")["truncated"]
    assert not heaviest_stack(report, "generator")["truncated"]

    callback = finding_at(report, marked("python_frames.py", "callback"))
    assert (callback["site"]["function"], callback["site"]["file"]) == ("größe", str(PROGRAMS / "python_frames.py"))
    sites = [site(frame) for frame in callback["stacks"][0]["frames"]]
    inner, outer = (sites.index(marked("python_frames.py", mark)) for mark in ("callback", "mapper"))
    between = callback["stacks"][0]["frames"][inner + 1 : outer]
    assert between and all(frame["language"] == "native" for frame in between), "map() lies between the two"


@pytest.mark.parametrize("version", ["3.13t", "3.14t"])
def test_a_free_threaded_python_has_lines_in_all_threads_and_says_that_it_has_no_holders(start, version):
    report = inspect(start(CACHE / f"python-{version}/bin/python", "python_frames.py", cwd=PROGRAMS).pid, 8)
    for mark in ["released", "generator", "deep", "callback"]:
        assert finding_at(report, marked("python_frames.py", mark))["bytes_per_second"] > MIB
    assert report["holders"] == [] and "free-threaded" in str(report["gaps"])


@pytest.mark.parametrize("library", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"])
def test_preloaded_allocators(start, library):
    job = start(sys.executable, SHAPES, "steady", env={"LD_PRELOAD": library})
    report = inspect(job.pid, 12)
    assert library.split(".")[0] in str(report["gaps"]), "the library was not loaded, or not noticed"
    assert (report["findings"][0]["kind"], site(report["findings"][0])) == ("heap", marked("shapes.py", "steady"))
    assert_rate(report, marked("shapes.py", "steady"), report["growth_bytes_per_second"])


def test_a_preloaded_allocator_is_noticed_wherever_libc_lies(start):
    # Where the kernel aligns large libraries, libc now and then fills the hole above jemalloc.
    for _ in range(150):
        job = start(sys.executable, SHAPES, "idle", env={"LD_PRELOAD": "libjemalloc.so.2"})
        maps = Path(f"/proc/{job.pid}/maps").read_text()
        if maps.index("libjemalloc") < maps.index("libc.so"):
            break
    assert "libjemalloc" in str(inspect(job.pid, 3)["gaps"])


def test_an_allocator_that_is_loaded_later_replaces_nothing(start):
    program = "import ctypes; ctypes.CDLL('libtcmalloc_minimal.so.4'); print('ready', flush=True); input()"
    assert "libtcmalloc" not in str(inspect(start(sys.executable, "-c", program).pid, 3)["gaps"])


@pytest.mark.parametrize("block_bytes", [50 * MIB, 65536])
def test_a_leak_that_happens_once_every_ten_seconds(start, block_bytes):
    report = inspect(start(sys.executable, SHAPES, "rare", block_bytes).pid, 30)
    assert report["verdict"] == "growing"
    assert_rate(report, marked("shapes.py", "rare"), 5 * MIB)
    assert report["cycle"] == pytest.approx({"bytes": 50 * MIB, "seconds": 10}, rel=0.1)


def test_a_keeper_that_windows_miss_is_admitted(start):
    job = start(sys.executable, SHAPES, "seldom_in_holes", env={"MALLOC_MMAP_THRESHOLD_": str(32 * MIB)})
    report = inspect(job.pid, 15)
    finding = report["findings"][0]
    print(outline(report))
    seldom = marked("shapes.py", "seldom")
    assert site(finding) == seldom or (finding["confirmed"] is False and gap_codes(report))
    assert site(report["answer"]["kept_at"]) == seldom
    assert site({"site": report["answer"]["allocated_at"]}) in [seldom, ("", None)]


def test_the_smaller_of_two_leaks_at_ten_to_one(start):
    report = inspect(start(sys.executable, SHAPES, "two_leaks").pid, 20)
    assert_rate(report, marked("shapes.py", "larger"), 5_000_000)
    assert_rate(report, marked("shapes.py", "smaller"), 500_000)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_start_during_the_observation(start, method):
    report = inspect(start(sys.executable, SHAPES, "late_workers", method).pid, 15)
    finding = report["findings"][0]
    assert (finding["kind"], site(finding)) == ("heap", marked("shapes.py", "worker"))
    assert report["pid"] not in finding["pids"]


def test_a_job_in_other_mount_and_pid_namespaces(start, tmp_path):
    """The program's path exists only inside its own mount namespace."""
    script = f"mount -t tmpfs none {tmp_path} && cp {SHAPES} {tmp_path} && exec $0 {tmp_path}/shapes.py steady"
    job = start("unshare", "--mount", "--pid", "--fork", "sh", "-c", script, INTERPRETERS["3.12"])
    finding = finding_at(inspect(job.pid, 8), marked("shapes.py", "steady"))
    assert "@steady" in finding["source"]
    assert finding["evidence"] == "malloc"


def test_an_unknown_interpreter_gives_native_stacks_and_a_gap(start, tmp_path):
    """A real interpreter whose version number is patched to 3.99."""
    real = INTERPRETERS["3.12"].resolve()
    from_the_future = shutil.copy(real, tmp_path / "python")
    patch_version(from_the_future, minor=99)
    job = start(from_the_future, SHAPES, "steady", env={"PYTHONHOME": str(real.parent.parent)})
    report = inspect(job.pid, 8)
    assert "unknown-interpreter" in gap_codes(report) and "3.99" in str(report["gaps"])
    frames = report["findings"][0]["stacks"][0]["frames"]
    assert {frame["language"] for frame in frames} == {"native"}
    assert "_PyEval_EvalFrameDefault" in [frame["function"] for frame in frames]


def patch_version(python, minor):
    symbols = subprocess.check_output(["nm", "--dynamic", python], text=True)
    address = int(re.search(r"(\w+) R Py_Version$", symbols, re.M)[1], 16)
    sections = subprocess.check_output(["objdump", "--section-headers", python], text=True)
    start, offset = (int(field, 16) for field in re.search(r"\.rodata +\w+ +(\w+) +\w+ +(\w+)", sections).groups())
    with open(python, "r+b") as file:
        file.seek(address - start + offset + 2)
        file.write(bytes([minor]))
