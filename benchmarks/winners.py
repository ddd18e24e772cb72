"""Tuning a new key with warm binaries: how long it takes, and how good its winners are. Needs fla-core and Liger.

One process tunes each kernel with autopatch uninstalled and installed, in turn. Each config's true time is the median
of a long run in which all configs take turns, in a shuffled order.
"""

import os
import random
import time
from statistics import mean, median

import torch
import triton
import triton.language as tl

import autopatch

from .cold_start import new_kernel
from .measure import show

ROUNDS = 2


@triton.jit
def norm(x, out, n, B: tl.constexpr):
    row, squares = tl.program_id(0).to(tl.int64) * n, tl.zeros((B,), tl.float32)
    for start in range(0, n, B):
        value = tl.load(x + row + start + tl.arange(0, B), mask=start + tl.arange(0, B) < n, other=0).to(tl.float32)
        squares += value * value
    tl.store(out + tl.program_id(0), tl.sqrt(tl.sum(squares)))


def launch_ours():
    for n in (256, 1024, 2048, 4096, 8192, 10240):
        new_kernel(0, n).launch()
    configs = [triton.Config({"B": 256 << i}, num_warps=warps) for i in range(4) for warps in (2, 4, 8)]
    for rows, n in ((128, 1024), (2048, 4096), (8192, 8192), (32768, 16384), (131072, 32768)):
        x = torch.randn(rows, n, dtype=torch.float16, device="cuda")
        triton.autotune(configs, ["n"])(norm)[(rows,)](x, x.new_empty(rows), n)


def launch_libraries():
    from fla.ops.simple_gla import chunk_simple_gla
    from liger_kernel.ops.dyt import LigerDyTFunction

    for rows in (4096, 131072):
        x = torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        weights = [torch.ones(size, device="cuda", requires_grad=True) for size in (1, 2048, 2048)]
        LigerDyTFunction.apply(x, *weights).sum().backward()
    for length in (1024, 16384):
        q, k, v = torch.randn(3, 2, length, 8, 128, device="cuda").bfloat16()
        chunk_simple_gla(q, k, v, g=-torch.rand(2, length, 8, device="cuda"))


def launches():
    """Each autotuned launch of the two functions above, as (tuner, args, kwargs)."""
    found, run = [], triton.runtime.Autotuner.run

    def noting(tuner, *args, **kwargs):
        if len(tuner.configs) > 1:
            found.append((tuner, args, kwargs))
        return run(tuner, *args, **kwargs)

    triton.runtime.Autotuner.run = noting
    launch_ours(), launch_libraries()
    triton.runtime.Autotuner.run = run
    return found


def tune(tuner, args, kwargs):
    tuner.cache.clear(), vars(tuner).pop("do_bench", None), torch.cuda.synchronize()
    began = time.perf_counter()
    triton.runtime.Autotuner.run(tuner, *args, **kwargs)
    return time.perf_counter() - began, tuner.best_config


def true_times(tuner, args, kwargs):
    configs = [config for config, times in tuner.configs_timings.items() if times[0] < float("inf")]
    step = sum(tuner.configs_timings[config][0] + 0.1 for config in configs)
    flush, events = torch.empty(2**28, dtype=torch.int8, device="cuda"), {config: [] for config in configs}
    rounds, sample = min(300, max(25, int(800 / step))), random.Random(1).sample
    for config in [config for _ in range(rounds) for config in sample(configs, len(configs))]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        options = config.all_kwargs()
        flush.zero_(), flush.zero_(), start.record()
        tuner.fn.run(*args, **kwargs, **options)
        end.record()
        events[config].append((start, end))
    torch.cuda.synchronize()
    return {config: median(start.elapsed_time(end) for start, end in pairs) for config, pairs in events.items()}


def main():
    os.environ["FLA_CACHE_RESULTS"] = "0"
    rows = []
    for launch in launches():
        stock, ours = [], []
        for _ in range(ROUNDS):
            autopatch.uninstall()
            stock.append(tune(*launch))
            autopatch.install()
            ours += [tune(*launch), tune(*launch)]
        truth = true_times(*launch)
        best = min(truth.values())
        ratio = median(seconds for seconds, _ in ours) / median(seconds for seconds, _ in stock)
        quality = [mean(truth[winner] / best for _, winner in side) for side in (ours, stock)]
        rows.append((best, ratio, *quality))
        note = f"winners {quality[0]:.3f} against {quality[1]:.3f}"
        show(f"{launch[0].base_fn.__name__}, {len(truth)} configs, {best * 1000:.0f} µs", ratio, note=note)
    show("a new key, kernels up to 300 µs, median", median(row[1] for row in rows if row[0] <= 0.3), 0.1)
    show("the same, worst", max(row[1] for row in rows if row[0] <= 0.3))
    ours, stock = (mean(row[column] for row in rows) for column in (2, 3))
    show(f"winners of {len(rows)} pairs, mean, less stock's", ours - stock, 0.02, f"{ours:.3f} against {stock:.3f}")
