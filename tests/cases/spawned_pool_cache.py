"""The workers of a spawned pool each keep everything that they have decompressed.
The parent is flat. Fix: keep only the last.
"""

import multiprocessing
import os
import sys
import time
import zlib

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


UNPACKED = []


def checksum(packed):
    record = zlib.decompress(packed, bufsize=60_000)  # site
    if FIXED:
        UNPACKED.clear()
    UNPACKED.append(record)  # holder # keeps
    return zlib.crc32(record)


def main():
    batch = [zlib.compress(bytes(range(200)) * 300)] * 6
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.map(checksum, batch, chunksize=1)
        for _ in paced(10):
            pool.map(checksum, batch, chunksize=1)


if __name__ == "__main__":
    main()
