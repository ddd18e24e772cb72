"""Duplicate cache entries, through which a miss runs the code of an entry that exists already.

Dynamo can run compiled code for a miss only by adding a new entry. With the original's guards, that entry would count
against the limits, and would escape invalidation, which knows one entry for each guard. A duplicate has guards of its
own, is left out of the counts, and is invalidated with the original. A program with one thread never has one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.core.steps import Step, with_arguments

from . import frames
from .entries import add_guard, of

_GUARDS = "torch._dynamo.guards"

# It takes an entry's code, guards and compile id, and returns the result for a miss that is to run that code.
Duplicate = Callable[..., Any]


def prepare(edits: Edits) -> Duplicate:
    dynamo = sys.modules[frames.CONVERT_FRAME]
    expect(dynamo, "wrap_guarded_code", "GuardedCode")
    install = edits.share_later(duplicate_entries, dynamo)

    def duplicate(code: Any, original: Any, compile_id: Any, root: Any = None) -> Any:
        """Without a `root` of guards, the new entry never matches again."""
        install()
        guards = uncounted_guards(root)
        vars(original).setdefault("_autopatch_duplicates", []).append(guards)
        label = f"Torch-Compiled Region: {compile_id}"
        return dynamo.wrap_guarded_code(dynamo.GuardedCode(code, guards, compile_id, label))

    return duplicate


def duplicate_entries(convert_frame: Any, edits: Edits) -> None:
    expect(sys.modules[_GUARDS], "DeletedGuardManagerWrapper")
    edits.wrap(convert_frame, "compute_cache_size", _count_real_entries)
    edits.wrap(sys.modules[_GUARDS], "get_guard_fail_reason", _reason_of_real_entry)
    edits.wrap(sys.modules[_GUARDS], "CheckFunctionManager.invalidate", _invalidate_with_duplicates)


def uncounted_guards(root: Any = None) -> Any:
    guards = sys.modules[_GUARDS].DeletedGuardManagerWrapper("autopatch has made this entry run another entry's code")
    guards._autopatch_uncounted = True
    guards._autopatch_never_matches = root is None
    if root is None:
        add_guard(guards.root, lambda _: False, guards.invalidation_reason)
    else:
        guards.root = root
    guards.diff_guard_root = guards.root  # what skip_guard_eval_unsafe checks
    guards.populate_diff_guard_manager = tuple  # dynamo calls this at each recompile, and would drop those guards
    return guards


def invalidate_those_that_never_match(code: Any) -> None:
    for entry in of(code):
        if getattr(entry.guard_manager, "_autopatch_never_matches", False) and entry.code is not None:
            invalidate(entry.guard_manager, entry.guard_manager)


def invalidate(guards: Any, replacement: Any) -> None:
    """Make the entry drop its code. Lookups then pass it without running a guard."""
    if hasattr(sys.modules[_GUARDS], "_invalidate_cache_entry"):  # newer releases
        sys.modules[_GUARDS]._invalidate_cache_entry(guards, replacement)
    elif guards.cache_entry is not None and guards.extra_state is not None:
        guards.extra_state.invalidate(guards.cache_entry, replacement)


def _count_real_entries(frame: Any, *args: Any) -> Step:
    def real(entries: list[Any]) -> list[Any]:
        return [entry for entry in entries if not hasattr(entry.guard_manager, "_autopatch_uncounted")]

    in_every_region = real(of(frame.f_code))
    if len(args) == 2:  # the entries of this region, and the number of all
        return (yield with_arguments(frame, real(args[0]), len(in_every_region)))
    chain = None  # up to torch 2.12, it takes a linked list
    for entry in in_every_region:
        chain = SimpleNamespace(guard_manager=entry.guard_manager, next=chain)
    return (yield with_arguments(frame, chain))


def _reason_of_real_entry(guard_manager: Any, *args: Any, **kwargs: Any) -> Step:
    return "" if hasattr(guard_manager, "_autopatch_uncounted") else (yield)


def _invalidate_with_duplicates(manager: Any, /, *args: Any, **kwargs: Any) -> Step:
    """Otherwise the duplicates would keep the graph alive after its module is gone."""
    for guards in getattr(getattr(manager, "guard_manager", None), "_autopatch_duplicates", ()):
        invalidate(guards, guards)
    return (yield)
