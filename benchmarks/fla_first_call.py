"""The first call of fla-core's chunk_gated_delta_rule, with compiled kernels cached and its result cache off."""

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
    return time.perf_counter() - start, sum(kernel["tuned"] for kernel in autopatch.report()["kernels"])


def main():
    with tempfile.TemporaryDirectory() as folder:

        def measure(contender, cache="all", **variables):
            return call(first_call, contender, FLA_CACHE_RESULTS=0, TRITON_CACHE_DIR=f"{folder}/{cache}", **variables)

        cold = measure(OURS, AUTOPATCH_RECORD=f"{folder}/pins")[0]
        stock = measure(STOCK)[0]
        for label, (seconds, tuned), baseline in (
            ("no pins, to stock", measure(OURS), stock),
            ("pins, to stock", measure(OURS, AUTOPATCH_PINS=f"{folder}/pins"), stock),
            ("nothing cached, pins to no pins", measure(OURS, "none", AUTOPATCH_PINS=f"{folder}/pins"), cold),
        ):
            note = f"{seconds:.1f} against {baseline:.1f} s; {tuned} kernels tuned"
            show(f"fla's first call, {label}", seconds / baseline, None, note)
