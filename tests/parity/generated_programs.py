"""Seeded programs that nest traces, compiles and tunings, and hand each level to another thread in some way."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from support import on_thread
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import Backend, new_function, tuned

X = torch.ones(1)


def in_symbolic_trace(inside):
    return torch.fx.symbolic_trace(lambda x: (inside(), x + 1)[1]).code.split()


def in_make_fx(inside):
    return make_fx(lambda x: (inside(), x * 3)[1])(X).code.split()


def in_compile(inside):
    return torch.compile(new_function(), backend=Backend(inside), dynamic=False)(X)


def in_tuning(inside):
    kernel = tuned(lambda x, n, B: (inside(), print(kernel.nargs["n"]), B)[2], blocks=(16, 32))
    return kernel.run(None, 7), kernel.run(None, 7)


def look():
    traced = getattr(torch.fx._symbolic_trace, "_is_fx_tracing_flag", None)
    return torch.compiler.is_compiling(), torch.compiler.is_exporting(), traced, torch.get_default_dtype()


def play(seed):
    def in_new_pool(step):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(step).result()

    def make(depth, may_compile):
        """A step. On stock, nothing can compile inside a compile's helper or a trace."""
        hand = rng.choice([lambda step: step(), on_thread, in_new_pool, lambda step: running.submit(step).result()])
        kind = (
            rng.choice([in_symbolic_trace, in_make_fx, in_tuning, *[in_compile] * 2 * may_compile]) if depth else None
        )
        if kind is None:
            return lambda: print(hand(look))
        inside = make(depth - 1, may_compile and kind is in_tuning)
        return lambda: print(kind.__name__, hand(lambda: kind(inside)))

    rng, running = random.Random(seed), ThreadPoolExecutor(8)
    for _ in range(4):
        make(rng.randint(1, 3), True)()
        print(look())


def programs():
    torch.compile(new_function(), backend="aot_eager")(X)  # pays for torch's lazy imports once
    return {seed: functools.partial(play, seed) for seed in range(16)}
