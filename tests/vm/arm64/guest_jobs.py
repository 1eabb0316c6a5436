"""Jobs for an emulated processor, chosen by the first argument."""

import os
import sys
import threading
import time

from shapes import MIB, paced


def crowd():
    """The thread that leaks is the last of more than the kernel program would search."""
    for _ in range(80):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    print("ready", flush=True)
    kept = []
    for step in paced(8):
        kept.append(b"c" * (step % 2 + MIB // 2))  # @crowd


def copying():
    table = bytearray(b"t" * (256 * MIB))
    if os.fork():
        print("ready", flush=True)
        os.wait()
    for step in paced(64, 60):
        table[step << 16] = 0  # @copying


def training():
    import torch

    torch.set_num_threads(1)
    weights, total = torch.ones(MIB // 4, requires_grad=True), 0
    for step in paced(4, 600):
        activation = weights * step  # @activation
        total = total + activation.square().sum()  # @total
        if step == 31:
            print("ready", flush=True)


globals()[sys.argv[1]]()
