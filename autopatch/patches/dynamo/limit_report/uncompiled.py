"""Counts calls that run uncompiled, past a recompile limit or under the stance `eager_on_recompile`.

Dynamo's C code does not call its Python callback for those. It does call the hook for guard collectives after each
lookup. We set that hook at the first limit hit, or when the program first sets that stance.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from autopatch.core import events, recording
from autopatch.core.edits import Edits
from autopatch.core.event_types import Event
from autopatch.core.shapes import expect
from autopatch.patches.dynamo import entries, frames, stance_hooks

from . import calls

STANCE = "eager_on_recompile"
PAST_THE_LIMIT = "no compiled variant fits, and a recompile limit was hit"
_UNDER_THE_STANCE = f"no compiled variant fits, and the stance is {STANCE}"


class _Thread(threading.local):
    last: tuple[str, Event | None] | None = None  # the miss that we counted last, in case dynamo goes on to compile it


_here = _Thread()
has_hit_a_limit: list[bool] = []  # a forked child keeps this, as it keeps dynamo's caches


def lookups(edits: Edits) -> None:
    native = frames.native()
    eval_frame = sys.modules["torch._dynamo.eval_frame"]
    expect(eval_frame, "_stance.stance")
    set_hook = expect(native, "set_guard_complete_hook")
    programs_hook: Callable[[bool], bool] | None = None

    def after_lookup(is_hit: bool) -> bool:
        if programs_hook is not None:
            is_hit = programs_hook(is_hit)  # guard collectives turn a hit into a miss if another rank has one
        if not is_hit:
            _note_miss(eval_frame)
        return is_hit

    @edits.replacing(native, "set_guard_complete_hook")
    def swap_hook(hook: Any, /) -> Any:
        """Dynamo has one slot for the hook, so we keep the program's."""
        nonlocal programs_hook
        if not edits.is_on:
            return set_hook(hook)
        earlier, programs_hook = programs_hook, hook
        return earlier

    programs_hook = set_hook(after_lookup)
    edits.on_undo(lambda: set_hook(programs_hook))
    edits.on_undo(has_hit_a_limit.clear)


def _note_miss(eval_frame: Any) -> None:
    """Some programs come here at each call. So a function that is counted already costs no further call of ours."""
    is_eager = eval_frame._stance.stance == STANCE
    if not is_eager and not has_hit_a_limit:
        return
    wrapper = sys._getframe(1).f_back
    callback = wrapper and wrapper.f_code.co_name == "compile_wrapper" and wrapper.f_locals.get("callback")
    name = getattr(callback, "_autopatch_name", "")
    counted: tuple[str, Event | None] | None
    if not events.watchers and (row := events.not_compiled.get((name, "uncompiled"))):
        row["count"] += 1
        events.on_event()
        counted = name, None
    else:
        counted = count_call(_UNDER_THE_STANCE if is_eager else PAST_THE_LIMIT)
    # We cannot see here whether this function is the one that is past its limit.
    _here.last = None if is_eager else counted


@recording.guard
def count_call(reason: str, *, has_event: bool = False) -> tuple[str, Event | None]:
    wrapper = calls.compiled_call(sys._getframe())
    variables = {} if wrapper is None else wrapper.f_locals
    function, _ = calls.compiled_function(variables.get("fn"))
    with suppress(KeyError, AttributeError):
        variables["callback"]._autopatch_name = function.name
    events.note_not_compiled(function.name, function.label, "uncompiled", reason)
    if has_event or not events.watchers:
        return function.name, None
    call = calls.arguments(variables.get("args", ()), variables.get("kwargs", {}))
    event = events.new("compile", function.name, reason, "uncompiled", label=function.label, call=call)
    events.show_to_watchers(event)
    return function.name, event


@recording.guard
def take_back(code: Any) -> None:
    """Dynamo has called its callback, so the miss that we have just counted does not simply run uncompiled."""
    last, _here.last = _here.last, None
    if last is not None and entries.of(code):  # dynamo calls the hook only for code that has entries
        events.take_back_uncompiled(*last)


def cold_functions(edits: Edits) -> None:
    """Under the stance, a function that has never been compiled reaches neither the hook nor the callback."""

    def note_if_cold(callback: Any, chosen: Any) -> Any:
        if chosen is False and callback and not hasattr(callback, "_autopatch_is_warm"):
            _note_if_cold(callback)
        return chosen

    edits.share(lookups)
    edits.share(stance_hooks.stance_choices)
    edits.add(stance_hooks.after_choice, note_if_cold)


@recording.guard
def _note_if_cold(callback: Any) -> None:
    wrapper = calls.compiled_call(sys._getframe())
    _, code = calls.compiled_function(wrapper and wrapper.f_locals.get("fn"))
    if code is None or entries.of(code):
        note_warm(callback)
    else:
        count_call(f"it was never compiled, and the stance is {STANCE}")


def note_warm(callback: Any) -> None:
    with suppress(AttributeError):
        callback._autopatch_is_warm = True
