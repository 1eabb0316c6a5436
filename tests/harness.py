"""Running leakwatch, and reading what it says."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import time
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

TESTS = Path(__file__).parent
PROGRAMS, CASES = TESTS / "programs", TESTS / "cases"
BUILT = TESTS.parent / f"target/{os.uname().machine}-unknown-linux-gnu/release/leakwatch"
LEAKWATCH = Path(os.environ.get("LEAKWATCH", BUILT))
CACHE = Path(os.environ.get("LEAKWATCH_CACHE", Path.home() / ".cache/leakwatch"))
PACKAGES = TESTS.parent / os.environ.get("CARGO_TARGET_DIR", "target") / "package"
# To put before a command.
AS_USER = [sys.executable, str(PROGRAMS / "as_user.py")]
NO_DAEMON = "/nonexistent/leakwatch.sock"
MIB = 1 << 20
INTERPRETERS = {f"3.{minor}": CACHE / f"python-3.{minor}/bin/python" for minor in range(8, 16)}
# Debian's is static, stripped and not position-independent; the tests' own may use a libpython.
INTERPRETERS |= {"debian": "/usr/bin/python3", "own": sys.executable}


def leakwatch(*arguments, env=None, prefix=(), **options):
    command = [*prefix, LEAKWATCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | (env or {}), **options)


def inspect(pid, seconds, *arguments, socket=NO_DAEMON, **options):
    duration = ["--for", seconds] if seconds else []
    done = leakwatch("inspect", pid, *duration, "--format", "json", "--socket", socket, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_cgroup(folder):
    """To put before a command."""
    return ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "-"]


def marked(source, mark):
    """The file and number of the one line of a program that ends in `@mark`."""
    lines = (PROGRAMS / source).read_text().splitlines()
    [number] = [number for number, text in enumerate(lines, 1) if re.search(rf"@{mark}\b", text)]
    return Path(source).name, number


SHAPES, STEADY = PROGRAMS / "shapes.py", marked("shapes.py", "steady")


def site(of):
    """The file name and line of a finding or a frame."""
    place = of.get("site", of) or {}
    return Path(place.get("file") or "").name, place.get("line")


def on_gpu(report):
    return report | report["gpu"]


def rate_at(report, *places):
    return sum(finding["bytes_per_second"] for finding in report["findings"] if site(finding) in places)


def finding_at(report, place):
    found = [finding for finding in report["findings"] if site(finding) == place]
    assert found, f"nothing at {place}: {outline(report)}"
    return found[0]


def outline(report):
    findings = [(f["kind"], f["origin"], f["evidence"], site(f), f["bytes_per_second"]) for f in report["findings"]]
    return f"{report['explanation']} {report['growth_bytes_per_second']} B/s {findings} {report['gaps']}"


def assert_rate(report, place, expected, tolerance=0.25):
    assert rate_at(report, place) == pytest.approx(expected, rel=tolerance), f"{place}: {outline(report)}"


def functions(stack):
    return [frame["function"] or "" for frame in stack["frames"]]


def gap_codes(report):
    return {gap["code"] for gap in report["gaps"]}


def eventually(condition, seconds=30):
    """Returns the first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.25)
    return value


def fetch(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as response:
        return response.read().decode()


def nvidia_headers(name):
    return f"-I{next(Path(sysconfig.get_path('purelib')).glob(f'nvidia/*/include/{name}')).parent}"


def build_driver_user(folder):
    """With the stand-in libcuda beside it."""
    compiler, library = ["cc", "-O2", "-g", nvidia_headers("cuda.h")], folder / "libcuda.so.1"
    shared = ["-shared", "-fPIC", "-fno-ipa-icf", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, *shared, PROGRAMS / "cuda_stand_in.c", "-o", library], check=True)
    program = [PROGRAMS / "driver_user.c", library, f"-Wl,-rpath,{folder}", "-o", folder / "driver_user"]
    subprocess.run([*compiler, *program], check=True)
    return folder / "driver_user"


class Daemon:
    def __init__(self, folder, *arguments, env=None, prefix=(), state=None):
        assert {"--pid", "--cgroup", "--config"} & set(arguments), "a test must never watch the whole host"
        self.socket, self.log, self.state = folder / "leakwatch.sock", folder / "log", state or folder / "state"
        command = [*prefix, LEAKWATCH, "daemon", "--socket", self.socket, "--web.listen-address", "127.0.0.1:0"]
        command += ["--state-dir", self.state, *arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, env=os.environ | (env or {}))

        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"https?://([\d.:]+)/", self.log.read_text())

        self.address = eventually(address)[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def reports(self):
        return json.loads(leakwatch("reports", "--format", "json", "--socket", self.socket).stdout)

    def assert_promtool_accepts(self):
        check = ["promtool", "check", "metrics"]
        done = subprocess.run(check, input=self.get("/metrics"), capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")

    def get(self, route):
        return fetch(f"http://{self.address}{route}")

    def series(self, name, /, **labels):
        families = text_string_to_metric_families(self.get("/metrics"))
        wanted = {key: str(value) for key, value in labels.items()}.items()
        samples = (sample for family in families for sample in family.samples)
        return [sample for sample in samples if sample.name == f"leakwatch_{name}" and wanted <= sample.labels.items()]

    def value(self, name, /, **labels):
        found = self.series(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None
