"""Patch `safe-reset`: `torch.compiler.reset()` does not crash other threads' calls.

Upstream: it frees a function's cache while their C code may be reading it.
Patch: if other threads use dynamo, empty the entries instead, and hold on to their parts until no other thread is in a
compiled call.
Fallback: stands aside on torch 2.8, and declines if `reset_code` or dynamo's cache entries have changed shape.
Remove when: torch 2.15 is no longer supported.
"""

from __future__ import annotations

import gc
import operator
import sys
import weakref
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from autopatch.core import versions
from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.errors import NotNeeded
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.patches.dynamo import entries, frames, spare_entries

_MAY_FREE = "whether this reset may free the caches"

_callers: set[int] = set()  # threads that we have seen in dynamo
_in_use: list[Any] = []
_emptied: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_regions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # each `isolate_recompiles` context
_marked_regions: dict[int, set[int]] = {}  # by id of the code object


def apply(convert_frame: Any, edits: Edits) -> None:
    if not versions.Span("torch", "2.9").holds():
        raise NotNeeded("on torch 2.8 a cache entry cannot outlast a reset, which frees the entry's backend")
    dynamo = sys.modules["torch._dynamo"]
    expect(entries.native(), "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    edits.share(entries.cache_entries, convert_frame)
    spare_entries.prepare(edits)
    edits.on_undo(_in_use.clear)
    frames.wrap_conversion(edits, _before_compile)
    if hasattr(dynamo.eval_frame, "_next_isolate_recompiles_id"):  # from torch 2.13
        edits.wrap(dynamo.eval_frame, "_TorchDynamoContext.__init__", _note_region)
        frames.wrap_miss(edits, _note_marks)
    edits.wrap(dynamo, "reset_code_caches", _look_at_threads)
    edits.wrap(dynamo, "reset_code", _reset_code)
    edits.wrap(dynamo.eval_frame, "reset_code", _reset_code)


def _look_at_threads(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Look at the other threads' stacks before and after a whole reset. Doing so for each function would be slow."""
    may_free = not _others_in_calls() and not _callers - {get_ident()}
    result = Scope({_MAY_FREE: may_free}).run(wrapped, *args, **kwargs)
    if may_free or not _others_in_calls():
        _in_use.clear()
    return result


def _reset_code(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    may_free = scope_value(_MAY_FREE, among=own_scopes())
    if may_free is None:  # the user resets one function
        return _look_at_threads(_reset_code, None, (wrapped, None, args, kwargs), {})
    (code,) = args
    if may_free:
        _marked_regions.pop(id(code), None)
        return wrapped(code)
    return _empty(code)


def _empty(code: CodeType) -> None:
    """Make a function's entries match no call and count against no limit, without freeing them."""
    native = entries.native()
    entries.wait_until_filed()  # or that entry would outlive what dynamo knows of it
    for entry in entries.of(code):
        guards = entry.guard_manager
        if entry.code is not None:
            _in_use.extend([entry.code, guards, guards.root, guards.diff_guard_root])
            spare_entries.invalidate(guards, spare_entries.spare_guards())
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


def _others_in_calls() -> bool:
    """Whether another thread is in a compiled call. This also brings `_callers` up to date."""
    stacks = _current_frames()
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
    if sys.version_info[:2] == (3, 11) and gc.isenabled():  # there, a collection inside the call can deadlock
        # No Python code runs between the three calls, so Ctrl-C cannot leave the collector off.
        return list(map(operator.methodcaller("__call__"), (gc.disable, sys._current_frames, gc.enable)))[1]
    return sys._current_frames()


def _before_compile(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    _callers.add(get_ident())
    if _emptied.pop(id(args[0].f_code), None) is not None:
        frame_state = args[3] if len(args) > 3 else kwargs["frame_state"]
        frame_state.clear()  # this holds what dynamo has learnt of the function, and we can reach it only here
    return wrapped(*args, **kwargs)


def _note_region(wrapped: Any, context: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    if context._isolate_recompiles_id >= 0:
        _regions[context._isolate_recompiles_id] = context


def _note_marks(wrapped: Any, callback: Any, args: Args, kwargs: Kwargs) -> Any:
    """If the result has a strategy, such as run-only, dynamo's C code marks the region with it."""
    region = entries.current_region()
    result = wrapped(*args, **kwargs)
    if region in _regions:
        action = result.frame_exec_strategy.cur_action
        if action != type(action).DEFAULT:
            _marked_regions.setdefault(id(args[0].f_code), set()).add(region)
    return result
