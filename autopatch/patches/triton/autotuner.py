"""Our one wrapper of `Autotuner.run`, which tells a cold launch from a warm one. The autotuner's patches share it."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import scope_value
from autopatch.core.shapes import expect
from autopatch.core.steps import Args, Kwargs, Step
from autopatch.patches.dynamo.own_frames import never_compiled

from . import attributes, cold_launch, stock_parts
from .cold_launch import ColdLaunch
from .runs import our_runs
from .state import TunerState, by_tuner_id, launch_of, state_of

# A patch may add a function that launches with a known config, in the place of Triton's `run`.
warm_launch: list[Callable[[Any, TunerState, Any, Args, Kwargs], Any]] = []


def launches(triton: Any, edits: Edits) -> None:
    autotuner = triton.runtime.autotuner
    expect(autotuner, "Autotuner", "autotune", "Config.all_kwargs")
    decorate = autotuner.autotune([], [], do_bench=id)  # any do_bench, so as not to wake the driver
    sample = decorate(SimpleNamespace(fn=lambda: None, arg_names=[]))
    expect(sample, "cache", "configs", "base_fn", "keys", "arg_names", "pre_hook", "cache_results", "_do_bench")
    expect(triton.runtime, "Heuristics", "JITFunction.run")
    follow_helpers(edits)
    config_class = autotuner.Config

    @edits.replacing(autotuner, "Autotuner.run")
    @never_compiled
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = by_tuner_id.get(id(self)) or state_of(self)
        if edits.is_on and not state.has_own_key:
            state.reached_run = True
            key, config = state.plan.look_up(self, args, kwargs)
            if warm_launch and isinstance(config, config_class) and state.plan.plain_class is type(self):
                return warm_launch[0](self, state, config, args, kwargs)
            if config is None and key is not None:
                return cold_launch.run(ColdLaunch(self, key, run.__wrapped__, args, kwargs))
        return run.__wrapped__(self, *args, **kwargs)

    our_runs.add(run)
    edits.set(autotuner.Autotuner, "configs_timings", attributes.Timings("configs_timings"))
    edits.wrap(autotuner, "Autotuner.prune_configs", _prune_once)
    edits.wrap(autotuner, "Autotuner._bench", _count_timing)
    edits.wrap(triton.testing, "do_bench", _prepare_device, stays_outermost=True)


def _prune_once(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    """If the cold launch has pruned the grid already, the user's pruning does not run a second time."""
    launch = launch_of(tuner)
    if launch is not None and launch.pruned is not None and stock_parts.has_stock(tuner, "prune_configs"):
        return launch.pruned
    return (yield)


def _count_timing(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    launch = launch_of(tuner)
    if launch is None:
        return (yield)
    times = [0.0, 0.0, 0.0] if launch.skips_timing else (yield)
    launch.progress.timed += 1
    launch.progress.speak_if_due()
    return times


def _prepare_device(fn: Any, *args: Any, **kwargs: Any) -> Step:
    """Triton, or the user's own benchmarker, is about to time a config with `triton.testing.do_bench`."""
    launch = scope_value(ColdLaunch)
    if launch is not None and launch.scope.is_mine():
        cold_launch.refuse_in_capture(launch)
        launch.device_hold.keep_compiles_away()
    return (yield)
