"""Patch `parallel-compile`: a cold kernel's grid compiles on several threads, before anything is timed.

Upstream: the Autotuner compiles each config when it comes to time it.
Patch: ask the JITFunction for each config ahead, and keep each compile in a future (grid.py). When Triton asks for that
compile, it gets the future's kernel or error. So heuristics, code generation and hooks stay on the launching thread.
Fallback: stands aside on an untested release. `grid.why_serial` lists the other cases that compile as on stock.
Remove when: Triton compiles a grid in parallel by default.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.patches.dynamo.own_frames import never_compiled
from autopatch.patches.triton import autotuner, steps, stock_parts

_GRID = "the GridCompile of this thread's cold launch or warm-up"


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.runtime, "Heuristics", "JITFunction")
    expect(triton.compiler.compiler, "get_cache_invalidating_env_vars")
    edits.share(autotuner.launches, triton)
    edits.set(steps, "compile_grid", _compile_grid)
    edits.set(triton.runtime.JITFunction, "compile", _CompileAttribute())
    edits.wrap(triton.runtime, "Autotuner._bench", _note_config)
    edits.wrap(triton.runtime, "Autotuner.warmup", _warm_up)
    edits.wrap(triton.runtime, "Autotuner.prune_configs", _compile_for_warm_up)


def _own_grid() -> Any:
    return scope_value(_GRID, among=own_scopes())


def _run_with_grid(grid: Any, function: Callable[[], Any]) -> Any:
    try:
        return Scope({_GRID: grid}).run(function)
    finally:
        grid.forget()


def _compile_grid(launch: Any, configs: Any, time_it: Callable[[], None]) -> None:
    def compile_and_time() -> None:
        grid.plan(configs)
        if stock_parts.uses_default_benchmarker(launch.tuner):  # another may skip configs, or launch nothing
            grid.compile_ahead()
        time_it()

    grid = autotuner.load("parallel_compile.grid").GridCompile(launch.tuner, launch.args, launch.kwargs, launch)
    _run_with_grid(grid, compile_and_time)


def _note_config(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    if (grid := _own_grid()) is not None and grid.tuner is tuner:
        grid.current_config = kwargs.get("config")
    return wrapped(*args, **kwargs)


@never_compiled
def _warm_up(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    grid = autotuner.load("parallel_compile.grid").GridCompile(tuner, args, kwargs, launch=None)
    return _run_with_grid(grid, partial(wrapped, *args, **kwargs))


def _compile_for_warm_up(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    configs = wrapped(*args, **kwargs)
    grid = _own_grid()
    # With a `prune_configs` of the tuner's own, this may not be the list that Triton goes on with.
    if (
        grid is not None
        and grid.tuner is tuner
        and grid.launch is None
        and stock_parts.has_stock(tuner, "prune_configs")
    ):
        configs = list(configs)
        grid.plan(configs)
        grid.compile_ahead()
    return configs


class _CompileAttribute:
    """Each JITFunction keeps Triton's `compile` as an attribute of its own."""

    def __get__(self, jit: Any, owner: type | None = None) -> Any:
        if jit is None or "compile" not in vars(jit):
            raise AttributeError("compile")
        grid = _own_grid()
        return partial(grid.compile, vars(jit)["compile"]) if grid and grid.jit is jit else vars(jit)["compile"]

    def __set__(self, jit: Any, value: Any) -> None:
        vars(jit)["compile"] = value

    def __delete__(self, jit: Any) -> None:
        del vars(jit)["compile"]
