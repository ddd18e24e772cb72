"""Launches of a real 7-argument kernel on a GPU."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import torch
import triton
import triton.language as tl

from .measure import OURS, STOCK, add_global_lock, call, serve, show, show_all, side_by_side

LOCK, BARE = "global lock", "bare JIT launch"


@triton.jit
def blend(a, b, c, out, n, left, right, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    mixed = tl.load(a + at, mask=at < n) * left + tl.load(b + at, mask=at < n) * right
    tl.store(out + at, mixed + tl.load(c + at, mask=at < n), mask=at < n)


def autotuned(blocks, warps=(4,)):
    configs = [triton.Config({"B": block}, num_warps=count) for block in blocks for count in warps]
    return triton.autotune(configs, key=["n"])(blend)


def launchers(contender):
    if contender == LOCK:
        add_global_lock()
    x, tuned = torch.ones(128, device="cuda"), autotuned((128, 256))
    kernel, extra = (blend, tuned.configs[0].all_kwargs()) if contender == BARE else (tuned, {})
    return (
        lambda: kernel[(1,)](x, x, x, x, 128, 0.0, 0.0, **extra),
        lambda: kernel[(1,)](a=x, b=x, c=x, out=x, n=128, left=0.0, right=0.0, **extra),
    )


def warm_launches(contender):
    @contextmanager
    def case(function):
        function()
        torch.cuda.synchronize()
        yield function

    def from_eight_threads():
        list(pool.map(lambda _: [positional() for _ in range(125)], range(8)))

    (positional, by_keyword), pool = launchers(contender), ThreadPoolExecutor(8)
    serve(
        {
            "warm launch, positional": lambda: case(positional),
            "warm launch, by keyword": lambda: case(by_keyword),
            "1,000 warm launches from 8 threads": lambda: case(from_eight_threads),
        }
    )


def worst_wait(contender):
    """In milliseconds: the median, over five tunings by another thread, of a warm launch's longest wait."""
    warm, x, worst = launchers(contender)[0], torch.ones(4096, device="cuda"), []
    warm()
    for _ in range(6):
        cold = autotuned((512, 1024, 2048), (2, 4))
        tuning, waits = ThreadPoolExecutor(1).submit(cold[(1,)], x, x, x, x, 4096, 0.0, 0.0), [0.0]
        while not tuning.done():
            start = time.perf_counter()
            warm()
            waits.append(time.perf_counter() - start)
            time.sleep(0.001)
        worst.append(max(waits) * 1000)
    return median(worst[1:])  # the first tuning also compiles


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "Triton", triton.__version__)
    results = side_by_side(warm_launches, [OURS, LOCK, BARE], processes=4, rounds=15)
    show_all(results, {name: 1 if "threads" in name else 0.94 if "keyword" in name else 0.89 for name in results})
    with tempfile.TemporaryDirectory() as cache:
        waits = {contender: call(worst_wait, contender, TRITON_CACHE_DIR=cache) for contender in (STOCK, OURS, LOCK)}
    for contender, target in ((OURS, 2), (LOCK, None)):
        note = f"{waits[contender]:.1f} against {waits[STOCK]:.1f} ms"
        show(f"worst wait while another thread tunes: {contender}", waits[contender] / waits[STOCK], target, note)
