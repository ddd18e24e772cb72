"""Assigning a setting, `config.patch` and `triton.set_allocator`: on the main thread, on a worker, and beside many."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from .measure import OURS, serve, show, show_all, side_by_side

TARGETS = {"assign": 3, "patch, new": 1.5, "patch, reused": 1.5}


def on_main(contender):
    import triton
    from torch._dynamo import config

    def assign():
        config.repro_level = 3
        config.repro_level = 4

    def enter_and_leave(patch):
        with patch:
            pass

    reused = config.patch(verbose=True)
    cases = {
        "assign": assign,
        "patch, new": lambda: enter_and_leave(config.patch(verbose=True)),
        "patch, reused": lambda: enter_and_leave(reused),
        "set_allocator": lambda: triton.set_allocator(lambda size, alignment, stream: None),
    }
    serve({name: lambda function=function: nullcontext(function) for name, function in cases.items()})


def on_a_worker(contender):
    ThreadPoolExecutor(1).submit(on_main, contender).result()


def beside_500_threads(contender):
    for _ in range(500):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    on_a_worker(contender)


def cache_keys(contender):
    """With no setting changed in between."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    cases = {"get_hash": dynamo.get_hash, "save_config_portable": inductor.save_config_portable}
    serve({name: lambda function=function: nullcontext(function) for name, function in cases.items()})


def keys():
    show_all(side_by_side(cache_keys, [OURS], processes=1), {"get_hash": 2, "save_config_portable": 2})


def main():
    keys()
    for worker in (on_main, on_a_worker, beside_500_threads):
        where = worker.__name__.replace("_", " ")
        results = side_by_side(worker, [OURS], processes=1)
        show(f"set_allocator, {where}, µs", results.pop("set_allocator")[OURS][1], 3)
        show_all(
            {f"{name}, {where}": by for name, by in results.items()}, {f"{n}, {where}": t for n, t in TARGETS.items()}
        )
