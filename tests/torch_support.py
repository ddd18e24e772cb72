"""Backends that count, and Triton's real autotuner around kernels that need no GPU."""

import inspect
import sys
from types import FunctionType, SimpleNamespace

import pytest
import torch
import triton
from support import Task, release

TORCH, TRITON = release("torch"), release("triton")
per_context = pytest.mark.skipif(TORCH < (2, 12), reason="settings are process-wide up to torch 2.11")


class Backend:
    """Counts graphs, and runs of compiled code. `during` is called in each compile."""

    def __init__(self, during=lambda: None, then=None):
        self.graphs, self.runs, self.seen = [], [], []
        self.during, self.then = during, then

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        self.seen.append(self.during())
        code = torch._dynamo.lookup_backend(self.then)(graph, inputs) if self.then else graph.forward
        return lambda *args: (self.runs.append(None), code(*args))[1]


def new_function():
    """`x + 1`, with a cache and limits of its own."""
    return FunctionType((lambda x: x + 1).__code__.replace(), globals())


def everything_patchable():
    """Each attribute of each module that a patch could reach, and of their classes."""
    modules = [m for name, m in sys.modules.items() if name.startswith(("torch", "triton", "threading", "concurrent"))]
    owners = modules + [value for module in modules for value in vars(module).values() if type(value) is type]
    caches = ("_hash_dirty_var", "_get_dict_dirty_keys_var", "_is_dirty")  # we mark them stale on purpose
    found = {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if name not in caches}
    return found | {(id(module), "type"): type(module) for module in modules}


def miss_together(calls):
    """Start each call on a thread, and let none compile until all have missed dynamo's cache."""
    with torch._dynamo.convert_frame.compile_lock:
        tasks = [Task(call) for call in calls]
        for task in tasks:
            task.until_blocked()
    return tasks


def backward_on_autograds_thread(step):
    """Calls `step` in backward passes that are nested so deeply that the engine continues on a C++ thread."""

    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            step()
            if ctx.depth:
                with torch.enable_grad():
                    Nested.apply(torch.ones((), requires_grad=True), ctx.depth - 1).backward()
            return grad, None

    Nested.apply(torch.ones((), requires_grad=True), 70).backward()


class PythonKernel:
    """Stands in for a JIT function: Triton's interpreter is not thread-safe."""

    def __init__(self, function):
        self.fn, self.arg_names = function, list(inspect.signature(function).parameters)

    def run(self, *args, **kwargs):
        return self.fn(*args, **{name: value for name, value in kwargs.items() if name in self.arg_names})


class Timer:
    """A `do_bench` for kernels that return their block size: the one nearest to `favourite` wins."""

    def __init__(self, favourite=32):
        self.favourite, self.timed = favourite, []

    def __call__(self, call, quantiles):
        call()
        # Triton's closure does not return what the kernel did, but it holds the config.
        config = inspect.getclosurevars(call).nonlocals["config"]
        self.timed.append(config)
        return [1.0 + abs(config.kwargs["B"] - self.favourite)] * 3


def block_size(x, n, B):
    return B


def tuned(function=block_size, timer=None, blocks=(16, 32, 64), key=("n",), **options):
    configs = [triton.Config({"B": block}) for block in blocks]
    timer = timer or Timer()
    kernel = triton.autotune(configs, key=list(key), do_bench=timer, **options)(PythonKernel(function))
    kernel.timed = timer.timed
    return kernel


def fake_gpu(on_load=lambda: None):
    """Triton's real JIT, compiler and cache, over a driver that only notes (kind, function handle)."""
    from triton.backends.compiler import GPUTarget

    events = []

    def load_binary(*args):
        on_load()
        events.append(("load", 77))
        return "module", 77, 32, 0, 1024

    utils = SimpleNamespace(
        load_binary=load_binary,
        unload_module=lambda module: events.append(("unload", 77)),
        get_device_properties=lambda device: {"max_shared_mem": 200_000},
    )
    driver = SimpleNamespace(
        utils=utils,
        launcher_cls=lambda source, metadata: lambda *args: events.append(("launch", args[4])),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    return events
