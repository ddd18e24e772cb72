"""Notes the steps of inductor's autotuner for the report."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from autopatch.core import events, recording
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.steps import Step, pass_on, with_ending

from . import kernel_names

counted_elsewhere: weakref.WeakSet[Any] = weakref.WeakSet()  # tuners whose choice has gone through `pins/`


def listed_as_running(tuner: Any, method: str) -> Step:
    """The report lists a tuning as running while it lasts."""
    scope = Scope({})

    def begin_and_tune() -> Step:
        _begin(scope, tuner)
        return (yield from with_ending(None, partial(_end_if_failed, scope)))

    is_tuning = method == "autotune_to_one_config" and not scope_value(kernel_names.IS_CANDIDATE)
    return scope.around(begin_and_tune()) if is_tuning else pass_on()


@recording.guard
def _begin(scope: Scope, tuner: Any) -> None:
    events.begin(scope, "tuning", kernel_names.label(kernel_names.name_of(tuner)), "first call")


@recording.guard
def _end_if_failed(scope: Scope, result: Any, error: BaseException | None) -> None:
    if error is not None:
        events.end(scope, *events.outcome_of(error))


@recording.guard
def note(tuner: Any, step: str, seconds: float, is_first_step: bool) -> None:
    has_tuned = step == "autotune_to_one_config" or (step != "precompile" and kernel_names.is_refined(tuner))
    if scope_value(kernel_names.IS_CANDIDATE) or not (has_tuned or kernel_names.is_from_cache(tuner)):
        return
    label = kernel_names.label(kernel_names.name_of(tuner))
    if has_tuned and tuner not in counted_elsewhere:
        events.count(events.kernels, label, tuned=int(is_first_step), tuning_seconds=seconds)
        events.add("tuning", label, seconds, "first call", "tuned")
    if len(tuner.launchers) == 1:
        winner = kernel_names.values_of(tuner.launchers[0].config)
        events.note_winner(label, kernel_names.id_of(tuner), dict(winner))
