"""Tells a cold launch, whose config is not known yet, from a warm one. The autotuner's patches share this."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, expect, load
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import scope_value
from autopatch.patches import devices
from autopatch.patches.dynamo.own_frames import never_compiled

from .runs import our_runs
from .state import launch_of, state_of


def launches(triton: Any, edits: Edits) -> None:
    autotuner = triton.runtime.autotuner
    expect(autotuner, "Autotuner", "autotune", "Config.all_kwargs")
    decorate = autotuner.autotune([], [], do_bench=id)  # any do_bench, so as not to wake the driver
    sample = decorate(SimpleNamespace(fn=lambda: None, arg_names=[]))
    expect(sample, "cache", "base_fn", "keys", "arg_names", "pre_hook", "cache_results")
    follow_helpers(edits)

    @edits.replacing(autotuner, "Autotuner.run")
    @never_compiled
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        if edits.is_on and not state.has_own_key:
            key, config = (state.plan or load("triton.plan").make(self, state)).look_up(self, state, args, kwargs)
            if config is None and key is not None:
                return load("triton.cold_launch").ColdLaunch(self, key, run.__wrapped__, args, kwargs).start()
        return run.__wrapped__(self, *args, **kwargs)

    @edits.replacing(triton.testing, "do_bench", "fn")
    def do_bench(*args: Any, **kwargs: Any) -> Any:
        if launch := scope_value(devices.TUNING):
            launch.before_do_bench()
        return do_bench.__wrapped__(*args, **kwargs)

    our_runs.add(run)
    edits.set(autotuner.Autotuner, "cache_results", _AskForWinner())
    edits.wrap(autotuner, "Autotuner.check_disk_cache", _find_winner, "tuning_key", "configs", "bench_fn")
    edits.wrap(autotuner, "Autotuner._bench", _time_config)


class _AskForWinner:
    """With `cache_results`, Triton's `run` hands the pruned grid and its timing to `check_disk_cache`.

    That is the one call that surrounds a whole timing. So a cold launch reads the attribute as true, once.
    """

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        if tuner is None or "cache_results" not in vars(tuner):
            raise AttributeError("cache_results")
        launch = launch_of(tuner)
        return (launch is not None and launch.asks_for_winner()) or vars(tuner)["cache_results"]

    def __set__(self, tuner: Any, value: Any) -> None:
        vars(tuner)["cache_results"] = value


def _find_winner(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    launch = launch_of(tuner)
    return wrapped(*args, **kwargs) if launch is None or kwargs else launch.find_winner(wrapped, *args)


def _time_config(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    launch = launch_of(tuner)
    return wrapped(*args, **kwargs) if launch is None else launch.time_config(wrapped, args, kwargs)
