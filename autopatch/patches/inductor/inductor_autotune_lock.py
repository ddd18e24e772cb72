"""Patch `inductor-autotune-lock`: threads that reach one of inductor's kernels together tune it once.

Upstream: CachingAutotuner replaces its launchers with no lock, so two threads can leave an unloaded kernel as the
winner.
Patch: each step that replaces the launchers takes that kernel's lock. `run` stays as it is, so a warm launch meets none
of this.
Fallback: stands aside on an untested release, and declines if one of those steps is missing.
Remove when: CachingAutotuner locks its tuning.
"""

from __future__ import annotations

import time
import weakref
from functools import partial
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, run_locked, single_flight

_FIRST_STEPS = ("precompile", "autotune_to_one_config")
_TUNING = Activity("tuning by inductor", lambda holder: locks.LONG_WAIT, "Both tune that kernel, as on stock torch.")
_done: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def apply(heuristics: Any, edits: Edits) -> None:
    edits.share(tuning_steps, heuristics)


def tuning_steps(heuristics: Any, edits: Edits) -> None:
    tuner = expect(heuristics, "CachingAutotuner")
    # Where there are two, the outer one is called at each launch of a kernel that it leaves alone.
    descent = (
        "_coordinate_descent_tuning" if hasattr(tuner, "_coordinate_descent_tuning") else "coordinate_descent_tuning"
    )
    combos = ["_combo_sequential_autotune"] if hasattr(tuner, "_combo_sequential_autotune") else []
    follow_helpers(edits)
    for step in (*_FIRST_STEPS, descent, *combos):
        edits.wrap(tuner, step, partial(_once, step))


def _once(step: str, wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    refines = step not in _FIRST_STEPS  # it takes a launcher and returns a better one, which `run` makes the only one

    def is_done() -> bool:
        if step == "precompile" and (args or kwargs):  # `run` passes none, so this is someone else's wish
            return False
        return step in _done.get(tuner, ()) and len(tuner.launchers) == 1

    def unless_done() -> Any:
        if is_done():  # while we waited
            return tuner.launchers[0] if refines else None
        started = time.perf_counter()
        from . import tuning_events

        result = tuning_events.run(tuner, step, partial(wrapped, *args, **kwargs))
        if refines and len(tuner.launchers) == 1:
            tuner.launchers = [result]  # before the next thread gets the lock
        is_first = _done.get(tuner, set()) <= {"precompile"}
        tuning_events.note(tuner, step, time.perf_counter() - started, is_first)
        _done.setdefault(tuner, set()).add(step)
        return result

    return unless_done() if is_done() else run_locked(single_flight(id(tuner)), _TUNING, unless_done)
