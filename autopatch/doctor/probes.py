"""The doctor's live probes. Each shows one fault on real torch or Triton, and returns True if it is gone.

The doctor runs this module twice, with autopatch off and on. Every wait is bounded. A probe that needs a GPU
returns None without one.
"""

from __future__ import annotations

import errno
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

ENV_LIMIT = 300  # the doctor sets AUTOPATCH_ACCUMULATED_RECOMPILE_LIMIT to this
_LONG = 20  # seconds, for what must happen
_BRIEF = 0.4  # for what a fix may rightly prevent


class Probe(NamedTuple):
    name: str
    title: str
    patch: str
    run: Callable[[], bool | None]


PROBES: list[Probe] = []


def probe(title: str, patch: str) -> Callable[[Callable[[], bool | None]], None]:
    return lambda function: PROBES.append(Probe(function.__name__, title, patch, function))


class Gate:
    """Stops the first thread that arrives, until the `with` block ends."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.opened = threading.Event()

    def park(self, value: Any = None) -> Any:
        if not self.reached.is_set():
            self.reached.set()
            self.opened.wait(_LONG)
        return value

    def backend(self, graph: Any, _: Any) -> Any:
        return self.park(graph.forward)

    def __enter__(self) -> None:
        self.reached.wait(_LONG)

    def __exit__(self, *_: object) -> None:
        self.opened.set()


def start(function: Callable[..., Any], *args: Any) -> Future[Any]:
    return ThreadPoolExecutor(1).submit(function, *args)


def compiled(backend: Any, **options: Any) -> Any:
    """A compiled `x + 1` with a cache of its own. It claims another file, since dynamo skips autopatch's."""
    import torch

    code = (lambda x: x + 1).__code__.replace(co_filename="probe.py")
    return torch.compile(FunctionType(code, {"__builtins__": __builtins__}), backend=backend, **options)


def tuner(launch: Callable[..., Any], time: Callable[[], float] = float, **options: Any) -> Any:
    """Triton's real autotuner around a Python function."""
    import triton

    def bench(call: Any, quantiles: Any) -> list[float]:
        call()
        return [time()] * 3

    kernel = mock.Mock(["fn", "arg_names", "run"], fn=launch, arg_names=["x", "n", "B"])
    kernel.run = lambda x, n, B, **_: launch(x, n, B)
    return triton.autotune([triton.Config({"B": b}) for b in (1, 2)], key=["n"], do_bench=bench, **options)(kernel)


@probe("A main-thread setting reaches a running pool", "settings-store")
def setting_reaches_pool() -> bool:
    from torch._dynamo import config

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        config.recompile_limit = 84
        return bool(pool.submit(lambda: config.recompile_limit).result() == 84)


@probe("A config.patch goes with a pool task", "settings-threads")
def patch_goes_with_task() -> bool:
    from torch._dynamo import config

    with config.patch(recompile_limit=5):
        return bool(start(lambda: config.recompile_limit).result() == 5)


@probe("A limit that a worker raises is for everyone", "settings-store")
def raised_limit() -> bool:
    from torch._dynamo import config

    config.recompile_limit = 8
    start(setattr, config, "recompile_limit", 33).result()
    return bool(start(lambda: config.recompile_limit).result() == 33)


@probe("A limit from the environment holds on a thread", "settings-env")
def limit_from_environment() -> bool:
    from torch._dynamo import config

    return bool(start(lambda: config.accumulated_recompile_limit).result() == ENV_LIMIT)


@probe("Threads that need the same compile share it", "compile-once")
def compile_once() -> bool:
    import torch

    gate = Gate()
    graphs = []

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return gate.backend(graph, inputs)

    function = compiled(backend)
    calls = [start(function, torch.ones(2)) for _ in range(3)]
    with gate:
        gate.opened.wait(_BRIEF)
    return all(call.result()[0] == 2 for call in calls) and len(graphs) == 1


def read_during_compile(read: Callable[[Any], Any], **options: Any) -> Any:
    import torch

    gate = Gate()
    call = start(compiled(gate.backend, **options), torch.ones(2))
    with gate:
        value = read(torch)
    call.result()
    return value


@probe("is_compiling() is false in other threads", "tracing-flags")
def compiling_flag() -> bool:
    return not read_during_compile(lambda torch: torch.compiler.is_compiling())


@probe("dynamic=False stays on its thread", "dynamic-option")
def dynamic_option() -> bool:
    return bool(read_during_compile(lambda torch: torch._dynamo.config.automatic_dynamic_shapes, dynamic=False))


@probe("A compile's metrics stay on its thread", "compile-metrics")
def compile_metrics() -> bool:
    return not read_during_compile(lambda torch: torch._dynamo.utils.get_metrics_context().in_progress())


@probe("A compile keeps another thread's default dtype", "keep-global-state")
def default_dtype() -> bool:
    import torch

    gate = Gate()
    torch.set_default_dtype(torch.bfloat16)
    call = start(compiled(gate.backend), torch.ones(2))
    with gate:
        torch.set_default_dtype(torch.float32)
    call.exception()
    kept = torch.get_default_dtype() == torch.float32
    torch.set_default_dtype(torch.float32)
    return bool(kept) and call.exception() is None


