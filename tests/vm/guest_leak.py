"""Imports nothing that is not built in: the guest has no standard library."""

import time

kept = []
while True:
    kept.append(b"g" * (len(kept) % 2 + 65536))  # @leak
    time.sleep(0.03)
