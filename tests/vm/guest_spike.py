"""Level, and then over its limit at once. The guest has no standard library."""

import time

weights = b"w" * (40 << 20)
time.sleep(15)
print(time.time(), flush=True)
everything = b"e" * (1 << 30)  # @spike
