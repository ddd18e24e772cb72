"""Threads that miss together share one compile, and nobody ever runs the wrong graph."""

import functools
import gc
import inspect
import random
import sys
import threading
import weakref

import pytest
import torch
from support import LONG, Pause, Task, on_thread, together
from torch._dynamo import config
from torch_support import TORCH, Backend, miss_together, new_function

import autopatch


def burst(*calls):
    return [task.result() for task in miss_together([functools.partial(*call) for call in calls])]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.on_stock("FailOnRecompileLimitHit")
def test_one_compile_and_every_waiter_runs_it(fullgraph):
    backend = Backend()
    function = torch.compile(new_function(), backend=backend, fullgraph=fullgraph)
    assert burst(*((function, torch.tensor([float(n)])) for n in range(12))) == list(range(1, 13))
    assert len(backend.graphs) == 1
    assert len(backend.runs) == 12
    counts = autopatch.report()["functions"][-1]
    assert counts["compiles"] == 1
    assert counts["duplicates_avoided"] == 11


def test_waiters_spend_neither_limit():
    config.recompile_limit = config.accumulated_recompile_limit = 4
    backend = Backend()
    function = torch.compile(new_function(), backend=backend, dynamic=False)
    for size in range(2, 6):
        burst(*[(function, torch.ones(size))] * 6)
    assert len(backend.graphs) == 4
    assert len(backend.runs) == 24
    function(torch.ones(9))
    assert len(backend.graphs) == 4  # and the limits still hold


def scaled(x, scale, flag):
    return x * scale + x.shape[0] if flag else x - scale


def test_each_variant_gets_its_own_code():
    config.recompile_limit, backend = 20, Backend()
    function = torch.compile(scaled, backend=backend, dynamic=False)
    variants = [
        (torch.ones(size, dtype=dtype), scale, flag)
        for size, dtype in ((2, torch.float32), (3, torch.float32), (2, torch.int64))
        for scale in (2, 5)
        for flag in (True, False)
    ]
    for got, variant in zip(burst(*((function, *variant) for variant in variants * 2)), variants * 2, strict=True):
        torch.testing.assert_close(got, scaled(*variant))
    assert len(backend.graphs) == len(variants)


def test_each_backend_gets_its_own_code():
    def adding(amount):
        return lambda graph, _: compiles.append(amount) or (lambda x: (graph(x)[0] + amount,))

    compiles, plain = [], new_function()
    functions = [torch.compile(plain, backend=adding(amount)) for amount in (10, 20)] * 3
    assert burst(*((function, torch.zeros(1)) for function in functions)) == [11, 21] * 3
    assert sorted(compiles) == [10, 20]


def test_each_threads_grad_mode_and_autocast_get_their_own_code():
    backend = Backend(then="aot_eager")
    function = torch.compile(lambda x: x @ x, backend=backend)

    def call(grad, autocast):
        with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=autocast):
            result = function(torch.ones(2, 2, requires_grad=True))
        return result.requires_grad, result.dtype == torch.bfloat16

    modes = [(False, False), (True, False), (True, True), (False, True)] * 2
    assert burst(*((call, *mode) for mode in modes)) == modes
    assert len(backend.graphs) == 4


class Scale(torch.nn.Module):
    def __init__(self, factor, weight):
        super().__init__()
        self.factor, self.weight = factor, torch.nn.Parameter(torch.tensor(float(weight)))

    def forward(self, x):
        return x * self.factor * self.weight


def test_each_module_keeps_its_own_weights_and_attributes():
    backend = Backend()
    models = [torch.compile(Scale(*values), backend=backend, dynamic=False) for values in ((2, 1), (2, 10), (3, 1))]
    assert burst(*((model, torch.ones(1)) for model in models * 2)) == [2, 20, 3] * 2
    assert len(backend.graphs) == 2


def test_closures_keep_their_own_cells():
    def closure(amount):
        return torch.compile(lambda x: x + amount, backend=backend, dynamic=False)

    backend = Backend()
    assert burst(*((closure(amount), torch.zeros(1)) for amount in (1, 2, 1, 2))) == [1, 2, 1, 2]
    assert len(backend.graphs) == 2


