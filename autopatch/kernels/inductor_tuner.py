"""Patch `inductor-autotune-lock`: threads that reach one of inductor's kernels together tune it once.

Each step that replaces the kernel's launchers takes a turn. `run` stays as it is, so a warm launch meets none of this.
"""

from __future__ import annotations

import time
import weakref
from contextlib import suppress
from typing import Any

from ..core import devices, journal
from ..core.edits import Edits, expect, expect_function
from ..core.work import TurnPerObject, fact
from ..settings.threads import follow_helpers
from . import inductor_configs, inductor_questions

_tuning = TurnPerObject()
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
    inductor_questions.require_a_mode()
    apply(heuristics, edits)
    inductor_configs.keep_grids(heuristics, edits)


def for_captures(heuristics: Any, edits: Edits) -> None:
    """A step of `capture-turns`."""
    expect(heuristics, "CachingAutotuner")
    stock = expect_function(heuristics.CachingAutotuner, "bench", "self")

    @edits.replacing(heuristics.CachingAutotuner, "bench")
    def bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with devices.timing(getattr(self.device_props, "index", None) or 0):
            return stock(self, *args, **kwargs)


def _once(tuner_class: type, name: str, edits: Edits, *, refines: bool) -> None:
    """A step that `refines` takes a launcher and returns a better one, which `run` then makes the only one."""
    step = expect_function(tuner_class, name, "self")

    def is_done(tuner: Any) -> bool:
        return name in _done.get(tuner, ()) and len(tuner.launchers) == 1

    @edits.replacing(tuner_class, name)
    def step_once(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_wanted_anyway = name == "precompile" and (args or kwargs)  # `run` passes none
        if is_wanted_anyway or not is_done(self):
            with _tuning[self].take():
                if is_wanted_anyway or not is_done(self):
                    started, is_chosen = time.perf_counter(), inductor_questions.PATCH in step_once.patches
                    if is_chosen and not refines:
                        result = getattr(inductor_configs, name)(step, self, *args, **kwargs)
                    else:
                        result = step(self, *args, **kwargs)
                    if refines and len(self.launchers) == 1:
                        self.launchers = [result]  # before the next thread gets its turn
                    _note(self, name, None if is_chosen else time.perf_counter() - started)
                    _done.setdefault(self, set()).add(name)
                    return result
        return self.launchers[0] if refines else None


def _note(tuner: Any, step: str, seconds: float | None) -> None:
    """For the report. `seconds` is None where `inductor-choice` does the counting."""
    with suppress(Exception):  # a subclass may lack what we read, and a launch matters more
        has_tuned = step == "autotune_to_one_config" or (step != "precompile" and inductor_configs.is_refined(tuner))
        if fact(inductor_questions.TIMING) or not (has_tuned or inductor_configs.is_from_cache(tuner)):
            return
        label = inductor_questions.label(inductor_questions.name_of(tuner))
        if has_tuned and seconds is not None:
            is_first_step = _done.get(tuner, set()) <= {"precompile"}
            journal.count(journal.kernels, label, tuned=int(is_first_step), tuning_seconds=seconds)
        if len(tuner.launchers) == 1:
            winner = inductor_configs.values_of(tuner.launchers[0].config)
            journal.note_winner(label, inductor_questions.id_of(tuner), dict(winner))
