"""Ask leakwatch about the calling process. All the work is done by the `leakwatch` binary of this package."""

from __future__ import annotations

import contextlib
import ctypes
import html
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

__all__ = ["Error", "Report", "binary", "explain", "watch"]

_PR_SET_PTRACER = 0x59616D61
_READY = "leakwatch: observing"


class Error(RuntimeError):
    """leakwatch failed. The message has its cause and the remedy."""


class Report:
    """Text when printed, and a page in a notebook."""

    def __init__(self, text: str | None = None) -> None:
        self._json = text

    @property
    def data(self) -> dict[str, Any]:
        """As `--format json` gives it."""
        data: dict[str, Any] = json.loads(self._finished())
        return data

    def html(self) -> str:
        """A whole page, as `--format html` gives it."""
        return _call("render", "/dev/stdin", "--format", "html", stdin=self._finished())

    def __repr__(self) -> str:
        return "<still observing>" if self._json is None else _call("render", "/dev/stdin", stdin=self._json)

    def _repr_html_(self) -> str:
        # In a frame, its styles and its script stay out of the notebook.
        style = "width: 100%; height: 40em; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'

    def _finished(self) -> str:
        if self._json is None:
            raise Error("the report is made when the `with` block ends: read it after that")
        return self._json


def binary() -> str:
    """The path of the binary that was installed with this module."""
    files = importlib.metadata.files("leakwatch-ml") or []
    return os.path.normpath(next(str(file.locate()) for file in files if file.name == "leakwatch"))


def explain() -> Report:
    """What this process and its descendants hold now."""
    _let_children_read_us()
    return Report(_call("explain", str(os.getpid()), "--format", "json"))


@contextlib.contextmanager
def watch(*flags: str) -> Iterator[Report]:
    """Observes the block, with any further flags of `leakwatch inspect`. A notebook shows the report afterwards."""
    _let_children_read_us()
    report = Report()
    command = [binary(), "inspect", str(os.getpid()), "--follow", "--format", "json", *flags]
    # In a session of its own, it outlasts an interrupt of the block.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        tool = subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, encoding="utf8", start_new_session=True)
        try:
            _await_readiness(tool)
            yield report
        finally:
            tool.send_signal(signal.SIGINT)
            complaint = tool.communicate()[1]
            output.seek(0)
            report._json = output.read() or None
            if report._json and (shell := sys.modules.get("IPython")) and shell.get_ipython():
                shell.display.display(report)
    if tool.returncode:
        raise Error(complaint.strip())


def _await_readiness(tool: subprocess.Popen[str]) -> None:
    said = ""
    for line in tool.stderr or ():
        if line.startswith(_READY):
            return
        said += line
    raise Error(said.strip())


def _let_children_read_us() -> None:
    """Under Yama, a process's descendants may read it only if it says so. Without Yama the call does nothing."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getpid()), 0, 0, 0)


def _call(*arguments: str, stdin: str = "") -> str:
    done = subprocess.run([binary(), *arguments], input=stdin, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise Error(done.stderr.strip())
    return done.stdout
