"""Runs a step of a kernel's tuning under that kernel's lock, unless another thread has done it meanwhile."""

from __future__ import annotations

import time
import weakref
from functools import partial
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Args, Kwargs
from autopatch.core.locks import Activity, run_locked, single_flight
from autopatch.patches.inductor import tuning_events

_FIRST_STEPS = ("precompile", "autotune_to_one_config")
_TUNING = Activity("tuning by inductor", lambda holder: locks.LONG_WAIT, "Both tune that kernel, as on stock torch.")
_done: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def run(step: str, wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    refines = step not in _FIRST_STEPS  # it takes a launcher and returns a better one, which `run` makes the only one

    def is_done() -> bool:
        if step == "precompile" and (args or kwargs):  # `run` passes none, so this is someone else's wish
            return False
        return step in _done.get(tuner, ()) and len(tuner.launchers) == 1

    def unless_done() -> Any:
        if is_done():  # while we waited
            return tuner.launchers[0] if refines else None
        started = time.perf_counter()
        result = tuning_events.run(tuner, step, partial(wrapped, *args, **kwargs))
        if refines and len(tuner.launchers) == 1:
            tuner.launchers = [result]  # before the next thread gets the lock
        is_first = _done.get(tuner, set()) <= {"precompile"}
        tuning_events.note(tuner, step, time.perf_counter() - started, is_first)
        _done.setdefault(tuner, set()).add(step)
        return result

    return unless_done() if is_done() else run_locked(single_flight(id(tuner)), _TUNING, unless_done)
