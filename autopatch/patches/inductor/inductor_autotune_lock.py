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
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, locked, single_flight
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

from . import tuning_events

_FIRST_METHODS = ("precompile", "autotune_to_one_config")
_TUNING = Activity("tuning by inductor", lambda holder: locks.LONG_WAIT, "Both tune that kernel, as on stock torch.")
_done: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # the methods that each tuner has run


def apply(heuristics: Any, edits: Edits) -> None:
    edits.share(tuning_steps, heuristics)


def tuning_steps(heuristics: Any, edits: Edits) -> None:
    tuner = expect(heuristics, "CachingAutotuner")
    # Where there are two, the outer one is called at each launch of a kernel that it leaves alone.
    inner = "_coordinate_descent_tuning"
    descent = inner if hasattr(tuner, inner) else "coordinate_descent_tuning"
    combos = ["_combo_sequential_autotune"] if hasattr(tuner, "_combo_sequential_autotune") else []
    follow_helpers(edits)
    for method in (*_FIRST_METHODS, descent, *combos):
        edits.wrap(tuner, method, partial(_run_once, method), stays_outermost=True)


def _run_once(method: str, tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    """Run one of a tuner's methods under that tuner's lock, unless another thread has done it meanwhile."""
    refines = method not in _FIRST_METHODS  # it takes a launcher and returns a better one, which `run` then keeps

    def is_done() -> bool:
        if method == "precompile" and (args or kwargs):  # `run` passes none, so this call is someone else's
            return False
        return method in _done.get(tuner, ()) and len(tuner.launchers) == 1

    def unless_done() -> Step:
        if is_done():
            return tuner.launchers[0] if refines else None
        started = time.perf_counter()
        result = yield from tuning_events.listed_as_running(tuner, method)
        if refines and len(tuner.launchers) == 1:
            tuner.launchers = [result]  # before the next thread gets the lock
        is_first = _done.get(tuner, set()) <= {"precompile"}
        tuning_events.note(tuner, method, time.perf_counter() - started, is_first)
        _done.setdefault(tuner, set()).add(method)
        return result

    return unless_done() if is_done() else locked(single_flight(id(tuner)), _TUNING, unless_done())
