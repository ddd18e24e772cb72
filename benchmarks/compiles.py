"""Warm compiled calls, and eight threads that bring a real model the same three new lengths."""

import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from statistics import median

from .measure import OURS, STOCK, call, serve, show, show_all, side_by_side

QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": 1, "TORCH_LOGS": "-dynamo"}


def from_threads(count, function):
    line = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: (line.wait(), function()), range(count)))


def warm_calls(contender):
    import torch

    torch.set_num_threads(1)
    functions = {
        "warm x + 1": torch.compile(lambda x: x + 1),
        "warm x + 1, fullgraph=True": torch.compile(lambda x: x + 1, fullgraph=True),
        "warm x + 1, dynamic=False": torch.compile(lambda x: x + 1, dynamic=False),
        "warm x + 1, dynamic=False, after 7 bursts": (busy := torch.compile(lambda x: x + 1, dynamic=False)),
    }
    for size in range(2, 9):
        # Stock would spend its limit on such bursts, so it gets the same seven graphs from one thread.
        from_threads(16 if contender == OURS else 1, lambda size=size: busy(torch.ones(size)))
    x = torch.ones(2)
    serve({name: lambda f=function: (f(x), nullcontext(lambda: f(x)))[1] for name, function in functions.items()})


def answer_new_lengths(contender, backend, threads, lengths=(5, 7, 9)):
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval().requires_grad_(False)
    embed = torch.compile(lambda ids: model(ids).last_hidden_state, backend=backend, dynamic=False)
    embed(torch.ones(1, 4, dtype=torch.long))  # torch's one-time set-up is not what is measured
    start = time.perf_counter()
    from_threads(threads, lambda: [embed(torch.ones(1, length, dtype=torch.long)) for length in lengths])
    return time.perf_counter() - start, torch._dynamo.utils.counters["stats"]["unique_graphs"] - 1


def warm():
    results = side_by_side(warm_calls, [OURS], processes=5)
    show_all(results, {"warm x + 1": 1.02} | {name: 1.05 for name in results if "dynamic" in name})


def crowd(backend, seeded):
    """Each process begins with a cache that has the warm-up's graph alone."""

    def measure(contender, threads):
        with tempfile.TemporaryDirectory() as kept:
            shutil.copytree(seeded, f"{kept}/cache")
            result = call(answer_new_lengths, contender, backend, threads, TORCHINDUCTOR_CACHE_DIR=seeded, **QUIET)
            shutil.rmtree(seeded)
            shutil.move(f"{kept}/cache", seeded)  # cached graphs know their folder's path
            return result

    call(answer_new_lengths, STOCK, backend, 1, (), TORCHINDUCTOR_CACHE_DIR=seeded, **QUIET)
    rounds = [(measure(STOCK, 1), measure(OURS, 8), measure(STOCK, 8)) for _ in range(3)]
    for column, contender, target in ((1, OURS, 1.3), (2, STOCK, None)):
        ratios = sorted(row[column][0] / row[0][0] for row in rounds)
        seconds = median(row[column][0] for row in rounds)
        note = f"{seconds:.1f} s; {ratios[0]:.2f} to {ratios[-1]:.2f}; graphs {[row[column][1] for row in rounds]}"
        show(f"MiniLM on {backend}, 8 threads to stock's 1: {contender}", median(ratios), target, note)


def crowded():
    for backend in ("inductor", "aot_eager"):
        with tempfile.TemporaryDirectory() as seeded:
            crowd(backend, seeded)


def main():
    warm(), crowded()
