"""Jobs that are level and then spike, chosen by the first argument. Each waits for a line before it does."""

import json
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time

MIB = 1 << 20


def pipeline():
    raw = b"r" * (400 * MIB)  # @raw
    small = b"s" * (150 * MIB)  # @small
    parsed = b"p" * (300 * MIB)  # @parsed
    del raw
    joined = b"j" * (600 * MIB)  # @joined
    del small, parsed, joined


def among_temporaries():
    outputs = []
    for _ in range(150):
        temporary = b"t" * (40 * MIB)  # @temporary
        del temporary
        outputs.append(mmap.mmap(-1, 4 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))  # @output


def among_empty_mappings():
    outputs = []
    for _ in range(150):
        outputs.append(mmap.mmap(-1, 4 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))  # @populated
        for _ in range(1000):
            mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE).close()


def in_worker(all_full):
    batch = b"w" * (200 * MIB)  # @worker  # noqa: F841
    all_full.wait()


def in_thread(all_full):
    batch = b"t" * (300 * MIB)  # @thread  # noqa: F841
    all_full.wait()


def workers():
    forking = multiprocessing.get_context("fork")
    all_full = forking.Barrier(4)
    crew = [forking.Process(target=in_worker, args=[all_full]) for _ in range(3)]
    crew.append(threading.Thread(target=in_thread, args=[all_full]))
    for member in crew:
        member.start()
    for member in crew:
        member.join()


def huge_pages():
    area = mmap.mmap(-1, 900 * MIB, flags=mmap.MAP_PRIVATE)
    area.madvise(mmap.MADV_HUGEPAGE)
    with open("/dev/zero", "rb", buffering=0) as source:
        source.readinto(area)  # @read


def until_killed():
    everything = b"e" * (4000 * MIB)  # @everything  # noqa: F841


def scheduler():
    nearly_all = b"n" * (420 * MIB)  # @nearly  # noqa: F841
    os.kill(os.getpid(), signal.SIGKILL)


def holding():
    held = b"h" * (int(sys.argv[2]) * MIB)  # noqa: F841
    print("full", flush=True)
    time.sleep(300)


def shared():
    with open("/dev/shm/batch", "w+b") as file:
        file.truncate(400 * MIB)
        segment = mmap.mmap(file.fileno(), 0)
    for _ in range(400):
        segment.write(bytes(MIB))  # @segment


def storm():
    """Never the same stack twice."""
    for number in range(10**9):
        exec(compile("b'x' * (48 << 20)", json.dumps(number), "eval"))


weights = b"w" * (60 * MIB)
print("ready", flush=True)
sys.stdin.readline()
globals()[sys.argv[1]]()
