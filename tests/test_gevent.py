"""Under gevent, which replaces threading's primitives, whichever of it and torch is imported first."""

import functools
import time

import operations
import pytest
from simulated_device import graphed
from support import code_to_call, fork, python, release
from test_neighbours import all_works, limit, needs
from torch._dynamo import config

pytestmark = pytest.mark.slow
each_order = pytest.mark.parametrize(
    "before", ["", "import torch._dynamo, triton;"], ids=["gevent first", "torch first"]
)


def patch_and_call(before, function):
    code = f"{before} import gevent.monkey; gevent.monkey.patch_all(); {code_to_call(function)}"
    # Stock torch 2.8 starts its compile workers as inductor is imported, and blocks every greenlet to read from them.
    return python(code, TORCHINDUCTOR_COMPILE_THREADS=1 if release("torch") < (2, 9) else None)


def under_gevent():
    import gevent

    all_works()
    gevent.spawn(setattr, config, "recompile_limit", 30).get()
    assert limit() == 30
    assert gevent.spawn(limit).get() == 30
    assert gevent.get_hub().threadpool.apply(limit) == 30


@needs("gevent")
@each_order
def test_gevent(before):
    patch_and_call(before, under_gevent)


def greenlets_and_threads_compile():
    import gevent

    def all_three():
        pause = functools.partial(time.sleep, 0.02)  # lets the other greenlets in
        operations.compile_(pause), operations.in_hook(pause)
        return True

    def worker():
        pool = gevent.get_hub().threadpool
        jobs = [gevent.spawn(all_three) for _ in range(3)]
        in_greenlets = [job.get() for job in jobs]
        jobs = [pool.spawn(operations.in_hook, int) for _ in range(3)] + [
            pool.spawn(operations.trace) for _ in range(3)
        ]
        graph = graphed()
        answers = [pool.apply(graph, (value,)) for value in range(3)] + [graph(3)]
        return in_greenlets, [job.get() for job in jobs], [answer[0].item() for answer in answers]

    operations.compile_()
    assert fork(worker)() == worker() == ([True] * 3, [None] * 6, [1, 2, 3, 4])


@needs("gevent")
@each_order
@pytest.mark.matrix
def test_gevents_greenlets_and_thread_pool_also_after_a_fork(before):
    assert "autopatch" not in patch_and_call(before, greenlets_and_threads_compile).stderr
