"""Patch `safe-reset`: `torch.compiler.reset()` does not crash other threads' calls.

Upstream: it frees a function's cache while their C code may be reading it.
Patch: if other threads use dynamo, empty the entries instead, and free them at the first reset that finds no other
thread in a compiled call.
Fallback: stands aside on torch 2.8, and declines if `reset_code` or dynamo's cache entries have changed shape.
Remove when: torch 2.15 is no longer supported.
"""

from __future__ import annotations

import gc
import operator
import sys
import weakref
from collections.abc import Iterator
from itertools import chain, compress
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from autopatch.core import versions
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.core.shapes import expect
from autopatch.core.steps import Step
from autopatch.patches.dynamo import duplicate_entries, entries, frames

_MAY_FREE = "whether this reset may free the caches"
_CALL = operator.methodcaller("__call__")

_callers: set[int] = set()  # threads that we have seen in dynamo
_in_use: list[Any] = []
_emptied: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_regions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # each `isolate_recompiles` context
_marked_regions: dict[int, set[int]] = {}  # by id of the code object


def apply(convert_frame: Any, edits: Edits) -> None:
    if versions.RESET_FREES_BACKENDS.holds():
        raise NotNeeded("on torch 2.8 a cache entry cannot survive a reset, which frees the entry's backend")
    dynamo = sys.modules["torch._dynamo"]
    expect(frames.native(), "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    edits.share(entries.cache_entries, convert_frame)
    edits.share(duplicate_entries.duplicate_entries, convert_frame)
    edits.on_undo(_in_use.clear)
    frames.wrap_conversion(edits, _before_compile)
    if hasattr(dynamo.eval_frame, "_next_isolate_recompiles_id"):  # from torch 2.13
        edits.wrap(dynamo.eval_frame, "_TorchDynamoContext.__init__", _note_region)
        frames.wrap_miss(edits, _note_marks)
    edits.wrap(dynamo, "reset_code_caches", _look_at_threads)
    edits.wrap(dynamo, "reset_code", _reset_code)
    edits.wrap(dynamo.eval_frame, "reset_code", _reset_code)


def _look_at_threads(*args: Any, **kwargs: Any) -> Step:
    return _in_one_reset()


def _in_one_reset(step: Step | None = None) -> Step:
    """Look at the other threads' stacks before and after a whole reset. Doing so for each function would be slow."""
    may_free = not _others_in_calls(_current_frames()) and not _callers - {get_ident()}
    result = yield from Scope({_MAY_FREE: may_free}).around(step)
    if may_free or _free_if_idle():
        _in_use.clear()
    return result


def _free_if_idle() -> bool:
    """Free the caches that we have emptied, unless another thread is in a compiled call."""
    stacks = _current_frames()
    if _others_in_calls(stacks) or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return False
    codes = list(_emptied.values())
    try:
        stacks[get_ident()] = sys._getframe()
        # These iterators run no Python code. So no thread can enter a call between our second look and the freeing.
        is_unchanged = map(stacks.__eq__, map(_CALL, [sys._current_frames]))
        freed = map(frames.native().reset_code, chain.from_iterable(compress([codes], is_unchanged)))
        has_freed = len(list(_without_collections(freed))[1:-1]) == len(codes)
    finally:
        stacks.clear()  # it holds this frame
    if has_freed:
        _emptied.clear()
    return has_freed


def _reset_code(code: CodeType, /) -> Step:
    may_free = scope_value(_MAY_FREE, among=own_scopes())
    if may_free is None:  # the user resets one function
        return (yield from _in_one_reset(_reset_code(code)))
    if may_free:
        _marked_regions.pop(id(code), None)
        return (yield)
    return _empty(code)


def _empty(code: CodeType) -> None:
    """Make a function's entries match no call and count against no limit, without freeing them."""
    native = frames.native()
    entries.wait_until_filed()  # or that entry would outlive what dynamo knows of it
    for entry in entries.of(code):
        guards = entry.guard_manager
        if entry.code is not None:
            _in_use.extend([entry.code, guards, guards.root, guards.diff_guard_root, getattr(entry, "backend", None)])
            duplicate_entries.invalidate(guards, duplicate_entries.uncounted_guards())
        entry.guard_manager._autopatch_uncounted = True
    default = native._FrameAction.DEFAULT
    native.set_code_exec_strategy(code, native._FrameExecStrategy(default, default))
    if hasattr(native, "_debug_get_precompile_entries") and native._debug_get_precompile_entries(code):
        native._reset_precompile_entries(code)
    _emptied[id(code)] = code
    # Only freeing the cache clears an isolated region's run-only mark. Under a new number, the region has none.
    for region in _marked_regions.pop(id(code), ()):
        if context := _regions.pop(region, None):
            context._isolate_recompiles_id = next(sys.modules["torch._dynamo.eval_frame"]._next_isolate_recompiles_id)
            _regions[context._isolate_recompiles_id] = context


def _others_in_calls(stacks: dict[int, FrameType]) -> bool:
    """Whether another thread is in a compiled call. This also brings `_callers` up to date."""
    del stacks[get_ident()]
    _callers.intersection_update({*stacks, get_ident()})
    found = False
    for thread, top in stacks.items():
        frame: FrameType | None = top
        while frame is not None and frame.f_globals.get("__name__") != "torch._dynamo.eval_frame":
            frame = frame.f_back
        if frame is not None:
            _callers.add(thread)
            found = True
    return found


def _current_frames() -> Any:
    return list(_without_collections(map(_CALL, [sys._current_frames])))[1]


def _without_collections(work: Iterator[Any]) -> Iterator[Any]:
    """On Python 3.11, a collection inside `sys._current_frames` can deadlock.

    This adds one item before the work and one after it. No Python code runs in between, so
    Ctrl-C cannot leave the collector off.
    """
    restore = gc.enable if gc.isenabled() else tuple
    return chain(map(_CALL, [gc.disable]), work, map(_CALL, [restore]))


def _before_compile(
    converter: Any, /, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, **kwargs: Any
) -> Step:
    _callers.add(get_ident())
    if _emptied.pop(id(frame.f_code), None) is not None:
        frame_state.clear()  # this holds what dynamo has learnt of the function, and we can reach it only here
    return (yield)


def _note_region(context: Any, /, *args: Any, **kwargs: Any) -> Step:
    yield
    if context._isolate_recompiles_id >= 0:
        _regions[context._isolate_recompiles_id] = context


def _note_marks(callback: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
    """If the result has a strategy, such as run-only, dynamo's C code marks the region with it."""
    result = yield
    if (miss := frames.here.miss) is not None and miss.region in _regions:
        action = result.frame_exec_strategy.cur_action
        if action != type(action).DEFAULT:
            _marked_regions.setdefault(id(frame.f_code), set()).add(miss.region)
    return result
