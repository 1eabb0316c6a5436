"""Jobs that hold memory, chosen by the first argument. Each prints what it counts itself, as JSON."""

import gc
import json
import os
import sys
import time

MIB = 1 << 20


def ready(**counted):
    print("ready", json.dumps(counted), sep="\n", flush=True)
    time.sleep(300)


def train(model, loss_of):
    import torch

    optimizer = torch.optim.Adam(model.parameters())
    loss_of(model).backward()
    optimizer.step()
    checkpoint = optimizer.state_dict()  # noqa: F841
    loss = loss_of(model)  # noqa: F841
    state = [value for values in optimizer.state.values() for value in values.values()]

    def count(tensors):
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    counted = {
        "parameters": count(model.parameters()),
        "gradients": count(weight.grad for weight in model.parameters()),
        "optimizer_state": count(state),
    }
    del state
    ready(**counted)


def own_model():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 4096))
    train(model, lambda model: model(torch.ones(2048, 1024)).sum())


def hugging_face():
    import torch
    import transformers

    words = torch.arange(64)[None]
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    train(model, lambda model: model(words, labels=words).loss)


def dtypes():
    import torch

    names = "uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 bool bfloat16 float8_e4m3fn"
    typed = [torch.ones(2, 1, 1, 1, 1, MIB // 4).to(getattr(torch, name)) for name in names.split()]  # noqa: F841
    sparse = [torch.eye(9).to_sparse() for _ in range(10)]  # noqa: F841
    ready(dtypes=names.split())


def forks():
    table = [bytes([number]) * MIB for number in range(100)]
    for _ in range(3):
        reader, writer = os.pipe()
        if os.fork() == 0:
            batch = b"b" * (30 * MIB)  # noqa: F841
            os.write(writer, b".")
            time.sleep(300)
        os.read(reader, 1)
    ready(rows=len(table))


class Node:
    def __init__(self):
        self.data, self.callback = b"g" * (MIB // 16), lambda: self


def plain():
    secret = "secret"
    by_user = {secret + str(os.getpid()): secret.encode() * (5 * MIB)}  # noqa: F841
    records = [{"label": number + 1000} for number in range(100_000)]
    recent = records[:]  # noqa: F841
    odd = {sys.intern("<img src=x>\x1b[2J"): b"o" * (9 * MIB)}  # noqa: F841
    gc.disable()
    # So many that their parts lie in the pools in every order.
    for _ in range(320):
        Node()
    ready()


def churn():
    print("ready", flush=True)
    while True:
        rows = [{"text": str(number) * 9, "box": [number]} for number in range(50_000)]
        time.sleep(0.02)
        del rows


def many():
    floats = [number + 0.5 for number in range(17_000_000)]
    ready(bytes=len(floats) * 40)


def near_its_limit():
    table = b"t" * (150 * MIB)  # noqa: F841
    ready()


globals()[sys.argv[1]]()
