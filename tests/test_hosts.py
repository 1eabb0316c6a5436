"""Jobs and limits on hosts that lay their cgroups out in other ways."""

import re
import sys

import pytest
from harness import MIB, NO_DAEMON, SHAPES, eventually, in_cgroup, inspect, leakwatch

POD = "1f0e2d3c-0000-4000-8000-00000000abcd"
POD_SLICE = f"containerd.service/kubepods-burstable-pod{POD.replace('-', '_')}.slice"


def test_a_slurm_job_named_by_sluid_and_a_containerd_pod_are_one_job_each(start, daemon, memory_cgroup):
    expected, scope = {}, []
    for job_id, path in [
        ("slurm-sEKNKTV3WPV500", "slurmstepd.scope/sEKNKTV3WPV500/step_batch/user/task_0"),
        ("slurm-sEKNKTV3WPV500", "slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0"),
        (f"pod-{POD}", f"{POD_SLICE}:cri-containerd:{'a' * 64}"),
        (f"pod-{POD}", f"{POD_SLICE}:cri-containerd:{'b' * 64}"),
    ]:
        pid = start(*in_cgroup(memory_cgroup(1024 * MIB, path)), sys.executable, SHAPES, "idle").pid
        expected[pid] = job_id
        scope += ["--pid", pid]
    watcher = daemon(*scope)
    eventually(lambda: len(watcher.series("job_memory_bytes")) >= 2)
    assert {pid: inspect(pid, None, socket=watcher.socket)["job_id"] for pid in expected} == expected


@pytest.fixture
def container(memory_cgroup):
    """To put before a command: a cgroup of its own, which is the root of its cgroup namespace."""
    return [*in_cgroup(memory_cgroup(512 * MIB, "container")), "unshare", "--cgroup"]


def test_a_neighbours_limit_is_read_from_a_private_cgroup_namespace(start, memory_cgroup, container):
    job = start(*in_cgroup(memory_cgroup(512 * MIB)), sys.executable, SHAPES, "idle")
    limit = inspect(job.pid, 2, prefix=container)["limit"]
    assert (limit["kind"], limit["bytes"]) == ("cgroup", 512 * MIB)


@pytest.mark.parametrize(
    "init_has_hosts_mount, expected", [(True, "ok +cgroups"), (False, "limited +cgroups +only the limits")]
)
def test_doctor_says_how_far_a_container_sees(container, init_has_hosts_mount, expected):
    """As in Docker, only the container's own cgroup is mounted. With --pid=host, pid 1 has the host's mount."""
    mount = "mount -t cgroup -o memory" if "/memory/" in container[2] else "mount -t cgroup2"
    inner = ["unshare", "--mount", "sh", "-c", f'umount -l /sys/fs/cgroup && {mount} none /sys/fs/cgroup && exec "$@"']
    init = ["sh", "-c", '"$@"; exit', "-"] if init_has_hosts_mount else []
    prefix = [*container, "--pid", "--kill-child", "--mount-proc", *init, *inner, "-"]
    done = leakwatch("doctor", "--socket", NO_DAEMON, "--nvml-library", "none", prefix=prefix)
    assert re.search(f"^{expected}", done.stdout, re.M), done
