"""One row of each Arrow batch is kept as a slice, which keeps the whole batch.
Arrow has its own allocator, linked into its library. Fix: copy the row out.
"""

import os
import sys
import time

import pyarrow as pa
import pyarrow.compute as pc

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def normalise(column):
    return pc.divide(column, 255.0)  # site


def main():
    column, examples = pa.array(range(32_768), pa.float64()), []
    normalise(column)
    for _ in paced(16):
        first = normalise(column).slice(0, 1)
        examples.append(first.to_pylist() if FIXED else first)  # holder # keeps


if __name__ == "__main__":
    main()
