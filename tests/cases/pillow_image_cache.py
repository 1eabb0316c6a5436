"""A data set decodes JPEGs and caches each resized image under a key that never repeats.
Fix: no cache.
"""

import io
import os
import sys
import time

from PIL import Image

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def load(encoded):
    with Image.open(io.BytesIO(encoded)) as image:
        decoded = image.convert("RGB")
    return decoded.resize((224, 224))  # site


def main():
    file = io.BytesIO()
    Image.effect_noise((500, 375), 60).convert("RGB").save(file, "JPEG")
    cache = {}
    load(file.getvalue())
    for step in paced(16):
        cache[0 if FIXED else step] = load(file.getvalue())  # holder # keeps


if __name__ == "__main__":
    main()
