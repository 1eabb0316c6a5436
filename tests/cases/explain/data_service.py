"""A data job with no tensors: tables, caches, a failed batch, and freed memory that malloc keeps."""

import functools
import sys
import threading
from collections import deque

import numpy as np
import pandas as pd
import pyarrow as pa
from truth import held, idle

MIB = 1 << 20
pa.array(np.arange(10**6)).cast(pa.float32())
pd.DataFrame({"warm": ["up"]})


@functools.cache
def thumbnail(number):
    return bytes([number]) * (MIB // 2)


def counter():
    seen = [f"user {number}" for number in range(600_000)]
    return lambda name: name in seen


def fail():
    rejected = np.ones(6 * MIB)  # noqa: F841
    raise ValueError


def serve(ready):
    with held(path="backlog"):
        backlog = deque(bytearray(b"x") * 100_000 for _ in range(500))  # noqa: F841
    ready.set()
    threading.Event().wait()


def main():
    with held(path="frame"):
        frame = pd.DataFrame({name: np.ones(3 * MIB) for name in "abc"})  # noqa: F841
    with held(path="events"):
        events = pa.table({"time": pa.repeat(1.5, 9 * MIB)}).slice(0, 10)  # noqa: F841
    with held(path="is_known"):
        is_known = counter()  # noqa: F841
    with held(path="thumbnail"):
        for number in range(100):
            thumbnail(number)
    state = {"step": 1}
    with held(path='state["replay"]'):
        state["replay"] = np.zeros(64 * MIB)
        state["replay"][: 8 * MIB] = 1
    with held(path="last_traceback"):
        try:
            fail()
        except ValueError:
            sys.last_traceback = sys.exc_info()[2]
    ready = threading.Event()
    threading.Thread(target=serve, args=[ready], daemon=True).start()
    ready.wait()
    with held(part="allocator-free"):
        blocks = [b"f" * (50_000 + number) for number in range(2000)]
        del blocks[:-1]
    idle()


main()
