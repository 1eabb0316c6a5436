"""A store that is full, damaged, newer or older: the cause is named, nothing is overwritten, metrics go on."""

import json
import shutil
import sqlite3
import sys
from pathlib import Path

from harness import SHAPES, TESTS, eventually, leakwatch

FIXTURE = TESTS / "fixtures/schema-1.db"


def with_fixture(folder):
    return Path(shutil.copy(FIXTURE, folder / "leakwatch.db"))


def contains(found, expected):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        return all(contains(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(contains, found, expected))
    return found == expected


def test_the_first_schema_opens_whole(start, daemon, tmp_path):
    with_fixture(tmp_path)
    pid = start(sys.executable, SHAPES, "idle").pid
    watcher = daemon("--pid", pid, "--retention", "3650d", state=tmp_path)
    expected = json.loads(FIXTURE.with_suffix(".report.json").read_text())
    for source in [["--socket", watcher.socket], ["--state-dir", tmp_path]]:
        assert contains(
            json.loads(leakwatch("reports", expected["job_id"], "--format", "json", *source).stdout), expected
        )
    assert len(watcher.reports()) == 2 and all(report["ended"] for report in watcher.reports())


def test_a_newer_database_is_left_as_it_is(start, daemon, tmp_path):
    database = with_fixture(tmp_path)
    sqlite3.connect(database).execute("PRAGMA user_version = 99").connection.close()
    before = database.read_bytes()
    watcher = daemon("--pid", start(sys.executable, SHAPES, "steady").pid, state=tmp_path)
    eventually(lambda: watcher.value("store_up") == 0 and watcher.value("job_memory_bytes"))
    assert "newer leakwatch" in watcher.log.read_text()
    assert "newer leakwatch" in leakwatch("reports", "--socket", watcher.socket).stderr
    watcher.process.terminate()
    assert watcher.process.wait() == 0 and database.read_bytes() == before


def test_a_corrupt_database_is_set_aside(start, daemon, tmp_path):
    damaged = b"not a database" + FIXTURE.read_bytes()[14:]
    (tmp_path / "leakwatch.db").write_bytes(damaged)
    assert "corrupt" in leakwatch("reports", "--state-dir", tmp_path).stderr
    watcher = daemon("--pid", start(sys.executable, SHAPES, "idle").pid, state=tmp_path)
    [aside] = tmp_path.glob("leakwatch.db.corrupt-*")
    assert aside.read_bytes() == damaged and str(aside) in watcher.log.read_text()
    assert watcher.value("store_up") == 1


def test_reports_wait_out_a_full_disk(start, daemon, tmp_path):
    fill = f'mount -t tmpfs -o size=2m none $0 && cp {FIXTURE} $0/leakwatch.db; cat /dev/zero > $0/filler; exec "$@"'
    job = start(sys.executable, SHAPES, "steady")
    on_full_disk = ["unshare", "--mount", "sh", "-c", fill, tmp_path]
    watcher = daemon("--pid", job.pid, "--retention", "3650d", state=tmp_path, prefix=on_full_disk)
    eventually(lambda: watcher.series("site_growth_bytes_per_second") and watcher.value("store_up") == 0, 60)
    job.kill()
    assert "is full" in watcher.log.read_text() and len(watcher.reports()) == 2
    Path(f"/proc/{watcher.process.pid}/root{tmp_path}/filler").unlink()
    eventually(lambda: watcher.value("store_up") == 1 and watcher.reports()[0]["ended"])
    assert (watcher.reports()[0]["pid"], len(watcher.reports()), watcher.value("reports_lost_total")) == (job.pid, 3, 0)
