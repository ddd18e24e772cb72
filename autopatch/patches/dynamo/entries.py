"""Dynamo's cache entries, and which of them a call would find."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from autopatch.core.edits import Edits
from autopatch.core.locks import after_fork
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

from . import frames

BACKEND_LINKS = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable"  # the second is torch 2.8's name


class Lookup(NamedTuple):
    """What dynamo's lookup goes by, besides the guards."""

    backend: Callable[[], Any]  # a weak reference. The entry holds the backend, which may hold the user's model
    region: int

    def would_find(self, entry: Lookup) -> bool:
        mine = self.backend()
        its = entry.backend()
        is_same = its is mine or (type(its) is type(mine) and its == mine)
        return is_same and entry.region in (self.region, frames.DEFAULT_REGION)


# The newest result and its frame's code, both weakly, and the thread that is about to file it.
_unfiled: list[tuple[Any, Any, int]] = []
reused: set[tuple[int, int]] = set()  # each thread, and the id of the code that it has reused since guards last changed
after_fork(_unfiled.clear)
after_fork(reused.clear)


def of(code: Any) -> list[Any]:
    return list(frames.native()._debug_get_cache_entry_list(code))


def current_lookup() -> Lookup | None:
    """Return the lookup whose miss this thread is handling."""
    miss = frames.here.miss
    if miss is None:
        return None
    link = BACKEND_LINKS[0] if hasattr(miss.callback, BACKEND_LINKS[0]) else BACKEND_LINKS[1]
    backend = miss.callback
    while hasattr(backend, link):
        backend = getattr(backend, link)
    try:
        return Lookup(weakref.ref(backend), miss.region)
    except TypeError:  # this backend takes no weak reference, so we never reuse its entries
        return None


def candidates(frame: Any, lookup: Lookup) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the code, guards and compile id of each entry whose guards the lookup would check, in its order."""
    found = [
        (filed.region != lookup.region, entry.code, entry.guard_manager, entry.compile_id)
        for entry in of(frame.f_code)
        if (filed := getattr(entry.guard_manager, "_autopatch_lookup", None)) and lookup.would_find(filed)
    ]
    for _, code, guards, compile_id in sorted(found, key=lambda row: row[0]):
        if code is not None:
            yield code, guards, compile_id


def add_guard(root: Any, check: Callable[[Any], bool], reason: str) -> None:
    try:
        root.add_lambda_guard(check, [reason], None)
    except TypeError:  # older releases take no user stack
        root.add_lambda_guard(check, [reason])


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
    """Note each new entry's lookup. A patch must share this before it uses the functions above."""
    expect(frames.native(), "_debug_get_cache_entry_list")
    frames.wrap_compile(edits, _note_entry)


def _note_entry(code: Any, *args: Any, **kwargs: Any) -> Step:
    result = yield
    if result.guarded_code is not None:
        result.guarded_code.guard_manager._autopatch_lookup = current_lookup()
        _unfiled[:] = [(weakref.ref(result.guarded_code), weakref.ref(code), threading.get_ident())]
        reused.clear()
    return result
