"""Spare cache entries, through which a miss runs the code of an entry that exists already.

Dynamo can run compiled code for a miss only by filing a new entry. With the original's guards, that entry would count
against the limits, and would escape invalidation, which knows one entry for each guard. A spare entry has guards of its
own, is left out of the counts, and is invalidated with the original. A program with one thread never has one.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.locks import Lock

from . import frames
from .entries import add_guard, of

_GUARDS = "torch._dynamo.guards"
_lock = Lock()


@_lock.guard
def prepare(edits: Edits) -> None:
    """A patch calls this before it makes a spare entry."""
    edits.share(spare_entries, sys.modules[frames.CONVERT_FRAME])


def spare_entries(convert_frame: Any, edits: Edits) -> None:
    edits.wrap(convert_frame, "compute_cache_size", _count_real_entries, "frame")
    edits.wrap(sys.modules[_GUARDS], "get_guard_fail_reason", _reason_of_real_entry, "guard_manager")
    edits.wrap(sys.modules[_GUARDS], "CheckFunctionManager.invalidate", _invalidate_with_spares)


def lend(edits: Edits, code: Any, original: Any, compile_id: Any, root: Any = None) -> Any:
    """Make the result for a miss that is to run this code. Without a `root` of guards, it never matches again."""
    prepare(edits)
    spare = spare_guards(root)
    vars(original).setdefault("_autopatch_spares", []).append(spare)
    dynamo = sys.modules[frames.CONVERT_FRAME]
    label = f"Torch-Compiled Region: {compile_id}"
    return dynamo.wrap_guarded_code(dynamo.GuardedCode(code, spare, compile_id, label))


def spare_guards(root: Any = None) -> Any:
    guards = sys.modules[_GUARDS].DeletedGuardManagerWrapper("autopatch lent this entry another's code")
    guards._autopatch_uncounted = True
    guards._autopatch_is_spent = root is None
    if root is None:
        add_guard(guards.root, lambda _: False, guards.invalidation_reason)
    else:
        guards.root = root
    guards.diff_guard_root = guards.root  # what skip_guard_eval_unsafe checks
    guards.populate_diff_guard_manager = tuple  # dynamo calls this at each recompile, and would drop those guards
    return guards


def invalidate_spent(code: Any) -> None:
    for entry in of(code):
        if getattr(entry.guard_manager, "_autopatch_is_spent", False) and entry.code is not None:
            invalidate(entry.guard_manager, entry.guard_manager)


def invalidate(guards: Any, spare: Any) -> None:
    """The entry drops its code, and lookups pass it without running a guard."""
    if hasattr(sys.modules[_GUARDS], "_invalidate_cache_entry"):  # newer releases
        sys.modules[_GUARDS]._invalidate_cache_entry(guards, spare)
    elif guards.cache_entry is not None and guards.extra_state is not None:
        guards.extra_state.invalidate(guards.cache_entry, spare)


def _count_real_entries(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    def real(entries: list[Any]) -> list[Any]:
        return [entry for entry in entries if not hasattr(entry.guard_manager, "_autopatch_uncounted")]

    frame, in_region, *total = args
    in_every_region = real(of(frame.f_code))
    if total:
        return wrapped(frame, real(in_region), len(in_every_region))
    chain = None  # up to torch 2.12, it takes a linked list
    for entry in in_every_region:
        chain = SimpleNamespace(guard_manager=entry.guard_manager, next=chain)
    return wrapped(frame, chain)


def _reason_of_real_entry(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    guards = args[0] if args else kwargs["guard_manager"]
    return "" if hasattr(guards, "_autopatch_uncounted") else wrapped(*args, **kwargs)


def _invalidate_with_spares(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """Invalidate an entry's spares too. Otherwise they would keep the graph alive after its module is gone."""
    for spare in getattr(getattr(manager, "guard_manager", None), "_autopatch_spares", ()):
        invalidate(spare, spare)
    return wrapped(*args, **kwargs)
