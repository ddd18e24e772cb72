"""Patch `quick-timing`: a grid is timed in about a tenth of the time, with winners as good.

Upstream: the default benchmarker warms up for 25 ms and times for 100 ms, for each config, even of a 5 µs kernel.
Patch: warm the GPU once, time each config briefly, and then time the leaders again (benchmarker.py). Triton's own
`_bench` still builds each launch and handles its errors.
Fallback: stands aside on an untested release. A tuner with its own `do_bench`, `warmup`, `rep` or `_bench` is timed as
on stock.
Remove when: Triton's autotuner spends its time on the leaders.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.scopes import own_scopes, scope_value
from autopatch.core.shapes import expect_function, expect_only_parameters
from autopatch.core.steps import Step
from autopatch.patches.triton import autotuner, cold_launch, stock_parts
from autopatch.patches.triton.cold_launch import ColdLaunch

from .benchmarker import QuickTiming


def apply(triton: Any, edits: Edits) -> None:
    expect_function(triton.testing, "_summarize_statistics", "times", "quantiles", "return_mode")
    expect_function(triton.runtime, "Autotuner._bench", "args", "config")
    expect_only_parameters(triton.runtime, "Autotuner.prune_configs", "kwargs")
    expect_only_parameters(triton.runtime, "Autotuner.check_disk_cache", "tuning_key", "configs", "bench_fn")
    edits.share(autotuner.launches, triton)
    edits.add(cold_launch.prepare_timing, _prepare)
    edits.wrap(triton.runtime, "Autotuner._bench", _time_config)
    edits.wrap(triton.testing, "do_bench", _time_briefly)


def _prepare(launch: ColdLaunch, configs: list[Any]) -> None:
    if stock_parts.uses_default_benchmarker(launch.tuner):
        launch.device_hold.keep_compiles_away()
        launch.timing.values[QuickTiming] = QuickTiming(launch.tuner, len(configs))


def _own_timing() -> QuickTiming | None:
    """Return the timing of the innermost tuning on this thread, if that one is timed briefly."""
    launch = scope_value(ColdLaunch, among=own_scopes())
    return None if launch is None else launch.timing.values.get(QuickTiming)


def _time_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    timing = _own_timing()
    return (yield) if timing is None or timing.tuner is not tuner else (yield from timing.time_config())


def _time_briefly(*args: Any, **kwargs: Any) -> Step:
    timing = _own_timing()
    in_its_place = None if timing is None else timing.take_step()
    return (yield) if in_its_place is None else in_its_place(*args, **kwargs)
