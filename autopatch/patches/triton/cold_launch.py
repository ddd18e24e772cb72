"""A launch whose config is not known yet: wait for the key, ask `pins/`, compile the grid, time it, publish the winner.

Triton's own `run` prunes the grid, times each config and picks the fastest. It calls back `find_winner` for that.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Args, Kwargs
from autopatch.core.errors import AutopatchError
from autopatch.core.locks import Activity, Hold
from autopatch.core.scopes import Scope
from autopatch.patches import devices

from . import describe, runs, steps, stock_parts, timing
from .progress import Progress
from .state import run_privately, state_of

_TUNING_A_KEY = Activity("cold launch", devices.autotune_wait, devices.ADVICE)


class ColdLaunch:
    def __init__(self, tuner: Any, key: Any, stock_run: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self.tuner = tuner
        self.key = key
        self.args = args
        self.kwargs = kwargs
        self.run = partial(stock_run, tuner, *args, **kwargs)
        self.scope = Scope({state_of(tuner): self})  # the steps keep their own values here
        self.key_hold = Hold(_TUNING_A_KEY)
        self.device_hold = timing.DeviceHold(waits_for_tunings=steps.waits_for_other_tunings)
        self.progress = Progress(describe.name(tuner))
        self._missed_at = 0.0

    def start(self) -> Any:
        return run_privately(self.tuner, self.scope, partial(self.key_hold.run, self._launch))

    def _launch(self) -> Any:
        try:
            steps.wait_for_key(self)
            if self.key in self.tuner.cache:
                self.release_key()
                return self.run()
            if launch_with_choice := steps.ask_pins(self):
                return launch_with_choice()
            self._missed_at = time.perf_counter()
            events.begin(self.scope, "tuning", self.name, self._cause())
            self.scope.values[ColdLaunch.asks_for_winner] = stock_parts.has_stock(self.tuner, "check_disk_cache")
            result = self.run()
            self._publish(from_disk=False)  # if Triton has not called `find_winner`, as for a lone config
            return result
        except Exception as error:
            self._note_event("failed", f"{type(error).__name__}: {error}")
            raise
        finally:
            self.release_key()

    def asks_for_winner(self) -> bool:
        return bool(self.scope.values.pop(ColdLaunch.asks_for_winner, False))

    def find_winner(self, check_disk_cache: Callable[..., Any], key: Any, configs: Any, benchmark: Any) -> bool:
        """Leaves the winner in the tuner's cache, and says whether it came from Triton's results on disk."""
        tune = partial(self.device_hold.run, partial(self._tune, configs, benchmark))
        if vars(self.tuner)["cache_results"]:
            from_disk = check_disk_cache(key, configs, tune)
        else:
            from_disk = False
            tune()
        self._publish(from_disk=from_disk)
        return bool(from_disk)

    def _tune(self, configs: Any, benchmark: Callable[[], None]) -> None:
        configs = configs if isinstance(configs, Sized) else []  # Triton has yet to read that iterator
        self.progress.grid_size = len(configs or self.tuner.configs)
        if not stock_parts.uses_default_benchmarker(self.tuner) or not timing.is_capturing():
            steps.compile_grid(self, configs, partial(self._time, configs, benchmark))
        elif len(configs) == 1:  # there is nothing to choose, and from Triton 3.8 stock times nothing either
            self.scope.values[ColdLaunch.time_config] = [0.0, 0.0, 0.0]
            benchmark()
        else:
            raise self._error_in_capture()

    def _time(self, configs: Any, benchmark: Callable[[], None]) -> None:
        self.device_hold.device = stock_parts.device_of(self.tuner)
        self.device_hold.acquire()
        Scope({devices.TUNING: self}).run(steps.time_grid, self, configs, benchmark)

    def time_config(self, bench: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Stand in for `Autotuner._bench`."""
        times = self.scope.values.get(ColdLaunch.time_config) or bench(*args, **kwargs)
        self.progress.timed += 1
        self.progress.speak_if_due()
        return times

    def before_do_bench(self) -> None:
        """Triton, or the user's own benchmarker, is about to time a config with `triton.testing.do_bench`."""
        if self.scope.is_mine():
            if timing.is_capturing():
                raise self._error_in_capture()
            self.device_hold.keep_compiles_away()

    def _publish(self, *, from_disk: bool) -> None:
        if events.RUNNING not in self.scope.values:  # it is published already
            return
        events.count(events.kernels, self.name, tuned=1, tuning_seconds=time.perf_counter() - self._missed_at)
        self._note_event("from the result cache" if from_disk else "tuned")
        if self.key not in self.tuner.cache and not runs.is_tritons_run(self.run.func):
            state_of(self.tuner).has_own_key = True
        steps.share_winner(self, from_disk=from_disk)
        self.note_winner(self.tuner.cache.get(self.key))
        self.release_key()

    def release_key(self) -> None:
        """From here on, other threads launch with what the tuner's cache has."""
        if self.key_hold.values:
            state_of(self.tuner).unpublished.discard(self.key)
            self.key_hold.release()

    @property
    def name(self) -> str:
        return describe.name(self.tuner)

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False)) | self.kwargs

    def note_winner(self, config: Any) -> None:
        if hasattr(config, "all_kwargs"):  # a library may keep something else in the cache
            values = describe.key_for_report(self.tuner, self.arguments()).values()
            dtypes = self.key[len(values) :]
            events.note_winner(self.name, str((*values, *dtypes)), dict(describe.items(config.all_kwargs())))

    def _cause(self) -> str:
        """Name the arguments in which this key differs from that of the kernel's previous tuning."""
        state = state_of(self.tuner)
        key = describe.key_for_report(self.tuner, self.arguments())
        key["dtypes"] = describe.dtypes(self.tuner, self.arguments())
        changed = {name: value for name, value in key.items() if (state.previous_key or key).get(name) != value}
        state.previous_key = key
        if not changed:
            return "first call"
        events.count(events.changed_arguments, self.name, **dict.fromkeys(changed, 1))
        return "new key: " + ", ".join(f"{name}={value}" for name, value in changed.items())[:400]

    def _note_event(self, outcome: str, reason: str = "") -> None:
        if running := self.scope.values.pop(events.RUNNING, None):
            seconds = time.perf_counter() - self._missed_at
            events.add("tuning", self.name, seconds, running["cause"], outcome, reason=reason)

    def _error_in_capture(self) -> AutopatchError:
        return AutopatchError(
            f"{self.name} has not been tuned for the key {describe.key(self.tuner, self.arguments())}, and cannot be "
            "timed during a CUDA graph capture. Launch it once with that key and those dtypes before the capture, "
            "or pin it."
        )
