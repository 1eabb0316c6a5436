"""Keeps 2 MiB a second at each marked line. Runs on CPython 3.8 and later, with nothing installed."""

import ctypes
import sys
import threading
import time

SIZE, HZ = 65536, 32
kept = []
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
TEXT = b"x" * SIZE


def without_the_gil():
    while True:
        libc.strdup(TEXT)  # @released
        yield


def chunks():
    while True:
        size = SIZE
        yield b"g" * size  # @generator


def descend(depth):
    if depth:
        return descend(depth - 1)
    kept.append(b"d" * SIZE)  # @deep


def größe(_):
    return b"c" * SIZE  # @callback


def in_main_thread():
    source = chunks()
    while True:
        kept.append(next(source))  # @consumer
        descend(300)
        kept.extend(map(größe, [0]))  # @mapper
        yield


def pace(steps):
    start = time.monotonic()
    for step in range(120 * HZ):
        next(steps)
        # Spinning holds the GIL, so that its holder is the wrong thread to ask for frames.
        spin_until = time.monotonic() + 0.002
        while time.monotonic() < spin_until:
            pass
        time.sleep(max(0.0, start + step / HZ - time.monotonic()))


sys.setswitchinterval(0.0005)
threading.Thread(target=pace, args=(without_the_gil(),), daemon=True).start()
print("ready", flush=True)
pace(in_main_thread())
