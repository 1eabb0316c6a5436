"""`python -m leakwatch` is the `leakwatch` command."""

import os
import sys

from . import binary

os.execv(binary(), ["leakwatch", *sys.argv[1:]])
