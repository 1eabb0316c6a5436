"""Lets a program state what it holds: the bytes are measured while it builds each thing."""
import contextlib
import json
import re
import time
from pathlib import Path

EXPECTED = []


def anonymous_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def held(**expected):
    """`path` is a piece of the owner's path; `part` names an entry of `parts` instead."""
    before = anonymous_bytes()
    yield
    EXPECTED.append({"bytes": anonymous_bytes() - before, **expected})


def idle():
    Path(__file__).with_name("truth.json").write_text(json.dumps(EXPECTED))
    print("ready", flush=True)
    time.sleep(300)
