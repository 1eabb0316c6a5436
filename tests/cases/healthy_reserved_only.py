"""Control: reserves 64 MiB of address space each second, and never touches it.
VSZ climbs, but no memory stands behind it.
"""

import mmap
import sys
import time

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def main():
    arenas = []
    for _ in paced(4):
        arenas.append(mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE))


if __name__ == "__main__":
    main()
