"""A launch whose config is not known yet: wait for whoever tunes that key, ask `choice/`, or compile and time.

Triton's own `run` does the tuning. It comes back to us when it has pruned the grid, and when it has a winner.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

from ..choice import decide
from ..choice.launch import Launch
from ..core import devices, edits, journal, problems, versions
from ..core.work import Turn, Work, fact
from . import describe, foreign_runs, parallel
from .state import cold_call, state_of
from .timing import Tuning


class Warmup:
    """It times nothing, so it takes no turn."""

    def __init__(self, tuner: Any, args: Any, kwargs: dict[str, Any], patches: set[str]) -> None:
        self.tuner, self.args, self.kwargs, self.patches = tuner, args, kwargs, patches
        self.thread = get_ident()
        self.until_timed = ExitStack()
        # Then we never see the list that Triton goes on with.
        self.prunes_itself = getattr(tuner.prune_configs, "__globals__", None) is not vars(edits)

    def launch(self, stock: Callable[..., Any]) -> Any:
        with cold_call(self.tuner, self), self.until_timed:
            return stock(self.tuner, *self.args, **self.kwargs)

    def prune(self, stock: Callable[[], Any]) -> Any:
        configs = stock()
        if not self.prunes_itself and self.thread == get_ident():
            self._compile(configs, partial(self.tuner.fn.warmup, *self.args, **self.kwargs), None)
        return configs

    def _compile(self, configs: Any, request: Callable[..., Any], aside: Callable[[], Any] | None) -> None:
        if "parallel-compile" in self.patches:
            arguments = (*self.args, *self.kwargs.values())
            self.until_timed.enter_context(parallel.compiled(self.tuner, configs, arguments, request, aside))


class Miss(Warmup):
    def __init__(self, tuner: Any, args: Any, kwargs: dict[str, Any], patches: set[str], key: Any) -> None:
        super().__init__(tuner, args, kwargs, patches)
        self.key, self.state = key, state_of(tuner)
        self.has_own_key = key is None or self.state.has_own_key
        self.caches_results = getattr(tuner, "cache_results", False)
        self.is_nested = fact(Miss, False)
        self.until_settled = ExitStack()
        self.pruned: Any = None  # if we have asked for it before Triton did
        self.valid: list[Any] = []
        self.described: Launch | None = None
        self.missed_at: float | None = None
        self.expects_hit = self.is_timing = False

    def launch(self, stock: Callable[..., Any]) -> Any:
        run = partial(stock, self.tuner, *self.args, **self.kwargs)
        with cold_call(self.tuner, self), Work({Miss: True}), self.until_settled, self.until_timed:
            if self.has_own_key:
                return run()
            self._wait_for_key()
            if self.key in self.tuner.cache:
                self.until_settled.close()
                return run()
            if "deferred-errors" in self.patches:
                problems.raise_deferred()
            if choice := self._choose():
                return self._run_chosen(run, choice)
            self.missed_at = time.perf_counter()
            if self.prunes_itself and not self.caches_results:
                self._begin_timing([])
            result = run()
            self.settle()  # if nothing was timed
            return result

    def _wait_for_key(self) -> None:
        if "autotune-lock" in self.patches and not self.is_nested:  # the key's tuner may want a turn that we hold
            turn = self.state.unsettled.setdefault(self.key, Turn())
            self.until_settled.enter_context(turn.take(lambda lock: devices.wait_a_while(lock.acquire)))
            self.until_settled.callback(self.state.unsettled.pop, self.key, None)
            self.state.unsettled[self.key] = turn  # the previous holder has removed it

    def _choose(self) -> decide.Choice | None:
        if "autotune-choice" not in self.patches or not decide.asked_for():
            return None
        self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
        self.pruned = self.tuner.prune_configs(self.kwargs)
        self.valid = describe.in_grid_order(self.tuner, self.pruned)
        self.described = describe.launch(self.tuner, {**self.tuner.nargs, **self.kwargs}, self.valid)
        return decide.choose(self.described)

    def _run_chosen(self, run: Callable[[], Any], choice: decide.Choice) -> Any:
        triton, configs = sys.modules["triton"], [self.valid[place] for place in choice.places]
        errors = triton.runtime.errors
        cannot_run = errors.OutOfResources, errors.PTXASError, triton.compiler.errors.CompileTimeAssertionFailure
        self._reset_arguments(configs[0])
        self.expects_hit = True
        for config in configs:
            self.tuner.cache[self.key] = config
            if choice.how != "first":  # or else other threads must not use it until it is known to run
                self.until_settled.close()
            try:
                result = run()
            except BaseException as error:
                if choice.how == "first":
                    self.tuner.cache.pop(self.key, None)
                if config is configs[-1] or not isinstance(error, cannot_run):  # those come before the kernel starts
                    raise
            else:
                journal.count(journal.kernels, describe.name(self.tuner), **{choice.how: 1})
                self._note_winner(config)
                return result

    def _reset_arguments(self, config: Any) -> None:
        """A timing ends by zeroing the `reset_to_zero` arguments. A first launch must not depend on who timed."""
        if len(self.valid) > 1 or versions.TIMES_A_LONE_CONFIG.holds():
            self.tuner.pre_hook({**self.tuner.nargs, **self.kwargs, **config.all_kwargs()}, reset_only=True)

    def prune(self, stock: Callable[[], Any]) -> Any:
        if self.thread != get_ident() or self.is_timing:
            return stock()
        configs = stock() if self.pruned is None or self.prunes_itself else self.pruned
        if self.expects_hit and self.key in self.tuner.cache:
            self.has_own_key = self.state.has_own_key = True
            del self.tuner.cache[self.key]
        if self.has_own_key:
            configs = foreign_runs.narrow(self.tuner, self.kwargs, configs, self.patches)
        if (self.has_own_key or self.missed_at is not None) and not self.caches_results:
            self._begin_timing(configs)
        return configs

    def time_after_all(self, configs: Any, bench: Callable[[], None]) -> None:
        """Triton's result cache has no answer."""
        if self.thread == get_ident():
            self._begin_timing(configs)
        bench()

    def _begin_timing(self, configs: Any) -> None:
        if self.is_timing:
            return
        self.is_timing = True
        if len(configs) == 1 and not versions.TIMES_A_LONE_CONFIG.holds():
            return
        device = parallel.device_of(self.tuner, in_parallel="parallel-compile" in self.patches)
        tuning = Tuning(device, takes_turns="autotune-lock" in self.patches)
        self.until_timed.enter_context(tuning)
        request = partial(self.tuner.fn.run, *self.args, **self.kwargs | {"warmup": True})
        self._compile(configs, request, tuning.stepping_aside)
        tuning.take_turn()

    def settle(self) -> None:
        if self.thread != get_ident():
            return
        self.until_timed.close()
        started, self.missed_at = self.missed_at, None
        if started is None:
            return
        journal.count(journal.kernels, describe.name(self.tuner), tuned=1, tuning_seconds=time.perf_counter() - started)
        if self.key not in self.tuner.cache:
            if "autotune-fast-path" not in self.patches:  # with it, we know the key; someone has cleared the cache
                self.state.has_own_key = True
                foreign_runs.report(self.tuner, self.patches, pins_hold=True)
        elif self.described is not None:
            winner = self.tuner.cache[self.key]
            if (place := decide.settle(self.described, describe.values([winner])[0])) is not None:
                winner = self.tuner.cache[self.key] = self.valid[place]
            if self.caches_results and not self.is_timing and decide.asked_for(pins_too=False):
                self._reset_arguments(winner)  # as those will, who replay or adopt it
        self._note_winner(self.tuner.cache.get(self.key))
        self.until_settled.close()

    def _note_winner(self, config: Any) -> None:
        if hasattr(config, "all_kwargs"):  # a library may keep something else in the cache
            key = str(describe.plain(self.key))
            journal.note_winner(describe.name(self.tuner), key, dict(describe.items(config.all_kwargs())))
