"""A launch whose config is not known yet. `_launch` and `_tune` have all of it, from top to bottom."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from autopatch.core import versions
from autopatch.core.errors import AutopatchError
from autopatch.core.locks import Activity, Hold
from autopatch.core.scopes import Scope
from autopatch.core.steps import Args, Kwargs, Step, make_wrapper
from autopatch.patches import devices

from . import describe, runs, stock_parts, timing, tuning_report
from .progress import Progress
from .state import state_of, with_own_attributes

_TUNING_A_KEY = Activity("cold launch", devices.autotune_wait, devices.ADVICE)


class ColdLaunch:
    def __init__(self, tuner: Any, key: Any, stock_run: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self.tuner = tuner
        self.key = key
        self.stock_run = stock_run
        self.args = args
        self.kwargs = kwargs
        self.name = describe.name(tuner)
        self.scope = Scope({state_of(tuner): self})  # patches keep their values here until the launch ends
        self.timing = Scope({ColdLaunch: self})  # and here until Triton has a winner
        self.key_hold = Hold(_TUNING_A_KEY)
        self.device_hold = timing.DeviceHold()
        self.progress = Progress(self.name)
        self.pruned: list[Any] | None = None
        self.skips_timing = False
        self.after_timing: list[Callable[[], object]] = []
        self.began = 0.0  # while a tuning is under way

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False)) | self.kwargs

    def prune(self) -> list[Any]:
        if self.pruned is None:
            self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
            self.pruned = list(self.tuner.prune_configs(self.kwargs))
        return self.pruned

    def on_winner(self) -> None:
        _publish(self, from_disk=not self.progress.timed and stock_parts.has_stock(self.tuner, "_bench"))

    def release_key(self) -> None:
        """From here on, other threads launch with what the tuner's cache has."""
        if self.key_hold.values:
            state_of(self.tuner).plan.unpublished.discard(self.key)
            self.key_hold.release()


# Patches add their steps to these lists. With none, a cold launch does what Triton does.
wait_for_key: list[Callable[[ColdLaunch], None]] = []
ask_pins: list[Callable[[ColdLaunch], Step | None]] = []  # it returns a step that launches with the pinned config
compile_grid: list[Callable[[ColdLaunch, list[Any]], None]] = []
prepare_timing: list[Callable[[ColdLaunch, list[Any]], None]] = []
share_winner: list[Callable[[ColdLaunch, bool], None]] = []  # it also learns whether the winner came from disk


def run(launch: ColdLaunch) -> Any:
    def whole_launch(*args: Any, **kwargs: Any) -> Step:
        return with_own_attributes(launch.tuner, launch.scope, launch.key_hold.around(_launch(launch)))

    return make_wrapper(launch.stock_run, [whole_launch])(launch.tuner, *launch.args, **launch.kwargs)


def _launch(launch: ColdLaunch) -> Step:
    """Each `yield` in this file calls Triton's own `run`."""
    try:
        for wait in wait_for_key:
            wait(launch)
        if launch.key in launch.tuner.cache:  # another thread has tuned it meanwhile
            launch.release_key()
            return (yield)
        for ask in ask_pins:
            if launch_with_answer := ask(launch):
                return (yield from launch_with_answer)
        return (yield from launch.timing.around(launch.device_hold.around(_tune(launch))))
    finally:
        launch.release_key()


def _tune(launch: ColdLaunch) -> Step:
    try:
        launch.began = time.perf_counter()
        tuning_report.begin(launch)
        configs = _configs_to_time(launch)
        if configs is None:
            launch.device_hold.acquire(stock_parts.device_of(launch.tuner))
        elif configs:
            launch.progress.grid_size = len(configs)
            for compile_them in compile_grid:
                compile_them(launch, configs)
            launch.device_hold.acquire(stock_parts.device_of(launch.tuner))
            for prepare in prepare_timing:
                prepare(launch, configs)
        # Triton times each config, and stores the timings, which calls `on_winner`. Then it launches with the winner.
        result = yield
        _publish(launch, from_disk=False)  # if Triton has stored no timings, as for a lone config
        return result
    except GeneratorExit:
        raise
    except BaseException as error:
        tuning_report.end_with_error(launch, error)
        raise
    finally:
        _end_timing(launch)


def _configs_to_time(launch: ColdLaunch) -> list[Any] | None:
    """Return None if we need not know them or cannot, as when a library has replaced a part of the tuner."""
    tuner = launch.tuner
    launch.progress.grid_size = len(tuner.configs)
    parts = ["prune_configs", "check_disk_cache"] if tuner.cache_results else ["prune_configs"]
    is_stock = runs.is_tritons_run(launch.stock_run) and all(stock_parts.has_stock(tuner, part) for part in parts)
    if not is_stock or not (compile_grid or prepare_timing):
        return None
    configs = launch.prune()
    if len(configs) == 1 and not versions.TIMES_A_LONE_CONFIG.holds():
        return []
    if tuner.cache_results and _is_on_disk(launch, configs):
        return []
    if stock_parts.uses_default_benchmarker(tuner) and timing.is_capturing():
        if len(configs) > 1:
            refuse_in_capture(launch)
        launch.skips_timing = True  # there is nothing to choose, and from Triton 3.8 stock times nothing either
        return []
    return configs


class _NotOnDisk(Exception):
    pass


def _is_on_disk(launch: ColdLaunch, configs: list[Any]) -> bool:
    """Ask a copy of the tuner, so that Triton's `run` still does and reports its own lookup."""

    def refuse_to_time() -> None:
        raise _NotOnDisk

    copy: Any = object.__new__(type(launch.tuner))
    vars(copy).update(vars(launch.tuner), cache={})
    try:
        return bool(copy.check_disk_cache(launch.key, configs, refuse_to_time))
    except _NotOnDisk:
        return False


def _publish(launch: ColdLaunch, *, from_disk: bool) -> None:
    if not launch.began:  # it is published already
        return
    _end_timing(launch)
    tuning_report.end(launch, from_disk=from_disk)
    launch.began = 0.0
    is_known_run = runs.is_tritons_run(launch.stock_run) and versions.TESTED["triton"].holds()
    if launch.key not in launch.tuner.cache and not is_known_run:
        state_of(launch.tuner).has_own_key = True  # or each later launch would look cold to us
    for share in share_winner:
        share(launch, from_disk)
    tuning_report.note_winner(launch, launch.tuner.cache.get(launch.key))
    launch.release_key()


def _end_timing(launch: ColdLaunch) -> None:
    launch.timing.close()
    launch.device_hold.release()
    while launch.after_timing:
        launch.after_timing.pop()()


def refuse_in_capture(launch: ColdLaunch) -> None:
    if timing.is_capturing():
        raise AutopatchError(
            f"{launch.name} has not been tuned for the key {describe.key(launch.tuner, launch.arguments())}, and "
            "cannot be timed during a CUDA graph capture. Launch it once with that key and those dtypes before the "
            "capture, or pin it."
        )
