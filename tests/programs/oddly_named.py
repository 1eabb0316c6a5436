"""Leaks in a function, a file and a variable whose names are markup, quotes and escape codes."""

from shapes import paced

kept = []


def leak():
    kept.append(b"s" * (len(kept) % 2 + 32768))


names = {"co_name": "<script>", "co_qualname": "<script>", "co_filename": '/x</script><img src=x>";\n\x1b[2J\udcff.py'}
leak.__code__ = leak.__code__.replace(**names)
print("ready", flush=True)
for _ in paced(128):
    leak()
