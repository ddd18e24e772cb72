"""Patch `inductor-autotune-lock`: threads that reach one of inductor's kernels together tune it once.

Upstream: CachingAutotuner replaces its launchers with no lock, so two threads can leave an unloaded kernel as the
winner.
Patch: each step that replaces the launchers takes that kernel's lock. `run` stays as it is, so a warm launch meets none
of this.
Fallback: declines if one of those steps is missing.
Remove when: CachingAutotuner locks its tuning.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import devices, locks
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.locks import Activity, run_locked, single_flight
from autopatch.patches.config.threads import follow_helpers

_TUNING = Activity("tuning by inductor", lambda holder: locks.LONG_WAIT, "Both tune that kernel, as on stock torch.")
_done: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def apply(heuristics: Any, edits: Edits) -> None:
    expect(heuristics, "CachingAutotuner")
    tuner = heuristics.CachingAutotuner
    follow_helpers(edits)
    for name in ("precompile", "autotune_to_one_config"):
        _once(tuner, name, edits, refines=False)
    # Where there are two, the outer one is called at each launch of a kernel that it leaves alone.
    descent = (
        "_coordinate_descent_tuning" if hasattr(tuner, "_coordinate_descent_tuning") else "coordinate_descent_tuning"
    )
    _once(tuner, descent, edits, refines=True)
    if hasattr(tuner, "_combo_sequential_autotune"):
        _once(tuner, "_combo_sequential_autotune", edits, refines=True)


def for_choice(heuristics: Any, edits: Edits) -> None:
    """A step of `inductor-choice`."""
    from . import kernel_configs

    apply(heuristics, edits)
    kernel_configs.keep_grids(heuristics, edits)


def for_captures(heuristics: Any, edits: Edits) -> None:
    """A step of `capture-turns`."""
    expect(heuristics, "CachingAutotuner")
    stock = expect_function(heuristics.CachingAutotuner, "bench", "self")

    @edits.replacing(heuristics.CachingAutotuner, "bench")
    def bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        lock = devices.device_lock(getattr(self.device_props, "index", None) or 0)
        return run_locked(lock, devices.TUNING, partial(stock, self, *args, **kwargs))


def _once(tuner_class: type, name: str, edits: Edits, *, refines: bool) -> None:
    """A step that `refines` takes a launcher and returns a better one, which `run` then makes the only one."""
    step = expect_function(tuner_class, name, "self")

    def is_done(tuner: Any, args: Any, kwargs: Any) -> bool:
        if name == "precompile" and (args or kwargs):  # `run` passes none, so this is someone else's wish
            return False
        return name in _done.get(tuner, ()) and len(tuner.launchers) == 1

    def unless_done(tuner: Any, args: Any, kwargs: Any) -> Any:
        if is_done(tuner, args, kwargs):  # while we waited
            return tuner.launchers[0] if refines else None
        started = time.perf_counter()
        is_chosen = "inductor-choice" in step_once.patches
        call: Callable[..., Any] = step
        if is_chosen and not refines:
            from . import kernel_configs

            call = partial(getattr(kernel_configs, name), step)
        result = call(tuner, *args, **kwargs)
        if refines and len(tuner.launchers) == 1:
            tuner.launchers = [result]  # before the next thread gets the lock
        from . import tuning_events

        is_first = _done.get(tuner, set()) <= {"precompile"}
        tuning_events.note(tuner, name, None if is_chosen else time.perf_counter() - started, is_first)
        _done.setdefault(tuner, set()).add(name)
        return result

    @edits.replacing(tuner_class, name)
    def step_once(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(unless_done, self, args, kwargs)
        return call() if is_done(self, args, kwargs) else run_locked(single_flight(id(self)), _TUNING, call)
