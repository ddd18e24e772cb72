"""A warm call of a compiled 6-layer GPT-2 on a GPU: 16 tokens in half precision, so launches are all that counts."""

import os
from contextlib import nullcontext

from .measure import OURS, call, serve, show_all, side_by_side


def gpt2(**options):
    import torch
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(0)
    model = GPT2Model(GPT2Config(n_layer=6, use_cache=False)).half().cuda().eval().requires_grad_(False)
    return torch.compile(lambda ids: model(ids).last_hidden_state, dynamic=False, **options)


def fill_caches(contender, mode="default"):
    """So that the contenders' processes do not all compile at once, and all run the same kernels."""
    import torch

    gpt2(mode=mode)(torch.ones(1, 16, dtype=torch.long, device="cuda"))


def warm_calls(contender):
    import torch

    model, ids = gpt2(mode="default"), torch.ones(1, 16, dtype=torch.long, device="cuda")
    model(ids)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the contenders do
    serve({"warm GPT-2 under inductor": lambda: nullcontext(lambda: model(ids))})


def main():
    call(fill_caches, OURS)
    measure()


def measure():
    show_all(side_by_side(warm_calls, [OURS], processes=5, rounds=50), {"warm GPT-2 under inductor": 1.01})
