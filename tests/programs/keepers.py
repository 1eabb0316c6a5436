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


def hot():
    labels = []
    for _ in paced(100):
        for _ in range(10_000):
            labels.append(7)  # @hot


def copying():
    source, target, kept = bytearray(65536), bytearray(65536), []
    for _ in paced(100):
        for _ in range(1000):
            target[:] = source
        kept.append(made())  # @copying


def in_a_model():
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 4096, dropout=0.0)
    model, kept = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).requires_grad_(False), []
    for layer in model.layers:
        layer.linear1.register_forward_hook(lambda module, inputs, output: kept.append(output))
    print("ready", flush=True)
    for _ in paced(5):
        model(torch.ones(32, 1, 64))


def describe(number):
    scratch = "x" * 300 + str(number)
    length = len(scratch)
    del scratch
    return "y" * length  # @described


def strings_after_a_temporary():
    descriptions = []
    for _ in paced(100):
        for number in range(100):
            descriptions.append(describe(number))  # @strings_after_a_temporary


def predict(numpy):
    scratch = numpy.ones(8192)
    total = float(scratch.sum())
    del scratch
    return numpy.full(8192, total)  # @predicted


def arrays_after_a_temporary():
    import numpy

    outputs = []
    print("ready", flush=True)
    for _ in paced(64):
        outputs.append(predict(numpy))  # @arrays_after_a_temporary


def graph_beside_a_temporary():
    import torch

    torch.set_num_threads(1)
    weights, total = torch.ones(16384, requires_grad=True), 0
    print("ready", flush=True)
    for _ in paced(64):
        activation = weights.exp()  # @activation
        total = total + (activation + 1).sum()  # @graph_beside_a_temporary


def after_start_up():
    """Loads a table that is far larger than all that it leaks, and is killed early."""
    table, kept = [], []
    for _ in paced(100, 3):
        table.append(made(MIB // 2))
    for _ in paced(64, 22):
        kept.append(b"k" * (len(kept) % 2 + 32768))  # @after_start_up
    os.kill(os.getpid(), 9)


if __name__ == "__main__":
    if sys.argv[1] not in ["in_a_model", "arrays_after_a_temporary", "graph_beside_a_temporary"]:
        print("ready", flush=True)
    globals()[sys.argv[1]]()
