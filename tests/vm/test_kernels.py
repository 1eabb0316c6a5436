"""Whole-host mode on several kernels, in QEMU. init.sh is what the guest does."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from guest import ARM64, boot, install, lay_arm64_debian, unpacked
from harness import LEAKWATCH, PROGRAMS, finding_at, functions, marked
from ordeal import JOBS, KILLS, WINDOWS, assert_left_alone, assert_unharmed, build_jobs, build_patched

HERE = Path(__file__).parent
KERNELS = [pytest.param(version, marks=pytest.mark.xdist_group(version)) for version in ["6.1", "6.12"]]
KERNELS.append(pytest.param(ARM64, marks=[pytest.mark.arm64, pytest.mark.xdist_group(ARM64)]))


def build_programs(programs):
    build_jobs(programs)
    build_patched(programs)
    subprocess.run(["cc", "-O2", "-g", PROGRAMS / "simple_leak.c", "-o", programs / "simple_leak"], check=True)


def lay_x86_64(root):
    (programs := root / "programs").mkdir(parents=True)
    build_programs(programs)
    shutil.copy(LEAKWATCH, programs / "leakwatch")
    install(root, shutil.which("busybox"), "/bin/busybox")
    install(root, "/usr/bin/python3")
    for library in Path("/usr/lib").glob("python3.*/os.py"):
        install(root, library)
        shutil.copytree(library.parent / "encodings", root / library.parent.relative_to("/") / "encodings")
    needed = subprocess.run(["ldd", "/usr/bin/python3", *programs.iterdir()], capture_output=True, text=True).stdout
    for library in set(re.findall(r"\s(/(?:usr/)?lib\S+) \(", needed)):
        install(root, library)


def lay_arm64(root):
    lay_arm64_debian(root)
    (root / "programs/leakwatch").symlink_to("/usr/bin/leakwatch")
    # With signed return addresses, as Ubuntu and RHEL build everything.
    for name, compiler in [("cc", "gcc"), ("c++", "g++")]:
        command = f'exec aarch64-linux-gnu-{compiler} -mbranch-protection=standard "$@"'
        (root.parent / name).write_text(f"#!/bin/sh\n{command}\n")
        (root.parent / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in [("PATH", f"{root.parent}:{os.environ['PATH']}"), ("GOARCH", "arm64"), ("CC", "cc")]:
            patch.setenv(variable, value)
        build_programs(root / "programs")


@pytest.fixture(scope="module", params=KERNELS)
def guest(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    (lay_arm64 if request.param == ARM64 else lay_x86_64)(root := folder / "root")
    for source in [PROGRAMS / "ordeal.sh", HERE / "guest_leak.py", HERE / "guest_spike.py"]:
        shutil.copy(source, root / "programs")
    install(root, HERE / "init.sh", "/init")
    shutil.copy(HERE / "prologue.sh", root)
    left = unpacked(boot(request.param, folder, f"WINDOWS={WINDOWS} KILLS={KILLS}", 900 + 8 * WINDOWS + 60 * KILLS))
    print(left["errors"], left["daemon.log"])
    assert left["release"].startswith(f"{request.param.split('-')[0]}.")
    return left


def test_every_program_loads(guest):
    print(guest["release"], guest["doctor"])
    assert len(re.findall(r"^ok +\S+ probes", guest["doctor"], re.M)) == 6 and "BROKEN" not in guest["doctor"]
    assert re.search(r"^ok +watchpoints", guest["doctor"], re.M)


def test_the_kernel_warns_of_nothing(guest):
    assert (guest["kernel-warnings"], guest["tainted"]) == ("", "0\n")


@pytest.mark.parametrize("patch", ["malloc", "libcuda"])
def test_a_job_that_patches_its_code_is_left_alone(guest, patch):
    assert_left_alone(patch, json.loads(guest[f"patched.{patch}.json"]), int(guest[f"patched.{patch}.status"]))


def test_a_leak_among_other_processes_is_found_with_its_stack(guest):
    growth = re.findall(
        r'^leakwatch_job_growth_bytes_per_second\{job_id="(\w+).*\} (\d+)', guest["metrics.native"], re.M
    )
    assert len(growth) > 30 and [name for name, rate in growth if int(rate)] == ["simple_leak"]
    finding = finding_at(json.loads(guest["native.json"]), marked("simple_leak.c", "leak"))
    assert finding["evidence"] == "malloc" and {"remember", "main"} <= set(functions(finding["stacks"][0]))


def test_the_drivers_calls_are_traced(guest):
    report = json.loads(guest["driver.json"])
    assert finding_at(report | report["gpu"], marked("driver_user.c", "plain"))["kind"] == "driver"


def test_a_python_job_is_oom_killed_in_a_version_2_cgroup(guest):
    report = json.loads(guest["python.json"])
    assert report["ended"]["oom_killed"] and report["limit"]["kind"] == "cgroup"
    assert "@leak" in report["findings"][0]["source"]


def test_a_level_job_spikes_into_an_oom_kill_and_its_report_names_the_line(guest):
    report = json.loads(guest["spike.json"])
    print(f"killed {report['ended']['unix_seconds'] - float(guest['spike.began']):.1f} s into the spike")
    assert report["death"]["cause"] == "oom-kill" and report["peak"]["limit"]["kind"] == "cgroup"
    assert "@spike" in report["peak"]["findings"][0]["source"] and "guest_spike.py" in report["death"]["explanation"]


def test_an_ordinary_user_is_told_the_holder_under_yama(guest):
    doctor, report = " ".join(guest["doctor.user"].split()), json.loads(guest["user.json"])
    print(report["answer"], report["gaps"])
    assert "perf_event_paranoid=2" in doctor and "ptrace_scope is 1" in doctor
    assert report["answer"]["holder"] == "__main__.kept"


@pytest.mark.parametrize("job", JOBS)
def test_jobs_are_unharmed(guest, job):
    assert_unharmed(job, guest[f"ordeal.{job}"])
