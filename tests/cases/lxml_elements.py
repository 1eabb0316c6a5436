"""One element of each parsed annotation file is kept, and with it the whole libxml2 tree.
Fix: keep its text.
"""

import os
import sys
import time

from lxml import etree

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
FIXED = os.environ.get("FIXED") == "1"


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def first_label(document):
    return etree.fromstring(document).find("object/name")  # site


def main():
    document = "<annotation>" + "<object><name>cat</name><box x='1' y='2'/></object>" * 200 + "</annotation>"
    labels = []
    first_label(document)
    for _ in paced(20):
        label = first_label(document)
        labels.append(label.text if FIXED else label)  # holder # keeps


if __name__ == "__main__":
    main()
