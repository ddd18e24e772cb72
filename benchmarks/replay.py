"""A compiled training step on a GPU: replayed from pins, tuned by stock, and in torch's deterministic mode."""

import os
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

from .measure import OURS, ROOT, STOCK, call, serve, show, show_all, side_by_side

DETERMINISTIC = "torch's deterministic mode"
FOLDER = "BENCHMARK_FOLDER"


def steps(contender, role):
    """{name: step}, and the seconds that each first call took."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{os.environ[FOLDER]}/{role.split()[0][:5]}"
    os.environ["AUTOPATCH_RECORD" if role == "recorder" else "AUTOPATCH_PINS"] = f"{os.environ[FOLDER]}/pins"
    sys.path.append(str(ROOT / "tests"))
    import torch
    from training_steps import MODES, LongRows, Transformer, training_step

    def finished(step):
        step()
        torch.cuda.synchronize()

    made, seconds = {}, {}
    for kind in (LongRows, Transformer):
        for mode in MODES:
            step = partial(finished, training_step(kind, mode, deterministic=contender == DETERMINISTIC))
            name, began = f"{kind.__name__}, {mode.removesuffix('-no-cudagraphs')}", time.perf_counter()
            step()
            made[name], seconds[name] = step, time.perf_counter() - began
    return made, seconds


def first_calls(contender, role):
    return steps(contender, role)[1]


def warm_steps(contender):
    made = steps(contender, contender)[0]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the contenders do
    serve({name: partial(nullcontext, step) for name, step in made.items()})


def main():
    with tempfile.TemporaryDirectory() as os.environ[FOLDER]:
        # One at a time: a neighbour on the GPU would spoil the tuning that is compared.
        recorded, stock, replayed = (
            call(first_calls, *pair) for pair in ((OURS, "recorder"), (STOCK, STOCK), (OURS, OURS))
        )
        for what, seconds in (("recording", recorded), ("replay", replayed)):
            for name, own in seconds.items():
                show(f"first call, {name}: {what}", own / stock[name], note=f"{own:.1f} against {stock[name]:.1f} s")
        show_all(side_by_side(warm_steps, [OURS, DETERMINISTIC], processes=2), dict.fromkeys(stock, 1.02))
