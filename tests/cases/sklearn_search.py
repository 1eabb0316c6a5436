"""A random search keeps every fitted model, and each holds its own copy of the training data.
Fix: keep the score.
"""

import os
import sys
import time

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def trial(rng, features, labels):
    rows = rng.choice(len(features), 4000, replace=False)
    model = KNeighborsClassifier(algorithm="kd_tree").fit(features[rows], labels[rows])  # site
    return model, model.score(features[:20], labels[:20])


def main():
    rng = np.random.default_rng(0)
    features, labels, results = rng.random((20_000, 12)), rng.integers(3, size=20_000), []
    trial(rng, features, labels)
    for _ in paced(8):
        model, score = trial(rng, features, labels)
        results.append((None if FIXED else model, score))  # holder # keeps


if __name__ == "__main__":
    main()
