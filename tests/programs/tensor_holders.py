"""Keeps a view of one large tensor each step, and ten scalar tensors."""

import torch
from shapes import paced

scalars, slices = [], []
print("ready", flush=True)
for _ in paced(16):
    slices.append(torch.ones(65536)[:4])
    scalars.extend(torch.ones(1) for _ in range(10))
