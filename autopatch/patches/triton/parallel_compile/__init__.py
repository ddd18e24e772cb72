"""Patch `parallel-compile`: a cold kernel's grid compiles on several threads, before anything is timed.

Upstream: the Autotuner compiles each config when it comes to time it.
Patch: ask the JITFunction for each config ahead, and keep each compile in a future (grid.py). When Triton asks for that
compile, it gets the future's kernel or error. So heuristics, code generation and hooks stay on the launching thread.
Fallback: stands aside on an untested release. `grid.why_serial` lists the other cases that compile as on stock.
Remove when: Triton compiles a grid in parallel by default.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.scopes import Scope, here, own_scopes, scope_value
from autopatch.core.shapes import expect, expect_only_parameters
from autopatch.core.steps import Step
from autopatch.patches.dynamo.own_frames import never_compiled
from autopatch.patches.triton import autotuner, cold_launch, stock_parts
from autopatch.patches.triton.cold_launch import ColdLaunch
from autopatch.patches.triton.state import launch_of

from .grid import GridCompile, start_triton


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.compiler.compiler, "get_cache_invalidating_env_vars")
    expect_only_parameters(triton.runtime, "Autotuner.prune_configs", "kwargs")
    expect_only_parameters(triton.runtime, "Autotuner.check_disk_cache", "tuning_key", "configs", "bench_fn")
    edits.share(autotuner.launches, triton)
    edits.add(cold_launch.compile_grid, _compile_grid)
    edits.set(triton.runtime.JITFunction, "compile", _CompileAttribute())
    edits.wrap(triton.runtime, "Autotuner._bench", _note_config)
    edits.wrap(triton.runtime, "Autotuner.prune_configs", _start_or_compile)
    never_compiled(edits.wrap(triton.runtime, "Autotuner.warmup", _warm_up))


def _own_grid() -> Any:
    return scope_value(GridCompile, among=own_scopes())


def _compile_grid(launch: ColdLaunch, configs: list[Any]) -> None:
    grid = GridCompile(launch.tuner, launch.args, launch.kwargs, launch)
    launch.after_timing.append(grid.forget)
    launch.timing.values[GridCompile] = grid
    grid.plan(configs)
    if stock_parts.uses_default_benchmarker(launch.tuner):  # another may skip configs, or launch nothing
        grid.compile_ahead()


def _note_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    if (grid := _own_grid()) is not None and grid.tuner is tuner:
        grid.current_config = kwargs.get("config")
    return (yield)


def _warm_up(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    grid = GridCompile(tuner, args, kwargs, launch=None)
    try:
        return (yield from Scope({GridCompile: grid}).around())
    finally:
        grid.forget()


def _start_or_compile(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    """A cold launch starts Triton here, before anything has woken its driver. A warm-up compiles its grid here."""
    if launch_of(tuner) is not None and stock_parts.jit_function(tuner) is not None:
        start_triton()
    configs = yield
    grid = _own_grid()
    is_warm_up = grid is not None and grid.tuner is tuner and grid.launch is None
    # With a `prune_configs` of the tuner's own, this may not be the list that Triton goes on with.
    if is_warm_up and stock_parts.has_stock(tuner, "prune_configs"):
        configs = list(configs)
        grid.plan(configs)
        grid.compile_ahead()
    return configs


class _CompileAttribute:
    """Each JITFunction keeps Triton's `compile` as an attribute of its own."""

    def __get__(self, jit: Any, owner: type | None = None) -> Any:
        if jit is None or "compile" not in vars(jit):
            raise AttributeError("compile")
        grid = _own_grid() if here.scopes else None
        return partial(grid.compile, vars(jit)["compile"]) if grid and grid.jit is jit else vars(jit)["compile"]

    def __set__(self, jit: Any, value: Any) -> None:
        vars(jit)["compile"] = value

    def __delete__(self, jit: Any) -> None:
        del vars(jit)["compile"]
