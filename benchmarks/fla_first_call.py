"""The first call of fla-core's chunk_gated_delta_rule, with its result cache off."""

import resource
import tempfile
import time

from .measure import OURS, STOCK, call, result_of, show, start


def first_call(contender):
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    import autopatch

    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, 128, 2, 64, device="cuda"), dim=-1).bfloat16()
    g, beta = torch.rand(2, 1, 128, 2, device="cuda")
    begin = time.perf_counter()
    chunk_gated_delta_rule(q, k, v, g=-g, beta=beta.bfloat16())
    torch.cuda.synchronize()
    seconds, tuned = time.perf_counter() - begin, sum(kernel["tuned"] for kernel in autopatch.report()["kernels"])
    return seconds, tuned, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        options = {"FLA_CACHE_RESULTS": 0}
        stock = start(first_call, STOCK, TRITON_CACHE_DIR=f"{folder}/stock", **options)  # it needs only one core
        pins, rows = f"{folder}/pins", []
        for label, target, cache, variables in (
            ("empty caches", 0.13, "ours", {}),
            ("kernels cached", None, "ours", {"AUTOPATCH_RECORD": pins}),
            ("empty caches, pins", None, "pinned", {"AUTOPATCH_PINS": pins}),
        ):
            rows.append(
                (label, target, *call(first_call, OURS, TRITON_CACHE_DIR=f"{folder}/{cache}", **options, **variables))
            )
        baseline, _, base_megabytes = result_of(stock)
        for label, target, seconds, tuned, megabytes in rows:
            note = (
                f"{seconds:.1f} against {baseline:.1f} s; {tuned} tuned; peak {megabytes} against {base_megabytes} MB"
            )
            show(f"fla's first call, {label}, to stock's with none", seconds / baseline, target, note)
