"""Users without root, and files that a job names."""

import contextlib
import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import LEAKWATCH, MIB, SHAPES, STEADY, Daemon, assert_rate, eventually, gap_codes, inspect, site

OWNER, OTHER = 61001, 61002


def as_user(uid):
    return {"user": uid, "group": uid, "extra_groups": []}


@pytest.fixture
def public():
    """A folder that everyone may read, with the program and the binary."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        shutil.copy(SHAPES, name)
        shutil.copy(LEAKWATCH, f"{name}/leakwatch")
        yield Path(name)


@pytest.fixture
def watch(public):
    with contextlib.ExitStack() as stack:

        def start_one(*jobs):
            watcher = Daemon(public, *(word for job in jobs for word in ["--pid", job.pid]))
            stack.callback(watcher.kill)
            return watcher

        yield start_one


def client(public, uid, *arguments):
    command = [public / "leakwatch", *map(str, arguments), "--socket", public / "leakwatch.sock"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **as_user(uid))


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (1, "") and words in done.stderr, done


def test_a_user_sees_their_own_jobs_and_reports_and_no_others(start, public, watch):
    job = start("/usr/bin/python3", public / "shapes.py", "steady", "99.987654321", **as_user(OWNER))
    watcher = watch(job)
    own = json.loads(client(public, OWNER, "inspect", job.pid, "--for", 8, "--format", "json").stdout)
    assert_rate(own, STEADY, 4 * MIB)
    assert_refused(client(public, OWNER, "inspect", job.pid, "--for", 5, "--budget", "6%"), "at most 5%")
    [saved] = eventually(watcher.reports, 60)
    assert "shapes.py" in client(public, OWNER, "reports", saved["id"]).stdout
    assert str(job.pid) in client(public, OWNER, "top").stdout

    for arguments in [[], ["--for", 5], ["--since", "1m"]]:
        assert_refused(client(public, OTHER, "inspect", job.pid, *arguments), "not yours")
    for name in [saved["id"], saved["job_id"]]:
        assert_refused(client(public, OTHER, "reports", name), "no saved report")
    assert [client(public, OTHER, command, "--format", "json").stdout for command in ["top", "reports"]] == ["[]\n"] * 2
    assert_refused(client(public, OWNER, "reports", "--state-dir", watcher.state), "root")

    # The job's arguments lie on its stack, and its data in its heap.
    stored = sqlite3.connect(watcher.state / "leakwatch.db").execute("SELECT report FROM reports").fetchone()[0]
    everything = gzip.decompress(stored).decode() + watcher.log.read_text() + watcher.get("/metrics") + json.dumps(own)
    assert "987654321" not in everything and "ssssssss" not in everything


def test_a_setuid_program_is_not_its_callers_to_inspect(start, public, watch):
    privileged = Path(shutil.copy("/usr/bin/python3", public))
    os.chown(privileged, OTHER, OTHER)
    privileged.chmod(0o4755)
    child = f"{privileged} -c 'import os; assert os.geteuid() != os.getuid(); import shapes; shapes.steady()'"
    parent = start("sh", "-c", f"{child} & echo ready; wait", cwd=public, **as_user(OWNER))
    [pid] = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
    watch(parent)
    for uid in [OWNER, OTHER]:
        assert_refused(client(public, uid, "inspect", pid, "--for", 5), "not yours")
    report = json.loads(client(public, OWNER, "inspect", parent.pid, "--for", 6, "--format", "json").stdout)
    assert (report["verdict"], report["findings"], report["holders"]) == ("growing", [], [])
    assert "other-users" in gap_codes(report)


def test_a_reused_pid_does_not_pass_an_inspection_on(public):
    script = f"""
        run() {{ user=$1; shift; exec setpriv --reuid $user --regid $user --clear-groups "$@"; }}
        ./leakwatch daemon --socket s --state-dir state --web.listen-address 127.0.0.1:0 --pid 1 &
        until ./leakwatch top --socket s >/dev/null 2>&1; do sleep 0.2; done
        run {OWNER} sleep 99 & first=$!
        sleep 1; run {OWNER} ./leakwatch inspect $first --for 8 --format json --socket s & asking=$!
        sleep 2; kill $first; wait $first; echo $((first - 1)) > /proc/sys/kernel/ns_last_pid
        run {OTHER} /usr/bin/python3 shapes.py steady >/dev/null &
        [ $! = $first ] && wait $asking && sleep 1 && ! (run {OWNER} ./leakwatch inspect $first --socket s)"""
    command = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script]
    done = subprocess.run(command, cwd=public, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "not yours" in done.stderr, done.stderr
    report = json.loads(done.stdout)
    assert (report["name"], report["findings"], report["ended"]["signal"]) == ("sleep", [], 15)


def test_one_user_cannot_starve_another(start, public, watch):
    jobs = {uid: start("/usr/bin/python3", public / "shapes.py", "idle", **as_user(uid)) for uid in [OWNER, OTHER]}
    watcher = watch(*jobs.values())
    with contextlib.ExitStack() as stack:
        os.seteuid(OWNER)
        try:
            hogs = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(200)]
            for hog in hogs:
                hog.connect(str(watcher.socket))
                with contextlib.suppress(OSError):
                    hog.sendall(b'{"query":"inspect","pid":%d,"seconds":60}\n' % jobs[OWNER].pid)
        finally:
            os.seteuid(0)
        assert "try again" in hogs[-1].makefile().readline()
        assert client(public, OTHER, "inspect", jobs[OTHER].pid, "--for", 3).stdout.startswith("STEADY")


@pytest.mark.parametrize("swap", ["unreadable", "link", "fifo"])
def test_a_source_file_is_read_with_the_jobs_rights_and_never_waited_for(start, public, swap):
    program = public / "shapes.py"
    job = start("/usr/bin/python3", program, "steady", **as_user(OWNER))
    program.chmod(0o600)
    if swap != "unreadable":
        program.rename(public / "roots-own")
        os.mkfifo(program) if swap == "fifo" else program.symlink_to(public / "roots-own")
    finding = inspect(job.pid, 6)["findings"][0]
    assert (site(finding), finding["source"]) == (STEADY, None)


def test_a_hung_mount_blocks_nothing(start, public):
    """A FUSE mount whose server never answers comes to lie over the program's folder."""
    hang = f"""import ctypes, os, shapes
options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % os.open("/dev/fuse", os.O_RDWR)
assert ctypes.CDLL(None).mount(b"none", b"{public}", b"fuse", 0, options) == 0
print("ready", flush=True)
shapes.steady()"""
    finding = inspect(start("unshare", "--mount", sys.executable, "-c", hang, cwd=public).pid, 6)["findings"][0]
    assert (site(finding), finding["source"]) == (STEADY, None)
