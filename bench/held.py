"""A job that holds memory, and measures how long it is held up: held.py OBJECTS TENSOR_MIB

For each line on standard input it prints its longest stall since the last, or runs the named in-process tool.
"""

import gc
import mmap
import sys
import threading
import time


class Sample:
    """Five objects."""

    def __init__(self, number: int) -> None:
        self.label, self.weight, self.box = f"class {number}", number / 7, [number + 1000]


def walk_gc() -> int:
    """The usual recipe: what the collector tracks, and the strings and numbers in that."""
    tracked = gc.get_objects()
    leaves = {id(leaf): leaf for one in tracked for leaf in gc.get_referents(one) if not gc.is_tracked(leaf)}
    return sum(map(sys.getsizeof, tracked)) + sum(map(sys.getsizeof, leaves.values()))


def walk_guppy() -> int:
    import guppy

    return guppy.hpy().heap().size


def tick(stalls: list[float]) -> None:
    """A mapping needs the lock that a read of the job's memory holds."""
    while True:
        before = time.monotonic()
        mmap.mmap(-1, 4096).close()
        time.sleep(0.001)
        stalls[0] = max(stalls[0], time.monotonic() - before)


def main(objects: int, tensor_mib: int) -> None:
    gc.disable()
    held: list[object] = [[Sample(number) for number in range(objects // 5)]]
    if tensor_mib:
        import torch

        held.append([torch.ones((tensor_mib << 18) // 1000) for _ in range(1000)])
    stalls = [0.0]
    threading.Thread(target=tick, args=[stalls], daemon=True).start()
    print("ready", flush=True)
    for line in sys.stdin:
        began = time.monotonic()
        found = {"gc": walk_gc, "guppy": walk_guppy}.get(line.strip(), int)()
        seconds = time.monotonic() - began
        time.sleep(0.02)
        print("done", seconds, found, stalls[0], flush=True)
        stalls[0] = 0.0


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
