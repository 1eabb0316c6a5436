"""Plays PyTorch's CUDA allocator: makes its calls into the real libc10.so, with no GPU behind them."""

import collections
import ctypes
import importlib.util
import itertools
import os
import sys
import time
from pathlib import Path

from shapes import MIB, paced

CPU, CUDA = 0, 1
if old_library := os.environ.get("OLD_LIBC10"):
    report = ctypes.CDLL(old_library)["_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE"]
else:
    library = ctypes.CDLL(Path(importlib.util.find_spec("torch").origin).parent / "lib/libc10.so")
    report = library["_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"]
report.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_uint16]


class Allocator:
    def __init__(self, device):
        self.device, self.allocated, self.reserved = device, 0, 0
        self.free_blocks, self.addresses = collections.defaultdict(list), itertools.count(1 << 46, 1 << 28)

    def allocate(self, size):
        self.reserved += 0 if self.free_blocks[size] else size
        self.allocated += size
        address = self.free_blocks[size].pop() if self.free_blocks[size] else next(self.addresses)
        return address, size, self.allocated, self.reserved, self.device

    def free(self, block):
        address, size = block[:2]
        self.free_blocks[size].append(address)
        self.allocated -= size
        report(address, -size, self.allocated, self.reserved, self.device)


def forward(gpu, layers):
    for layer in range(layers):
        block = gpu.allocate((1 + layer % 4) * MIB)
        report(*block)  # @activation
        yield block


def run_out(gpu, is_fragmented):
    full = library["_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE"]
    full.argtypes = report.argtypes[1:]
    logits = []
    for _ in range(8):
        logits.append(gpu.allocate(100 * MIB))
        report(*logits[-1])  # @logits
    for block in logits[1:] if is_fragmented else []:
        gpu.free(block)
    full(512 * MIB, gpu.allocated, gpu.reserved, gpu.device)  # @full
    time.sleep(0.5)
    sys.exit("CUDA out of memory")


def main(mode, layers, last_step=50):
    gpu, cpu, prefetched = Allocator(CUDA | 1 << 8), Allocator(CPU), collections.deque()
    print("ready", flush=True)
    for step in paced(10):
        activations = list(forward(gpu, int(layers)))
        prefetched.append(gpu.allocate(32 * MIB))
        report(*prefetched[-1])  # @batch
        report(*cpu.allocate(64 * MIB))  # @host
        if mode == "keeps":
            report(*gpu.allocate(2 * MIB))  # @kept
        if mode == "fragments":
            activations.append(gpu.allocate(5 * MIB + 512 * step))
            report(*activations[-1])  # @ragged
        if mode in ("overflows", "splinters") and step == int(last_step):
            run_out(gpu, mode == "splinters")
        for block in activations + ([prefetched.popleft()] if len(prefetched) > 3 else []):
            gpu.free(block)


if __name__ == "__main__":
    main(*sys.argv[1:])
