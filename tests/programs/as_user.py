"""as_user.py [--seccomp] [--stay-root] COMMAND...: runs it as an ordinary user, who can reach the tests and Pythons.

With --seccomp, perf_event_open() and bpf() fail as they do in a default Docker container.
"""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

USER = 65534
CLONE_NEWNS = 0x20000
libc = ctypes.CDLL(None, use_errno=True)


def expose(paths):
    """In a private mount namespace, covers each folder that the user may not enter with one that has only these."""
    assert libc.unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for path, handle in [(path, os.open(path, os.O_PATH)) for path in paths]:
        if closed := [folder for folder in reversed(path.parents) if folder.exists() and not folder.stat().st_mode & 1]:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", closed[0]], check=True)
        if not path.exists():
            path.mkdir(parents=True)
            bind = ["mount", "--no-canonicalize", "--bind", f"/proc/self/fd/{handle}", path]
            subprocess.run(bind, check=True, pass_fds=[handle])


def forbid(*calls):
    load_number, jump_if_equal, finish, allow, fail_with_eperm = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50001
    steps = [(load_number, 0, 0, 0)]
    for call in calls:
        steps += [(jump_if_equal, 0, 1, call), (finish, 0, 0, fail_with_eperm)]
    steps.append((finish, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_seccomp, filter_mode = 22, 2
    assert libc.prctl(set_seccomp, filter_mode, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


command = [word for word in sys.argv[1:] if word not in ("--seccomp", "--stay-root")]
if "--seccomp" in sys.argv:
    forbid(298, 321)
wanted = [Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2], Path(sys.prefix).parent]
expose(sorted({path.resolve() for path in wanted}))
if "--stay-root" not in sys.argv:
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
os.chdir("/tmp")
os.execvpe(command[0], command, os.environ | {"HOME": "/nonexistent", "USER": "nobody"})
