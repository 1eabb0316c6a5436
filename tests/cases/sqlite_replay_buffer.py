"""A replay buffer in an in-memory SQLite database never deletes a row.
Fix: delete the old ones.
"""

import os
import sqlite3
import sys
import time

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def main():
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.execute("create table replay (step integer, state blob)")
    for step in paced(25):
        rows = [(step, os.urandom(1500)) for _ in range(60)]
        database.executemany("insert into replay values (?, ?)", rows)  # site
        if FIXED:
            database.execute("delete from replay where step < ?", (step - 3,))


if __name__ == "__main__":
    main()
