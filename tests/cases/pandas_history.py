"""A metrics logger keeps every step's whole DataFrame, when it needs only the means.
Fix: keep the means.
"""

import os
import sys
import time

import numpy as np
import pandas as pd

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def score(rng):
    raw = pd.DataFrame(rng.random((4000, 6)), columns=list("abcdef"))  # site
    return (raw - raw.mean()) / raw.std()  # site


def main():
    rng, history = np.random.default_rng(0), []
    score(rng)
    for _ in paced(15):
        frame = score(rng)
        history.append(frame["a"].mean() if FIXED else frame)  # holder # keeps


if __name__ == "__main__":
    main()
