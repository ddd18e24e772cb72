"""Two compiled training steps for a GPU, whose results depend on inductor's choices and on no atomics."""

import hashlib
import json

import torch
import torch._inductor
from torch import nn
from torch.nn import functional

import autopatch

MODES = ("default", "max-autotune-no-cudagraphs")


class LongRows(nn.Module):
    shape = (2048, 16384)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(self.shape[1]))

    def forward(self, x):
        y = functional.rms_norm(x, self.weight.shape, self.weight)
        return (y.log_softmax(1) * x).sum(1).mean() + y.var(1).sum() + y.sum(0).square().mean()


class Transformer(nn.Module):
    """It takes vectors, since an embedding's backward adds with atomics, as fused attention's does."""

    shape = (16, 256, 512)

    def __init__(self, width=512, layers=2, classes=1001):  # so many classes that inductor asks whether to pad
        super().__init__()
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 3), "down": (3, 1)}
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {name: nn.Linear(width * i, width * o, bias=False) for name, (i, o) in sizes.items()}
                | {"norm1": nn.LayerNorm(width), "norm2": nn.LayerNorm(width)}
            )
            for _ in range(layers)
        )
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            for layer in self.layers:
                q, k, v = layer.qkv(layer.norm1(x)).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
                weights = (
                    (q @ k.mT).float().mul(0.125).tanh().softmax(-1)
                )  # tanh keeps it from becoming fused attention
                x = x + layer.out((weights @ v).transpose(1, 2).flatten(2))
                x = x + layer.down(functional.gelu(layer.up(layer.norm2(x))))
            return -self.head(x).float().log_softmax(-1)[..., 0].mean()


def training_step(kind, mode, **options):
    """Returns a function that gives the loss and all gradients."""
    torch.manual_seed(0)
    model, x = kind().cuda(), torch.randn(kind.shape).cuda().requires_grad_()
    # Four Triton templates for each matmul, not twenty, or a cold start takes five minutes more.
    options |= torch._inductor.list_mode_options(mode) | {"test_configs.max_mm_configs": 4}
    forward, leaves = torch.compile(model, options=options, dynamic=False), [x, *model.parameters()]

    def step():
        loss = forward(x)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return step


def print_digests():
    from torch._dynamo.utils import counters

    digests = {}
    for kind in (LongRows, Transformer):
        for mode in MODES:
            data = b"".join(tensor.cpu().numpy().tobytes() for tensor in training_step(kind, mode)())
            digests[f"{kind.__name__}, {mode}"] = hashlib.sha256(data).hexdigest()[:8]
    timings = sum(count for name, count in counters["inductor"].items() if name.startswith("benchmarking."))
    print(json.dumps({"digests": digests, "timings": timings, "unmatched": autopatch.report()["unmatched_pins"]}))
