"""A custom op whose result depends on the thread that calls it."""

import threading

import torch

REQUEST = threading.local()


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * REQUEST.scale


scaled.register_fake(torch.empty_like)
