"""Control: DataLoader workers are forked anew for each 3-second epoch, and dirty inherited pages.
Summed RSS jumps by the parent's size for each, and all of it goes when they end.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0


def paced(hz):
    """Print `ready`, then yield hz steps a second."""
    print("ready", flush=True)
    start = time.monotonic()
    for step in range(int(SECONDS * hz)):
        yield step
        time.sleep(max(0.0, start + (step + 1) / hz - time.monotonic()))


def lengths(documents):
    return torch.tensor([len(document) for document in documents])


def main():
    torch.set_num_threads(1)
    documents = [str(number).ljust(4000, "x") for number in range(6000)]
    loader = DataLoader(documents, batch_size=100, num_workers=2, collate_fn=lengths, multiprocessing_context="fork")
    list(loader)
    batches = iter(loader)
    for _ in paced(20):
        if next(batches, None) is None:
            batches = iter(loader)


if __name__ == "__main__":
    main()
