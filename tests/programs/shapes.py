"""Ways to grow, chosen by the first argument. Needs only the standard library."""

import mmap
import multiprocessing
import os
import sys
import time

MIB = 1 << 20
kept = []


def paced(hz, seconds=120):
    start = time.monotonic()
    for step in range(int(seconds * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def temporaries():
    return sum(len(b"t" * size) for size in (300, 5000, 90_000, 700_000))


def idle():
    time.sleep(120)


def steady(seconds=120):
    for _ in paced(128, float(seconds)):
        temporaries()
        kept.append(b"s" * (len(kept) % 2 + 32768))  # @steady


def faulting():
    """20,000 page faults a second, beside a leak."""
    for step in paced(20):
        with mmap.mmap(-1, 4 * MIB, flags=mmap.MAP_PRIVATE) as scratch:
            scratch.madvise(mmap.MADV_NOHUGEPAGE)
            scratch[::4096] = bytes(1024)
        kept.append(b"f" * (MIB // 4 + step % 2))  # @faulting


def two_leaks():
    for step in paced(100):
        temporaries()
        kept.append(b"L" * (50_000 + step % 2))  # @larger
        kept.append(b"s" * (5_000 + step % 2))  # @smaller


def rare(block_bytes):
    for step in paced(20):
        temporaries()
        if step % 200 == 100:
            for _ in range(50 * MIB // int(block_bytes)):
                kept.append(b"r" * int(block_bytes))  # @rare


def seldom_in_holes():
    """Each block takes the hole of a temporary, amid so many calls that windows are brief."""
    for step in paced(2):
        if step % 2:
            kept.append(b"h" * (4 * MIB))  # @seldom
        until = time.monotonic() + 0.4
        len(b"t" * (4 * MIB))
        while time.monotonic() < until:
            bytes(600)


def worker(seconds):
    for step in paced(64, seconds):
        kept.append(b"w" * (32768 + step % 2))  # @worker


def late_workers(method):
    """Two workers that start only once the observation is under way."""
    time.sleep(3)
    for _ in range(2):
        multiprocessing.get_context(method).Process(target=worker, args=(100,)).start()


def written_files(folder):
    """Fills tmpfs by write() alone: nothing is ever mapped."""
    for step in paced(8):
        with open(os.path.join(folder, f"shard-{step}"), "wb", buffering=0) as file:
            file.write(bytes(MIB // 2))  # @written


def named(name):
    with open("/proc/self/comm", "wb") as comm:
        comm.write(os.fsencode(name))
    steady()


def workers(count):
    for _ in range(int(count)):
        multiprocessing.get_context("fork").Process(target=worker, args=(100,)).start()


if __name__ == "__main__":
    print("ready", flush=True)
    globals()[sys.argv[1]](*sys.argv[2:])
