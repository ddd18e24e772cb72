"""Patch `safe-reset`: `torch.compiler.reset()` does not crash other threads' calls.

Upstream: it frees a function's cache while their C code may be reading it.
Patch: if other threads use dynamo, empty the entries instead, and hold on to their parts until no other thread is in a
compiled call.
Fallback: stands aside with `compile-once`, whose one-shot entries it uses.
Remove when: dynamo's cache outlives the lookups in it.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function

from . import compile_once

callers: set[int] = set()  # threads that we have seen in dynamo
_in_use: list[Any] = []
_emptied: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_regions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # each `isolate_recompiles` context
_marked_regions: dict[int, set[int]] = {}  # by id of the code object


def apply(dynamo: Any, edits: Edits) -> None:
    native = sys.modules["torch"]._C._dynamo.eval_frame
    expect(native, "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    for module in (dynamo, dynamo.eval_frame):
        _wrap(module, native, edits)
    edits.on_undo(_in_use.clear)
    if hasattr(dynamo.eval_frame, "_next_isolate_recompiles_id"):  # from torch 2.13
        _note_regions(dynamo.eval_frame._TorchDynamoContext, edits)


def _note_regions(context_class: type, edits: Edits) -> None:
    stock = expect_function(context_class, "__init__", "self")

    @edits.replacing(context_class, "__init__")
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self._isolate_recompiles_id >= 0:
            _regions[self._isolate_recompiles_id] = self


def _renumber_regions(code: CodeType) -> None:
    """Only freeing the cache clears an isolated region's run-only mark. Under a new number, the region has none."""
    numbers = sys.modules["torch._dynamo.eval_frame"]._next_isolate_recompiles_id
    for region in _marked_regions.pop(id(code), ()):
        if context := _regions.pop(region, None):
            context._isolate_recompiles_id = next(numbers)
            _regions[context._isolate_recompiles_id] = context


def noting_marks(code: CodeType, region: int, on_miss: Callable[[], Any]) -> Any:
    """If the result has a strategy, such as run-only, dynamo's C code marks the region with it."""
    result = on_miss()
    if region in _regions:
        action = result.frame_exec_strategy.cur_action
        if action != type(action).DEFAULT:
            _marked_regions.setdefault(id(code), set()).add(region)
    return result


def _wrap(module: Any, native: Any, edits: Edits) -> None:
    stock = expect_function(module, "reset_code")

    @edits.replacing(module, "reset_code")
    def reset_code(code: CodeType) -> None:
        if not _others_in_calls() and not callers - {get_ident()}:
            _in_use.clear()
            _marked_regions.pop(id(code), None)
            return stock(code)  # type: ignore[no-any-return]
        compile_once.compiles.wait_until_filed()  # or that entry would outlive what dynamo knows of it
        _in_use.extend(compile_once.compiles.one_shots.empty_all(code))
        default = native._FrameAction.DEFAULT
        native.set_code_exec_strategy(code, native._FrameExecStrategy(default, default))
        if hasattr(native, "_debug_get_precompile_entries") and native._debug_get_precompile_entries(code):
            native._reset_precompile_entries(code)
        _emptied[id(code)] = code
        if id(code) in _marked_regions:
            _renumber_regions(code)
        if not _others_in_calls():
            _in_use.clear()


def _others_in_calls() -> bool:
    """It also adds them to `callers`, and drops those that have ended."""
    found = False
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # on Python 3.11, a collection inside the next call can deadlock
        frames = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    del frames[get_ident()]
    callers.intersection_update({*frames, get_ident()})
    for thread, top in frames.items():
        frame: FrameType | None = top
        while frame is not None and frame.f_globals.get("__name__") != "torch._dynamo.eval_frame":
            frame = frame.f_back
        if frame is not None:
            callers.add(thread)
            found = True
    return found


def before_compile(code: CodeType, frame_state: dict[str, Any]) -> None:
    """What dynamo has learnt of a function is in a dict that we are shown only now."""
    callers.add(get_ident())
    if _emptied.pop(id(code), None) is not None:
        frame_state.clear()
