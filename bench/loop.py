"""A training loop that works in slices: loop.py WORKLOAD [DEVICE]

For each line `SECONDS LEAKS` on standard input it trains for that long, and prints the cost of a
step in seconds, then its slowest and its mean step's wall time.
The cost is CPU time plus the time slept on purpose.
"""

import functools
import gc
import itertools
import mmap
import random
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from train import build

kept: list[torch.Tensor] = []


class Sample:
    def __init__(self, number: int) -> None:
        self.label, self.weight, self.box = f"class {number}", number / 7, [number + 1000]


def many_objects(count: int) -> list[Sample]:
    samples = [Sample(number) for number in range(count // 5)]
    random.shuffle(samples)
    gc.freeze()
    return samples


def trainer(model_name: str, repeats: int = 1, device: str = "cpu") -> Callable[[], None]:
    model, batch = (part.to(device) for part in build(model_name))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def train() -> None:
        for _ in range(repeats):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    return train


def in_threads(count: int) -> Callable[[], None]:
    pool, trainers = ThreadPoolExecutor(count), [trainer("tree") for _ in range(count)]

    def train() -> None:
        list(pool.map(lambda one: one(), trainers))

    return train


def appender() -> Callable[[], None]:
    """About a million appends for each half second of CPU time, which is one copy's share of a second."""
    counts: list[int] = []

    def append(terms: int) -> None:
        for number in range(10_000):
            counts.append(sum(range(terms)) & number & 255)

    def is_slow_enough(terms: int) -> bool:
        return min(timeit.repeat(lambda: append(terms), timer=time.process_time, repeat=3, number=1)) >= 0.0045

    # At its full speed a fast processor would fill the host's memory.
    return functools.partial(append, next(filter(is_slow_enough, itertools.count(2, 4))))


def copier() -> Callable[[], None]:
    """Blocks that fit the cache, which a watchpoint slows most on some processors."""
    source, target = bytearray(1 << 16), bytearray(1 << 16)

    def copy() -> None:
        for _ in range(1000):
            target[:] = source

    return copy


def fault() -> None:
    with mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE) as area:
        area[:: mmap.PAGESIZE] = bytes(len(area) // mmap.PAGESIZE)


def main(workload: str, device: str = "cpu") -> None:
    _samples = many_objects(5_000_000 if workload == "objects" else 0)
    train, sleep = {
        "sleeping": lambda: (trainer("tree", repeats=40), 1.8),
        "threads": lambda: (in_threads(8), 0.0),
        "appending": lambda: (appender(), 0.0),
        "copying": lambda: (copier(), 0.0),
        "faulting": lambda: (fault, 0.0),
        "objects": lambda: (trainer("mlp"), 0.0),
    }.get(workload, lambda: (trainer(workload, device=device), 0.0))()
    leaked_at = 0.0
    for _ in range(5):
        train()
    print("ready", flush=True)
    for line in sys.stdin:
        seconds, leaks = map(float, line.split())
        steps, slowest, began, cpu = 0, 0.0, time.monotonic(), time.process_time()
        while (before := time.monotonic()) - began < seconds:
            train()
            # A block at every step would fragment the heap so fast that it filled the host within minutes.
            if leaks and before - leaked_at >= 0.4:
                leaked_at = before
                kept.append(torch.ones(1 << (20 if sleep else 19), device=device))  # the leak
            if sleep:
                time.sleep(sleep)
            steps, slowest = steps + 1, max(slowest, time.monotonic() - before)
        cost, wall = (time.process_time() - cpu) / steps + sleep, (time.monotonic() - began) / steps
        print("slice", cost, slowest, wall, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
