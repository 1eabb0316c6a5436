"""What the benchmarks share: starting things, and reading their costs."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

BENCH = Path(__file__).parent
sys.path.append(str(BENCH.parent / "tests"))
from harness import AS_USER, CASES, LEAKWATCH, MIB, NO_DAEMON, PROGRAMS, Daemon, inspect  # noqa: E402

__all__ = ["AS_USER", "CASES", "LEAKWATCH", "MIB", "NO_DAEMON", "PROGRAMS", "inspect"]

Table = list[list[str]]


@contextlib.contextmanager
def started(*command: object, env: dict[str, str] | None = None) -> Iterator[subprocess.Popen[str]]:
    """Waits for the program's `ready`, and ends it with its children afterwards."""
    job = subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        env=os.environ | (env or {}),
    )
    try:
        hear(job, "ready")
        yield job
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def tell(job: subprocess.Popen[str], *words: object) -> None:
    print(*words, file=job.stdin, flush=True)


def hear(job: subprocess.Popen[str], word: str) -> list[float]:
    """The numbers on the program's next line that begins with `word`."""
    for line in job.stdout or []:
        if line.startswith(word):
            return [float(number) for number in line.split()[1:]]
    raise RuntimeError(f"{job.args!r} ended without printing '{word}'")


@contextlib.contextmanager
def compiled(source: Path, *flags: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", "-O2", "-g", source, *flags, "-o", program := Path(folder, source.stem)], check=True)
        yield program


@contextlib.contextmanager
def daemon(pid: int, *arguments: str) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        watcher = Daemon(Path(folder), "--pid", pid, *arguments)
        try:
            yield watcher
        finally:
            watcher.kill()


def inspector(pid: int, seconds: float, *arguments: str) -> subprocess.Popen[str]:
    command = [LEAKWATCH, "inspect", pid, "--for", seconds, "--format", "json", "--socket", NO_DAEMON, *arguments]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)


def mib(pid: int, field: str, file: str = "status") -> float:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.M)
    return int(found[1]) / 1024 if found else 0.0


def family(pid: int) -> list[int]:
    """With its children."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(int(child) for children in lists for child in children.read_text().split())]


def cpu_seconds(pid: int) -> float:
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def markdown(table: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [table[0], ["---"] * len(table[0]), *table[1:]])
