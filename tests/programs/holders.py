"""Objects that grow in every kind of place, chosen by the first argument. Runs on 3.8 and later."""

import collections
import contextlib
import ctypes
import functools
import gc
import os
import random
import sys
import threading
from xml.etree import ElementTree

from shapes import paced

REGISTRY, BY_USER = [], {"secret-user-%d" % number: [b""] for number in range(50)}


def blob():
    return os.urandom(8192)


class Record:
    def __init__(self):
        self.payload = blob()


class Plain:
    shared = []

    def __init__(self):
        self.table, self.ordered = {}, collections.OrderedDict()


class Slotted:
    __slots__ = ("members", "queue")

    def __init__(self):
        self.members, self.queue = set(), collections.deque()


def recorder():
    remembered = []
    return lambda item: remembered.append(item)


def stream():
    backlog = []
    while True:
        backlog.append(blob())
        yield


@functools.lru_cache(maxsize=None)
def lookup(key):
    return blob()


def with_default(seen=[]):  # noqa: B006
    seen.append(blob())


def attributes():
    inline, materialised, slotted, named_by_data = Plain(), Plain(), Slotted(), Plain()
    vars(materialised)
    setattr(named_by_data, "_".join(["secret", "name"]), [])
    losses = []
    for step in paced(50):
        inline.table["secret-key-%d" % step] = Record()
        materialised.ordered[step] = blob()
        slotted.members.add(blob())
        slotted.queue.append(blob())
        Plain.shared.append(blob())
        vars(named_by_data)["_".join(["secret", "name"])].append(blob())
        losses.extend(random.random() for _ in range(10))


def places():
    record, steps, pair = recorder(), stream(), ("name", [[]])
    for step, _ in zip(paced(50), stream()):  # noqa: B905
        REGISTRY.append(blob())
        record(blob())
        next(steps)
        lookup(step)
        with_default()
        pair[1][0].append(blob())
        for history in BY_USER.values():
            history.append(os.urandom(200))


def in_thread():
    def collect():
        local = threading.local()
        local.batches = []
        for _ in paced(50):
            local.batches.append(os.urandom(65536))

    threading.Thread(target=collect).start()


class Node:
    def __init__(self):
        self.itself, self.payload = self, blob()


def cycles():
    gc.disable()
    for _ in paced(300):
        Node()


class Link:
    def __init__(self, rest):
        self.rest, self.payload = rest, blob()


def fail(error):
    batch = blob()  # noqa: F841
    raise error


def in_bytes():
    """Nothing here is a Python container that gains items."""
    text, head, root, error = "", None, ElementTree.Element("root"), ValueError()
    for _ in paced(100):
        text += "x" * 8192
        head = Link(head)
        ElementTree.SubElement(root, "item", {"payload": blob()})
        with contextlib.suppress(ValueError):
            fail(error)


def rebuilding(seconds=400):
    """Its memory grows where no object holds it, while its containers are rebuilt and refilled."""
    malloc, state, refilled = ctypes.CDLL(None).malloc, Plain(), []
    malloc.restype = ctypes.c_void_p
    for _ in paced(200, float(seconds)):
        ctypes.memset(malloc(16384), 1, 16384)
        rebuilt = [Record() for _ in range(random.randrange(60))]
        state.table = {number: [blob()] * random.randrange(9) for number in range(random.randrange(60))}
        state.ordered = collections.OrderedDict(enumerate(rebuilt))
        refilled.append(Record())
        if random.random() < 0.02:
            refilled.clear()


if __name__ == "__main__":
    print("ready", flush=True)
    globals()[sys.argv[1]](*sys.argv[2:])