@probe("A warm call works during another's FX trace", "tracing-flags")
def warm_call_during_trace() -> bool:
    import torch

    gate = Gate()
    warm = compiled("eager")
    warm(torch.ones(2))
    trace = start(torch.fx.symbolic_trace, lambda x: gate.park(x))
    with gate:
        error = start(warm, torch.ones(2)).exception()
    trace.result()
    return error is None


@probe("A new thread gets CUDA graph state", "cudagraph-threads")
def cudagraph_state() -> bool:
    from torch._inductor import cudagraph_trees

    return start(cudagraph_trees.get_container, 0).exception() is None


@probe("Two callers of a CUDA graph keep their answers", "cudagraph-sharing")
def cudagraph_callers() -> bool | None:
    import torch

    if not torch.cuda.is_available():
        return None
    function = compiled("inductor", mode="reduce-overhead")
    x = torch.zeros(8, device="cuda")
    for _ in range(4):
        mine = function(x)
    return bool(start(function, x + 10).result()[0] == 11 and mine[0] == 1)


@probe("Two tunings keep their own data", "autotune-lock")
def autotune_race() -> bool:
    import torch

    gate = Gate()
    kernel = tuner(lambda x, n, B: gate.park(x).add_(1), restore_value=["x"])
    mine = torch.tensor(100.0)
    theirs = torch.tensor(7000.0)
    calls = [start(kernel.run, mine, 1)]
    with gate:
        calls.append(start(kernel.run, theirs, 2))
        gate.opened.wait(_BRIEF)
    return not any(call.exception() for call in calls) and (mine.item(), theirs.item()) == (101, 7001)


@probe("A warm launch does not wait for a tuning", "autotune-fast-path")
def warm_launch() -> bool:
    gate = Gate()
    warm = tuner(lambda x, n, B: "warm")
    cold = tuner(lambda x, n, B: gate.park())
    warm.run(None, 1)
    start(cold.run, None, 1)
    with gate:
        return bool(start(warm.run, None, 1).result(timeout=2) == "warm")


@probe("A pinned kernel times nothing", "autotune-choice")
def pinned_kernel() -> bool:
    from autopatch import pin

    time = mock.Mock(return_value=1.0)
    kernel = tuner(lambda x, n, B: +B, time)
    pin(kernel, B=2)
    return kernel.run(None, 1) == 2 and not time.called


@probe("A published winner is adopted (spmd)", "autotune-choice")
def adopted_winner() -> bool:
    def launch(x: Any, n: int, B: int) -> int:
        return B

    first = tuner(launch, iter([2.0, 1.0]).__next__)
    second = tuner(launch, iter([1.0, 2.0]).__next__)
    return bool(first.run(None, 1) == second.run(None, 1))


@probe("Triton's allocator reaches a worker", "triton-allocator")
def allocator() -> bool:
    import triton
    from triton.runtime import _allocation

    def allocate() -> Any:
        holder = _allocation._allocator
        return (holder.get() if hasattr(holder, "get") else holder)(8, 8, None)

    triton.set_allocator(lambda size, alignment, stream: size)
    return start(allocate).exception() is None


@probe("A busy cache folder does not fail a write", "triton-cache-io")
def busy_cache() -> bool:
    from triton.runtime.cache import FileCacheManager

    with mock.patch("os.rmdir", side_effect=OSError(errno.EBUSY, "busy")):
        return start(FileCacheManager("probe").put, "text", "name").exception() is None


@probe("Overlapping FX traces leave nothing patched", "fx-turns")
def overlapping_traces() -> bool:
    import torch

    stock = torch.nn.Module.__call__
    first = Gate()
    second = Gate()
    early = start(torch.fx.symbolic_trace, lambda x: first.park(x))
    with first:
        late = start(torch.fx.symbolic_trace, lambda x: second.park(x))
        second.reached.wait(_BRIEF)
    early.exception()
    second.opened.set()
    return not (early.exception() or late.exception()) and torch.nn.Module.__call__ is stock


@probe("Inductor takes work after main has returned", "late-compile")
def late_compile() -> bool:
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    threading.main_thread().join()
    with config.patch(compile_threads=2):
        return bool(AsyncCompile.submit(lambda: 5).result() == 5)


def _run(one: Probe) -> None:
    try:
        result = {True: "pass", False: "fail", None: "skip"}[one.run()]
        detail = ""
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        result = "skip" if missing else "fail"
        detail = f"{type(error).__name__}: {error}".splitlines()[0]
    os.write(1, (json.dumps({"probe": one.name, "result": result, "detail": detail}) + "\n").encode())


def main() -> None:
    import torch._inductor.async_compile  # noqa: F401  (stock torch cannot import it once main has returned)
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():  # on the main thread first, or the fault of `fake-device-guard` would crash the "off" run
        pass
    for one in PROBES[:-1]:
        _run(one)
    threading.Thread(target=_run, args=(PROBES[-1],)).start()
