"""Dynamo's cache entries: which of them a call would find, and spare entries that lend their code.

Dynamo can run compiled code for a miss only by filing a new entry. With the original's guards, that entry would count
against the limits, and would escape invalidation, which knows one entry for each guard. A spare entry has guards of its
own, is left out of the counts, and is invalidated with the original.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.locks import after_fork
from autopatch.core.scopes import Scope, own_scopes, scope_value

from . import frames

_DEFAULT_REGION = -1
_GUARDS = "torch._dynamo.guards"


class Lookup(NamedTuple):
    """What dynamo's lookup goes by, besides the guards."""

    backend: Callable[[], Any]  # a weak reference. The entry holds the backend, which may hold the user's model
    region: int

    def would_find(self, entry: Lookup) -> bool:
        mine = self.backend()
        its = entry.backend()
        is_same = its is mine or (type(its) is type(mine) and its == mine)
        return is_same and entry.region in (self.region, _DEFAULT_REGION)


# The newest result and its frame's code, both weakly, and the thread that is about to file it.
_unfiled: list[tuple[Any, Any, int]] = []
lent: set[tuple[int, int]] = set()  # each thread and code that `compile-once` has paired since guards last changed
after_fork(_unfiled.clear)
after_fork(lent.clear)


def native() -> Any:
    return sys.modules["torch"]._C._dynamo.eval_frame


def of(code: Any) -> list[Any]:
    return list(native()._debug_get_cache_entry_list(code))


def current_region() -> int:
    return int(getattr(native(), "get_eval_frame_isolate_recompiles_id", lambda: _DEFAULT_REGION)())


def current_lookup() -> Lookup | None:
    """Of the miss that this thread is handling."""
    lookup: Lookup | None = scope_value(Lookup, among=own_scopes())
    return lookup


def candidates(frame: Any, lookup: Lookup) -> Iterator[tuple[Any, Any, Any]]:
    """The code, guards and compile id of each entry whose guards the lookup would check, in its order."""
    found = [
        (filed.region != lookup.region, entry.code, entry.guard_manager, entry.compile_id)
        for entry in of(frame.f_code)
        if (filed := getattr(entry.guard_manager, "_autopatch_lookup", None)) and lookup.would_find(filed)
    ]
    for _, code, guards, compile_id in sorted(found, key=lambda row: row[0]):
        if code is not None:
            yield code, guards, compile_id


def lend(code: Any, original: Any, compile_id: Any, root: Any = None) -> Any:
    """The result of a miss that runs this code. Without a `root` of guards, its entry never matches again."""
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


def add_guard(root: Any, check: Callable[[Any], bool], reason: str) -> None:
    try:
        root.add_lambda_guard(check, [reason], None)
    except TypeError:  # older releases take no user stack
        root.add_lambda_guard(check, [reason])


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


def wait_until_filed() -> None:
    """Dynamo's C code files a result in the cache a moment after `compile_lock` is released."""
    deadline = time.monotonic() + 2  # in case an interrupt made that thread drop the result
    while _unfiled and not _is_filed(*_unfiled[0]) and time.monotonic() < deadline:
        time.sleep(0.0002)
    _unfiled.clear()


def _is_filed(weak_result: Any, weak_code: Any, thread: int) -> bool:
    result = weak_result()
    code = weak_code()
    if result is None or code is None or thread == threading.get_ident():
        return True
    return any(entry.guard_manager is result.guard_manager for entry in of(code))


def cache_entries(convert_frame: Any, edits: Edits) -> None:
    """The groundwork that the functions above need."""
    expect(convert_frame, "GuardedCode", "wrap_guarded_code")
    expect(native(), "_debug_get_cache_entry_list")
    spare_guards()  # decline now, if they cannot be built
    edits.wrap(convert_frame, "compute_cache_size", _count_real_entries, "frame")
    edits.wrap(sys.modules[_GUARDS], "get_guard_fail_reason", _reason_of_real_entry, "guard_manager")
    edits.wrap(sys.modules[_GUARDS], "CheckFunctionManager.invalidate", _invalidate_with_spares)
    frames.wrap_conversion(edits, _note_entry)


def run_with_lookup(wrapped: Any, callback: Any, args: Args, kwargs: Kwargs) -> Any:
    """A wrapper for a miss. It reads the region now, because up to torch 2.14 another thread's call can change it."""
    link = "_torchdynamo_orig_backend"
    if not hasattr(callback, link):
        link = "_torchdynamo_orig_callable"  # torch 2.8
    backend = callback
    while hasattr(backend, link):
        backend = getattr(backend, link)
    lookup = None
    with suppress(TypeError):  # this backend takes no weak reference, so its entries are never lent
        lookup = Lookup(weakref.ref(backend), current_region())
    return Scope({Lookup: lookup}).run(wrapped, *args, **kwargs)


def _note_entry(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    if result.guarded_code is not None:
        result.guarded_code.guard_manager._autopatch_lookup = current_lookup()
        _unfiled[:] = [(weakref.ref(result.guarded_code), weakref.ref(args[0].f_code), threading.get_ident())]
        lent.clear()
    return result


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
    """Or its spare entries would keep the compiled graph alive after its module is gone."""
    for spare in getattr(getattr(manager, "guard_manager", None), "_autopatch_spares", ()):
        invalidate(spare, spare)
    return wrapped(*args, **kwargs)
