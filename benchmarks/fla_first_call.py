"""The first call of fla-core's chunk_gated_delta_rule, with its result cache off."""

import resource
import tempfile
import time

from .measure import OURS, STOCK, call, show


def first_call(contender):
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    import autopatch

    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, 128, 2, 64, device="cuda"), dim=-1).bfloat16()
    g, beta = torch.rand(2, 1, 128, 2, device="cuda")
    start = time.perf_counter()
    chunk_gated_delta_rule(q, k, v, g=-g, beta=beta.bfloat16())
    torch.cuda.synchronize()
    seconds, tuned = time.perf_counter() - start, sum(kernel["tuned"] for kernel in autopatch.report()["kernels"])
    return seconds, tuned, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    with tempfile.TemporaryDirectory() as folder:

        def measure(contender, cache, **variables):
            return call(first_call, contender, FLA_CACHE_RESULTS=0, TRITON_CACHE_DIR=f"{folder}/{cache}", **variables)

        stock, pins = measure(STOCK, "stock"), f"{folder}/pins"
        for label, target, cache, variables in (
            ("empty caches", 0.35, "ours", {}),
            ("kernels cached", None, "ours", {"AUTOPATCH_RECORD": pins}),
            ("kernels cached, pins", None, "ours", {"AUTOPATCH_PINS": pins}),
            ("empty caches, pins", None, "pinned", {"AUTOPATCH_PINS": pins}),
        ):
            seconds, tuned, megabytes = measure(OURS, cache, **variables)
            note = f"{seconds:.1f} against {stock[0]:.1f} s; {tuned} tuned; peak {megabytes} against {stock[2]} MB"
            show(f"fla's first call, {label}, to stock's with none", seconds / stock[0], target, note)