@pytest.mark.skipif("isolate_recompiles" not in inspect.signature(torch.compile).parameters, reason="a newer feature")
def test_isolated_regions_get_their_own_code():
    backend, plain = Backend(), new_function()
    regions = [torch.compile(plain, backend=backend, isolate_recompiles=True) for _ in range(2)]
    assert burst(*((region, torch.ones(1)) for region in regions * 3)) == [2] * 6
    assert len(backend.graphs) == 2


def test_threads_that_train_share_one_forward_and_get_their_own_gradients():
    def gradient(value):
        x = torch.tensor([float(value)], requires_grad=True)
        return torch.autograd.grad(function(x), x)[0].item()

    backend = Backend(then="aot_eager")
    function = torch.compile(lambda x: (x * x).sum(), backend=backend)
    assert burst(*((gradient, value) for value in range(6))) == [0, 2, 4, 6, 8, 10]
    assert len(backend.graphs) == 1


@pytest.mark.harmless
def test_with_compiler_collectives_every_miss_compiles():
    def call():
        with config.patch(enable_compiler_collectives=True):
            result = function(torch.ones(1))
            all_done.wait(LONG)  # up to torch 2.11, the first to leave its block would end it for all
            return result

    all_done = threading.Barrier(3)
    function = torch.compile(new_function(), backend=(backend := Backend()))
    assert burst(*[(call,)] * 3) == [2] * 3
    assert len(backend.graphs) == 3


def test_graph_breaks():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    backend = Backend()
    assert burst(*[(torch.compile(broken, backend=backend), torch.ones(1))] * 6) == [4] * 6
    assert len(backend.graphs) == 2
    assert len(backend.runs) == 12


@pytest.mark.harmless
def test_a_failed_compile_reaches_each_caller():
    function = torch.compile(new_function(), backend=Backend(lambda: 1 / 0))
    for task in miss_together([lambda: function(torch.ones(1))] * 4):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
            task.result()


@pytest.mark.harmless
def test_a_warm_call_does_not_wait_for_a_compile_of_the_same_function():
    pause = Pause()
    backend = Backend(lambda: len(backend.graphs) > 1 and pause())
    function = torch.compile(new_function(), backend=backend, dynamic=False)
    function(torch.ones(1))
    cold = Task(function, torch.ones(2))
    with pause:
        assert on_thread(function, torch.ones(1)) == 2
    assert cold.result().tolist() == [2, 2]


def test_a_waiters_entry_never_runs_for_other_inputs_and_reset_clears_it():
    backend = Backend()
    function = torch.compile(scaled, backend=backend, dynamic=False)
    burst(*[(function, torch.ones(1), 2, True)] * 4)
    assert function(torch.ones(1), 3, True) == 4
    assert function(torch.ones(1), 2, False) == -1
    assert len(backend.graphs) == 3
    torch._dynamo.reset()
    assert burst(*[(function, torch.ones(1), 2, True)] * 4) == [3] * 4
    assert len(backend.graphs) == 4


@pytest.mark.harmless
def test_a_module_is_freed_after_a_burst():
    model = Scale(2, 1)
    burst(*[(torch.compile(model, backend="eager"), torch.ones(1))] * 4)
    references = weakref.ref(model), weakref.ref(model.weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
@pytest.mark.on_stock("FailOnRecompileLimitHit")
def test_random_traffic_under_a_tiny_switch_interval(seed):
    def client(index):
        rng = random.Random(seed * 100 + index)
        for _ in range(400):
            variant = torch.full((rng.choice([2, 3]),), rng.random()), rng.choice([2, 5]), rng.random() < 0.5
            assert torch.equal(function(*variant), scaled(*variant))

    config.recompile_limit, backend = 256, Backend()
    function = torch.compile(scaled, backend=backend, dynamic=False, fullgraph=bool(seed))
    sys.setswitchinterval(1e-5)
    together(8, client)
    assert len(backend.runs) == 3200
    if TORCH < (2, 10):
        pytest.skip("results are right, but this release's lookups can miss a warm entry; see docs/limits.md")
    assert len(backend.graphs) == 8


def test_compiled_code_is_freed_as_on_stock():
    def survivors(threads):
        backend = Backend()
        burst(*[(torch.compile(new_function(), backend=backend), torch.ones(1))] * threads)
        reference = weakref.ref(backend.graphs.pop())
        assert not backend.graphs
        torch._dynamo.reset()
        del backend
        gc.collect()
        return reference() is not None

    ours = survivors(4)
    autopatch.uninstall()
    assert ours == survivors(1)
