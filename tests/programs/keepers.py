"""Lines that keep what other lines made, chosen by the first argument. Runs on 3.8 and later."""

import collections
import functools
import os
import queue
import sys
import threading

from shapes import MIB, paced


def made(size=32768):
    return os.urandom(size)  # @made


def containers():
    listed, keyed, members, queued = [], {}, set(), collections.deque()
    for step in paced(25):
        first, second, third, fourth = made(), made(), made(), made()
        listed.append(first)  # @listed
        keyed[step] = second  # @keyed
        members.add(third)  # @members
        queued.append(fourth)  # @queued


def slow_consumer():
    """The consumer writes to the queue's length as often as not, and keeps nothing."""
    backlog = queue.Queue()

    def produce():
        for _ in paced(100):
            backlog.put(made(65536))  # @put

    threading.Thread(target=produce, daemon=True).start()
    for _ in paced(50):
        backlog.get()


@functools.lru_cache(maxsize=None)
def cached(key):
    return made()


def through_a_library():
    for step in paced(100):
        cached(step)  # @cached


def once_an_epoch():
    checkpoints = []
    for step in paced(10, 300):
        if step % 60 == 0:
            state = made(16 * MIB)
            checkpoints.append(state)  # @checkpoints


def after_start_up():
    """Loads a table that is far larger than all that it leaks, and is killed early."""
    table, kept = [], []
    for _ in paced(100, 3):
        table.append(made(MIB // 2))
    for _ in paced(64, 22):
        kept.append(b"k" * (len(kept) % 2 + 32768))  # @after_start_up
    os.kill(os.getpid(), 9)


if __name__ == "__main__":
    print("ready", flush=True)
    globals()[sys.argv[1]]()
