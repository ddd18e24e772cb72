"""Notes the steps of inductor's autotuner for the report."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from autopatch.core import events, log
from autopatch.core.scopes import Scope, scope_value

from . import kernel_names

counted_elsewhere: weakref.WeakSet[Any] = weakref.WeakSet()  # tuners whose choice has gone through `pins/`


def run(tuner: Any, step: str, function: Callable[[], Any]) -> Any:
    """The report lists a tuning as running while it lasts."""
    if step != "autotune_to_one_config" or scope_value(kernel_names.IS_CANDIDATE):
        return function()
    scope = Scope({})

    def begin_and_run() -> Any:
        events.begin(scope, "tuning", kernel_names.label(kernel_names.name_of(tuner)), "first call")
        return function()

    return scope.run(begin_and_run)


def note(tuner: Any, step: str, seconds: float, is_first_step: bool) -> None:
    try:
        _count(tuner, step, seconds, is_first_step)
    except Exception as error:  # it only reads, and a subclass may lack what it reads
        log.warn_once(f"the report leaves out a kernel of {type(tuner).__name__}: {error!r}", topic=note)


def _count(tuner: Any, step: str, seconds: float, is_first_step: bool) -> None:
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
