"""What differs on arm64: thread state, watchpoints, faults, large pages and PyTorch. init.sh is what the guest does."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from guest import ARM64, ARM64_PACKAGES, boot, install, lay_arm64_debian, unpacked
from harness import MIB, PROGRAMS, SHAPES, assert_rate, finding_at, marked, outline, rate_at, site

pytestmark = [pytest.mark.arm64, pytest.mark.xdist_group("jobs")]
HERE = Path(__file__).parent
JOBS = HERE / "guest_jobs.py"
# The last release whose wheel for arm64 needs no CUDA libraries.
TORCH = "torch==2.10.0"


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    lay_arm64_debian(root := folder / "root")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--python-version=3.11"]
    platforms = ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
    wheel = next(ARM64_PACKAGES.glob("*.whl"))
    # pip would choose the dependencies by this host's processor.
    needed = "filelock typing-extensions sympy mpmath networkx jinja2 markupsafe fsspec".split()
    subprocess.run([*pip, *platforms, "--no-deps", "--target", folder / "site", wheel, TORCH, *needed], check=True)
    for source in [JOBS, SHAPES, PROGRAMS / "keepers.py"]:
        shutil.copy(source, root / "programs")
    install(root, HERE / "init.sh", "/init")
    shutil.copy(HERE.parent / "prologue.sh", root)
    left = unpacked(boot(ARM64, folder))
    print(left["errors"])
    assert (left["page-bytes"], left["kernel-warnings"], left["tainted"]) == ("65536\n", "", "0\n")
    return {name.removesuffix(".json"): json.loads(text) for name, text in left.items() if name.endswith(".json")}


@pytest.mark.parametrize("job, mark", [("slow_consumer", "put"), ("once_an_epoch", "checkpoints")])
def test_a_watchpoint_that_traps_before_the_store_names_its_line(guest, job, mark):
    assert [site(line) for line in guest[job]["holders"][0]["kept_at"]] == [marked("keepers.py", mark)]


def test_a_thread_is_found_among_many_and_large_pages_are_weighed_rightly(guest):
    assert_rate(guest["crowd"], marked(JOBS, "crowd"), 4 * MIB)
    assert guest["crowd"]["answer"]["holder"] == "crowd: kept"


def test_a_copy_on_write_is_told_from_a_new_page(guest):
    assert finding_at(guest["copying"], marked(JOBS, "copying"))["kind"] == "copy-on-write"
    assert_rate(guest["copying"], marked(JOBS, "copying"), 4 * MIB)


def test_an_autograd_graph_is_sized_and_its_lines_are_named(guest):
    answer = guest["training"]["answer"]
    print(answer, outline(guest["training"]))
    assert (answer["holder"], site(answer["kept_at"])) == ("training: total", marked(JOBS, "total"))
    # mimalloc hands a temporary's block to the next tensor, so first touch divides the growth between the two lines.
    assert finding_at(guest["training"], marked(JOBS, "activation"))["kind"] == "heap"
    both = rate_at(guest["training"], marked(JOBS, "activation"), marked(JOBS, "total"))
    assert both == pytest.approx(4 * MIB, rel=0.25)
    owners = {owner["path"]: owner["retained_bytes"] for owner in guest["explain"]["owners"]}
    assert owners["training: total"] >= 31 * MIB
