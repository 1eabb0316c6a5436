"""Keeps gradients that a thread of the autograd engine makes, as it does for CUDA, while this one waits.

Without a GPU the engine hands work to such a thread only when backward passes nest more than 60 deep."""

import os

import torch
from shapes import MIB, paced

MAX_DEPTH = 60
weights, kept = torch.ones(MIB // 4, requires_grad=True), []


def keep_gradients():
    print("ready", flush=True)
    for _ in paced(8):
        kept.append(torch.autograd.grad((weights * 3).sum(), weights))  # @waits
    os._exit(0)


class Nest(torch.autograd.Function):
    @staticmethod
    def forward(context, value, depth):
        context.depth = depth
        return value.clone()

    @staticmethod
    @torch.enable_grad()
    def backward(context, gradient):
        if context.depth == MAX_DEPTH:
            keep_gradients()
        nest(context.depth + 1)


def nest(depth):
    Nest.apply(torch.ones((), requires_grad=True), depth).backward()


torch.set_num_threads(1)
nest(0)
