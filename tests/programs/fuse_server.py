"""fuse_server.py FOLDER FILE USER [FAULT]: serves FILE as FOLDER/program to USER alone, and runs it as them.

Root may not use such a mount. Once the program runs, `refuses` makes opening fail, `hangs-on-open`
stops answering, and `hangs-on-read` stops answering reads. Run it in a private mount namespace.
"""

import ctypes
import errno
import os
import struct
import subprocess
import sys
import threading

LOOKUP, FORGET, GETATTR, OPEN, READ, STATFS, RELEASE, FLUSH, INIT, INTERRUPT = 1, 2, 3, 14, 15, 17, 18, 25, 26, 36
KEEP_CACHE, A_DAY = 2, 86400
folder, source, user, fault = sys.argv[1], sys.argv[2], int(sys.argv[3]), (sys.argv[4:] or [None])[0]
contents, device, job = open(source, "rb").read(), os.open("/dev/fuse", os.O_RDWR), None


def attributes(node):
    mode, size = (0o40755, 0) if node == 1 else (0o100755, len(contents))
    return struct.pack("6Q10I", node, size, 0, 0, 0, 0, 0, 0, 0, mode, 1, user, user, 0, 4096, 0)


def answer(operation, node, caller, body):
    """Bytes, an error number, or None for no answer."""
    is_faulty = job is not None and caller != job.pid
    if operation == INIT:
        # Without read-ahead, only the pages that the program runs are cached.
        return struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 4096)
    if operation == LOOKUP:
        return struct.pack("4Q2I", 2, 0, A_DAY, A_DAY, 0, 0) + attributes(2) if body == b"program\0" else errno.ENOENT
    if operation == GETATTR:
        return struct.pack("Q2I", A_DAY, 0, 0) + attributes(node)
    if operation == OPEN:
        faults = {"refuses": errno.EACCES, "hangs-on-open": None}
        return faults[fault] if is_faulty and fault in faults else struct.pack("Q2I", 0, KEEP_CACHE, 0)
    if operation == READ:
        _, offset, size = struct.unpack_from("2QI", body)
        return None if is_faulty and fault == "hangs-on-read" else contents[offset : offset + size]
    return {STATFS: bytes(80), RELEASE: b"", FORGET: None, INTERRUPT: None}.get(operation, errno.ENOSYS)


def serve():
    while request := os.read(device, 1 << 17):
        _, operation, unique, node, _, _, caller = struct.unpack_from("2I2Q3I", request)
        reply = answer(operation, node, caller, request[40:])
        if reply is not None:
            error, body = (-reply, b"") if isinstance(reply, int) else (0, reply)
            os.write(device, struct.pack("IiQ", 16 + len(body), error, unique) + body)


options = f"fd={device},rootmode=40000,user_id={user},group_id={user}".encode()
assert ctypes.CDLL(None).mount(b"none", folder.encode(), b"fuse", 0, options) == 0
threading.Thread(target=serve, daemon=True).start()
# The shell execs it, since this process must be free to answer meanwhile.
command = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "sh", "-c", f"exec {folder}/program"]
started = subprocess.Popen(command, stdout=subprocess.PIPE)
started.stdout.readline()
job = started
print("ready", job.pid, sep="\n", flush=True)
job.wait()
