"""A launch whose config is not known yet: wait for whoever tunes that key, ask `pins/`, or compile and time.

Triton's own `run` does the tuning. It comes back to us when it has pruned the grid, and when it has a winner.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from autopatch import AutopatchError, pins
from autopatch.core import devices, edits, events, log, versions
from autopatch.core.locks import Activity, Hold, single_flight
from autopatch.core.scopes import Scope, scope_value
from autopatch.pins.launch import Launch

from . import describe, jit_compile, overridden_runs, parallel_compile, stock_parts, timing
from .progress import Progress
from .quick_timing import QuickTiming
from .state import run_cold_call, state_of

if TYPE_CHECKING:
    from autopatch.pins.decide import Choice

_TUNING_A_KEY = Activity("cold launch", devices.autotune_wait, devices.ADVICE)


class WarmupCall:
    """A call of `Autotuner.warmup`. It times nothing, so it takes no lock."""

    def __init__(self, tuner: Any, args: Any, kwargs: dict[str, Any], patches: set[str]) -> None:
        self.tuner = tuner
        self.args = args
        self.kwargs = kwargs
        self.patches = patches
        self.scope = Scope({})
        self.grid: parallel_compile.GridCompile | None = None
        self.progress: Progress | None = None
        self.quick_timing: QuickTiming | None = None
        # Then we never see the list that Triton goes on with.
        self.prunes_itself = getattr(tuner.prune_configs, "__globals__", None) is not vars(edits)

    def launch(self, stock: Callable[..., Any]) -> Any:
        return self._run(partial(stock, self.tuner, *self.args, **self.kwargs))

    def _run(self, launch: Callable[[], Any]) -> Any:
        try:
            return run_cold_call(self.tuner, self, self.scope, launch)
        finally:
            self._forget_grid()

    def prune(self, stock: Callable[[], Any]) -> Any:
        configs = stock()
        if not self.prunes_itself and self.scope.is_mine():
            self._plan_compiles(configs, partial(self.tuner.fn.warmup, *self.args, **self.kwargs))
            if self.grid is not None:
                self.grid.compile_ahead(will_launch=False)
        return configs

    def _plan_compiles(self, configs: Any, request: Callable[..., Any]) -> None:
        self.progress = Progress(describe.name(self.tuner), len(configs or self.tuner.configs))
        if "parallel-compile" not in self.patches:
            return
        if self.prunes_itself and not configs:
            events.note_serial(describe.name(self.tuner), "the tuner has a prune_configs of its own")
        elif parallel_compile.jit_function(self.tuner) is None:
            events.note_serial(describe.name(self.tuner), parallel_compile.why_serial(self.tuner))
        else:
            arguments = (*self.args, *self.kwargs.values())
            self.grid = parallel_compile.GridCompile(self.tuner, configs, arguments, request, self.progress)
            self.scope.values[jit_compile.scope_key(self.grid.jit)] = self.grid

    # Triton's `run` comes back to us in these three places. A warm-up has nothing to do there.

    def time_after_all(self, configs: Any, benchmark: Callable[[], None]) -> None:
        benchmark()

    def bench(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stock(self.tuner, *args, **kwargs)

    def publish(self) -> None:
        pass

    def _forget_grid(self) -> None:
        self.quick_timing = None
        if self.grid is not None:
            self.grid.forget()


class AutotuneCall(WarmupCall):
    """A call of `Autotuner.run` that missed the tuner's cache."""

    def __init__(self, tuner: Any, args: Any, kwargs: dict[str, Any], patches: set[str], key: Any) -> None:
        super().__init__(tuner, args, kwargs, patches)
        self.key = key
        self.state = state_of(tuner)
        self.has_own_key = key is None or self.state.has_own_key
        self.caches_results = getattr(tuner, "cache_results", False)
        self.is_nested = scope_value(AutotuneCall, False)
        self.scope.values[AutotuneCall] = True
        self.key_hold = Hold(_TUNING_A_KEY)
        self.is_lone_in_capture = False
        self.device_hold = timing.DeviceHold(waits_for_tunings="autotune-lock" in patches)
        self.pruned: Any = None  # if we have asked for it before Triton did
        self.valid: list[Any] = []
        self.described: Launch | None = None
        self.missed_at: float | None = None
        self.expects_hit = False
        self.is_timing = False

    def launch(self, stock: Callable[..., Any]) -> Any:
        run = partial(stock, self.tuner, *self.args, **self.kwargs)
        if not self.has_own_key:
            run = partial(self.key_hold.run, self._run_for_key, run)
        return self._run(partial(self.device_hold.run, run))

    def _run_for_key(self, run: Callable[[], Any]) -> Any:
        try:
            # A nested launch does not wait: the key's holder may want the device's lock, which we have.
            if "autotune-lock" in self.patches and not self.is_nested:
                self.key_hold.acquire(single_flight((id(self.tuner), self.key)))
                self.state.unpublished.add(self.key)
            if self.key in self.tuner.cache:
                self._release_key()
                return run()
            if "deferred-errors" in self.patches:
                log.raise_deferred()
            if choice := self._choose():
                return self._run_chosen(run, choice)
            self.missed_at = time.perf_counter()
            if self.prunes_itself and not self.caches_results:
                self._begin_timing([])
            result = run()
            self.publish()  # if nothing was timed
            return result
        except Exception as error:
            if self.missed_at is not None:
                self._note_event(time.perf_counter() - self.missed_at, "failed", f"{type(error).__name__}: {error}")
            raise
        finally:
            self._release_key()

    def _release_key(self) -> None:
        if self.key_hold.values:
            self.state.unpublished.discard(self.key)
            self.key_hold.release()

    def _choose(self) -> Choice | None:
        if "autotune-choice" not in self.patches or not pins.asked_for():
            return None
        from autopatch.pins import decide

        self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
        self.pruned = self.tuner.prune_configs(self.kwargs)
        self.valid = describe.in_grid_order(self.tuner, self.pruned)
        self.described = describe.launch(self.tuner, {**self.tuner.nargs, **self.kwargs}, self.valid)
        return decide.choose(self.described)

    def _run_chosen(self, run: Callable[[], Any], choice: Choice) -> Any:
        triton = sys.modules["triton"]
        errors = triton.runtime.errors
        cannot_run = errors.OutOfResources, errors.PTXASError, triton.compiler.errors.CompileTimeAssertionFailure
        configs = [self.valid[place] for place in choice.places]
        self._reset_arguments(configs[0])
        self.expects_hit = True
        for config in configs:
            self.tuner.cache[self.key] = config
            if choice.how != "first":  # or else other threads must not use it until it is known to run
                self._release_key()
            try:
                result = run()
            except BaseException as error:
                if choice.how == "first":
                    self.tuner.cache.pop(self.key, None)
                if config is configs[-1] or not isinstance(error, cannot_run):  # those come before the kernel starts
                    raise
            else:
                events.count(events.kernels, describe.name(self.tuner), **{choice.how: 1})
                self._note_winner(config)
                return result

    def _reset_arguments(self, config: Any) -> None:
        """A timing ends by zeroing the `reset_to_zero` arguments. A first launch must not depend on who timed."""
        if len(self.valid) > 1 or versions.TIMES_A_LONE_CONFIG.holds():
            self.tuner.pre_hook({**self.tuner.nargs, **self.kwargs, **config.all_kwargs()}, reset_only=True)

    def prune(self, stock: Callable[[], Any]) -> Any:
        if not self.scope.is_mine() or self.is_timing:
            return stock()
        configs = stock() if self.pruned is None or self.prunes_itself else self.pruned
        if self.expects_hit and self.key in self.tuner.cache:  # so Triton's `run` makes another key than ours
            self.has_own_key = True
            self.state.has_own_key = True
            del self.tuner.cache[self.key]
        if self.has_own_key:
            configs = overridden_runs.narrow(self.tuner, self.kwargs, configs, self.patches)
        if (self.has_own_key or self.missed_at is not None) and not self.caches_results:
            self._begin_timing(configs)
        return configs

    def time_after_all(self, configs: Any, benchmark: Callable[[], None]) -> None:
        """Triton's result cache has no answer."""
        if self.scope.is_mine():
            self._begin_timing(configs)
        benchmark()

    def _begin_timing(self, configs: Any) -> None:
        if self.is_timing:
            return
        self.is_timing = True
        if len(configs) == 1 and not versions.TIMES_A_LONE_CONFIG.holds():
            return
        self.device_hold.device = parallel_compile.device_of(self.tuner, "parallel-compile" in self.patches)
        is_default = stock_parts.uses_default_benchmarker(self.tuner)
        if is_default and timing.is_capturing():
            if len(configs) != 1:
                raise self._error_in_capture()
            self.is_lone_in_capture = True
            return
        self._plan_compiles(configs, partial(self.tuner.fn.run, *self.args, **self.kwargs | {"warmup": True}))
        if self.grid is not None:
            self.grid.step_aside = self.device_hold.step_aside
            if is_default:
                self.grid.compile_ahead()
        self.device_hold.acquire()
        self.scope.values[devices.TUNING] = self
        if is_default and configs and "quick-timing" in self.patches:
            self.quick_timing = QuickTiming(len(configs))

    def do_bench(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In the place of `triton.testing.do_bench`, which Triton or the user's own benchmarker has called."""
        if self.scope.is_mine():
            if timing.is_capturing():
                raise self._error_in_capture()
            self.device_hold.keep_compiles_away()
            if self.quick_timing is not None:
                stock = self.quick_timing.take_step() or stock
        return stock(*args, **kwargs)

    def _error_in_capture(self) -> AutopatchError:
        key = describe.key(self.tuner, self._arguments())
        return AutopatchError(
            f"{describe.name(self.tuner)} has not been tuned for the key {key}, and cannot be timed during a CUDA "
            "graph capture. Launch it once with that key and those dtypes before the capture, or pin it."
        )

    def bench(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_lone_in_capture:  # there is nothing to choose, and from Triton 3.8 stock times nothing either
            return [0.0, 0.0, 0.0]
        if self.grid is not None:
            self.grid.current_config = kwargs.get("config")
        if self.quick_timing is not None:
            stock = partial(self.quick_timing.bench, stock)
        result = stock(self.tuner, *args, **kwargs)
        if self.progress is not None:
            self.progress.timed += 1
            self.progress.speak_if_due()
        return result

    def publish(self) -> None:
        """The winner is in the tuner's cache. Let `pins/` hear of it, and then let other threads use it."""
        if not self.scope.is_mine():
            return
        self.device_hold.release()
        self.scope.values.pop(devices.TUNING, None)
        self._forget_grid()
        if self.missed_at is None:
            return
        seconds = time.perf_counter() - self.missed_at
        self.missed_at = None
        events.count(events.kernels, describe.name(self.tuner), tuned=1, tuning_seconds=seconds)
        self._note_event(seconds, "from the result cache" if self.caches_results and not self.is_timing else "tuned")
        if self.key not in self.tuner.cache:
            if "autotune-fast-path" not in self.patches:  # with it, we know the key; someone has cleared the cache
                self.state.has_own_key = True
                overridden_runs.report(self.tuner, self.patches, pins_hold=True)
        elif self.described is not None:
            from autopatch.pins import decide

            winner = self.tuner.cache[self.key]
            if (place := decide.publish(self.described, describe.values([winner])[0])) is not None:
                winner = self.tuner.cache[self.key] = self.valid[place]
            if self.caches_results and not self.is_timing and pins.asked_for(pins_too=False):
                self._reset_arguments(winner)  # as those will, who replay or adopt it
        self._note_winner(self.tuner.cache.get(self.key))
        self._release_key()

    def _arguments(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False)) | self.kwargs

    def _note_event(self, seconds: float, outcome: str, reason: str = "") -> None:
        arguments = self._arguments()
        key = describe.key(self.tuner, arguments) | {"dtypes": describe.dtypes(self.tuner, arguments)}
        previous = self.state.previous_key or key
        self.state.previous_key = key
        changed = {name: value for name, value in key.items() if previous.get(name) != value}
        events.note_tuning(describe.name(self.tuner), seconds, changed, outcome, reason)

    def _note_winner(self, config: Any) -> None:
        if hasattr(config, "all_kwargs"):  # a library may keep something else in the cache
            key = str(describe.plain(self.key))
            events.note_winner(describe.name(self.tuner), key, dict(describe.items(config.all_kwargs())))
