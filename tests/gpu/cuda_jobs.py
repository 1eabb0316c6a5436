"""Training on a real GPU, ten steps a second, with the fault that the argument names."""

import functools
import sys
import time

import torch

MIB = 1 << 20
model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
kept = []


def batch():
    return torch.randn(1024, 1024, device="cuda")  # @batch


@functools.cache
def encoder():
    return torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 12).cuda()


def healthy(step):
    model(batch()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def outputs(step):
    healthy(step)
    kept.append(batch().clone())  # @outputs


def gradients(step):
    loss = model(batch()).square().mean()
    kept.append(torch.autograd.grad(loss, model[0].weight))  # @gradients


def graphs(step):
    healthy(step)
    saved = batch()
    kept.append((saved * model[0].weight).sum())  # @graphs


def fragments(step):
    """Each second's request is larger than every block in the cache."""
    healthy(step)
    torch.empty((20 + step // 10 * 2) * MIB, dtype=torch.uint8, device="cuda")  # @fragments


def overflows(step):
    healthy(step)
    torch.cuda.set_per_process_memory_fraction(2048 * MIB / torch.cuda.mem_get_info()[1])
    if step == 50:
        kept.append(torch.empty(1200 * MIB, dtype=torch.uint8, device="cuda"))  # @logits
    if step == 70:
        torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")  # @full


def transformer(step):
    """Too slow for its pace, so that a scan finds it anywhere in a step."""
    output = encoder()(torch.randn(64, 512, 512, device="cuda"))
    output.square().mean().backward()
    kept.append(output[0].detach().clone())  # @transformer


def main(run_step, steps=1200):
    run_step(0)
    print("ready", flush=True)
    began = time.monotonic()
    for step in range(1, int(steps)):
        run_step(step)
        time.sleep(max(0, began + step / 10 - time.monotonic()))


main(globals()[sys.argv[1]], *sys.argv[2:])
