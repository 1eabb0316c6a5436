"""Runs cells in a real Jupyter kernel, and prints all that they displayed."""

import json
import os
import tempfile

from jupyter_client.manager import start_new_kernel

CELLS = [
    "import leakwatch, time, numpy\nframes = [numpy.ones(1 << 22) for _ in range(8)]\nleakwatch.explain()",
    """history = []
with leakwatch.watch() as report:
    for step in range(1000):
        history.append(numpy.ones(8000))
        time.sleep(0.01)""",
    "report.data['answer']['holder']",
]
shown = []


def note(message):
    assert message["msg_type"] != "error", message["content"]
    if message["msg_type"] in ("execute_result", "display_data"):
        shown.append(message["content"]["data"])


with tempfile.TemporaryDirectory() as os.environ["HOME"]:
    manager, client = start_new_kernel()
    try:
        for cell in CELLS:
            client.execute_interactive(cell, output_hook=note, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
print(json.dumps(shown))
