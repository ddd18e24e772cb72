"""Patch `quick-timing`: a grid is timed in about a tenth of the time, with winners as good.

Upstream: the default benchmarker warms up for 25 ms and times for 100 ms, for each config, even of a 5 µs kernel.
Patch: warm the GPU once, time each config briefly, and then time the leaders again (benchmarker.py). Triton's own
`_bench` still builds each launch and handles its errors.
Fallback: stands aside on an untested release. A tuner with its own `do_bench`, `warmup`, `rep` or `_bench` is timed as
on stock.
Remove when: Triton's autotuner spends its time on the leaders.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, expect_function, load
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.patches.triton import autotuner, steps

_TIMING = "the QuickTiming of the grid that this thread is timing"


def apply(triton: Any, edits: Edits) -> None:
    expect_function(triton.testing, "_summarize_statistics", "times", "quantiles", "return_mode")
    edits.share(autotuner.launches, triton)
    edits.set(steps, "time_grid", _time_grid)
    edits.wrap(triton.runtime, "Autotuner._bench", _time_config, "args", "config")

    @edits.replacing(triton.testing, "do_bench", "fn")
    def do_bench(*args: Any, **kwargs: Any) -> Any:
        timing = scope_value(_TIMING, among=own_scopes())
        step = None if timing is None else timing.take_step()
        return (step or do_bench.__wrapped__)(*args, **kwargs)


def _time_grid(launch: Any, configs: Any, benchmark: Callable[[], None]) -> None:
    from autopatch.patches.triton import stock_parts

    timing = None
    if configs and stock_parts.uses_default_benchmarker(launch.tuner):
        launch.device_hold.keep_compiles_away()
        timing = load("triton.quick_timing.benchmarker").QuickTiming(launch.tuner, len(configs))
    Scope({_TIMING: timing}).run(benchmark)


def _time_config(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    timing = scope_value(_TIMING, among=own_scopes())
    bench = partial(wrapped, *args, **kwargs)
    return timing.time_config(bench) if timing is not None and timing.tuner is tuner else bench()
