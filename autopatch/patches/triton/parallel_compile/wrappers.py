"""Gives a cold launch or a warm-up its GridCompile, and tells that which config Triton has come to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core.edits import Args, Kwargs
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.patches.dynamo.own_frames import never_compiled
from autopatch.patches.triton import stock_parts
from autopatch.patches.triton.state import launch_of

from .grid import GridCompile, start_triton


def own_grid() -> Any:
    return scope_value(GridCompile, among=own_scopes())


def _run_with_grid(grid: Any, function: Callable[[], Any]) -> Any:
    try:
        return Scope({GridCompile: grid}).run(function)
    finally:
        grid.forget()


def compile_grid(launch: Any, configs: Any, time_it: Callable[[], None]) -> None:
    def compile_and_time() -> None:
        grid.plan(configs)
        if stock_parts.uses_default_benchmarker(launch.tuner):  # another may skip configs, or launch nothing
            grid.compile_ahead()
        time_it()

    grid = GridCompile(launch.tuner, launch.args, launch.kwargs, launch)
    _run_with_grid(grid, compile_and_time)


def note_config(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    if (grid := own_grid()) is not None and grid.tuner is tuner:
        grid.current_config = kwargs.get("config")
    return wrapped(*args, **kwargs)


@never_compiled
def warm_up(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    grid = GridCompile(tuner, args, kwargs, launch=None)
    return _run_with_grid(grid, partial(wrapped, *args, **kwargs))


def prune(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    """A cold launch starts Triton here, before anything has woken its driver. A warm-up compiles its grid here."""
    if launch_of(tuner) is not None and stock_parts.jit_function(tuner) is not None:
        start_triton()
    configs = wrapped(*args, **kwargs)
    grid = own_grid()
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
