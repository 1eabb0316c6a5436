"""Keeps a 4 MiB CUDA tensor and 1 MiB of pinned memory ten times a second.

Answers each line of input with PyTorch's totals.
"""

import sys
import threading
import time

import torch


def answer():
    for _ in sys.stdin:
        print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), flush=True)


model, outputs, staged = torch.nn.Linear(1024, 1024).cuda(), [], []
model(torch.randn(1024, 1024, device="cuda")).sum().backward()
threading.Thread(target=answer, daemon=True).start()
print("ready", flush=True)
for _ in range(600):
    activations = model(torch.randn(1024, 1024, device="cuda"))
    activations.sum().backward()
    outputs.append(activations.detach().clone())  # @kept
    staged.append(torch.empty(1 << 20, dtype=torch.uint8, pin_memory=True))  # @pinned
    time.sleep(0.1)
