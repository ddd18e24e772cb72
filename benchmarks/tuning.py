"""The autotuner with no GPU: its own overhead, pin lookups, and store calls of simulated ranks."""

import inspect
import timeit
from contextlib import nullcontext
from functools import partial
from statistics import median
from types import SimpleNamespace

from .measure import OURS, add_global_lock, call, serve, show, show_all, side_by_side


def tuner(timings=lambda: 1.0):
    import triton

    def kernel(): ...

    idle = SimpleNamespace(fn=kernel, arg_names=[*"abcdnmk", "B"], run=lambda *args, **kwargs: None)
    configs = [triton.Config({"B": block}) for block in (16, 32)]
    return triton.autotune(configs, key=["n", "m"], do_bench=lambda call, quantiles: [timings()] * 3)(idle)


def overhead(contender):
    import torch
    from triton.runtime import Autotuner

    if contender == "global lock":
        add_global_lock()

    class CallsSuper(Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    class HasOwnRun(Autotuner):
        run = inspect.unwrap(Autotuner.run)  # as a library that has copied Triton's

    def like_plain(kind):
        return kind(plain.fn, plain.arg_names, plain.configs, plain.keys, None, None, do_bench=plain.do_bench)

    plain, hooked, x = tuner(), tuner(), torch.ones(1)
    for config in hooked.configs:
        config.pre_hook = len
    kernels = {"does nothing": plain, "has a pre_hook": hooked}
    kernels |= {"calls super().run": like_plain(CallsSuper), "has its own run": like_plain(HasOwnRun)}
    launches = {name: partial(kernel.run, x, x, x, x, 1, 2, 3) for name, kernel in kernels.items()}
    serve({f"warm launch of a kernel that {name}": partial(nullcontext, launch) for name, launch in launches.items()})


def lookup_timer(count):
    from autopatch.pins.pin_file import Pin
    from autopatch.pins.pin_table import PinTable

    table = PinTable(Pin(f"app.kernel{n % 10}", (("B", 1),), (("n", n),)) for n in range(count))
    launch = SimpleNamespace(kernel="app.kernel0", key={"n": 0}, dtypes=(), device="")
    return lambda: timeit.timeit(lambda: table.find(launch), number=1000)


def store_calls(contender, ranks, keys=4):
    """Each simulated rank is a tuner of its own. In the worst case all have missed before any has published."""
    from concurrent.futures import ThreadPoolExecutor

    import torch.distributed

    from autopatch.pins import stores

    class Counted:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(store, name)

    store, calls = torch.distributed.HashStore(), []
    stores.connection = lambda: SimpleNamespace(call=lambda operation: operation(Counted()))

    def on_thread(function, *args):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(function, *args).result()

    def start_rank(left, key):
        def start_the_next_while_tuning():
            if left > 1 and not started:
                started.append(True)
                on_thread(start_rank, left - 1, key)
            return 1.0

        started = []
        tuner(start_the_next_while_tuning).run(0, 0, 0, 0, key, 0, 0)

    for key in range(keys):
        start_rank(ranks, key)
    together, calls[:] = len(calls), []
    for key in range(keys):
        for _ in range(ranks):
            tuner().run(0, 0, 0, 0, key, 0, 0)
    return together / ranks / keys, len(calls) / ranks / keys


def warm_launches():
    results = side_by_side(overhead, [OURS, "global lock"], processes=2)
    show_all(results, dict.fromkeys(results, 1.05))


def main():
    warm_launches()
    many, few = lookup_timer(10_000), lookup_timer(10)
    show("pin lookup, 10,000 pins to 10", median(many() / few() for _ in range(50)), 1.1)
    for ranks in (8, 64, 1024):
        racing, late = call(store_calls, OURS, ranks, AUTOPATCH_RANKS="spmd")
        show(f"store calls per rank and key, {ranks} ranks that race", racing, 2, f"ranks that come late: {late:g}")
