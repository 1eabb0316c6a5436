"""Each step keeps 256 KiB in three ways: by a view, in a running sum's graph, and in one longer tensor."""

import torch
from shapes import paced

torch.set_num_threads(1)
weight, total, history, slices = torch.ones(65536, requires_grad=True), 0, torch.ones(1), []
print("ready", flush=True)
for _ in paced(4):
    slices.append(torch.ones(65536)[:4])
    total += (weight * torch.ones(65536)).sum()
    history = torch.cat([history, torch.ones(65536)])
