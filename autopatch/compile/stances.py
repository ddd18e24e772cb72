"""Patch `stance-blocks`: a worker's `with set_stance(...)` or `error_on_graph_break` covers only what it takes part in.

A plain call, and a block on the main thread, stay process-wide.
"""

from __future__ import annotations

import copy
import sys
import threading
from typing import Any

from ..core import tricks
from ..core.edits import Edits, expect, expect_function
from ..core.locks import ForkSafeLock
from ..core.work import Work, assign_fact, fact, here, own_works
from ..settings.store import assignments_are_shared
from ..settings.threads import follow_helpers

_STANCE, _STRICT, _STASHED = "stance", "error_on_graph_break", "autopatch_blocks"
_ATTEMPTS = 8
_lock = ForkSafeLock()
_open: set[Work] = set()
_thread = threading.local()


def _in_force(key: str, otherwise: Any) -> Any:
    """A backward pass may run on autograd's threads, which get what its starter has stashed."""
    native = sys.modules["torch"]._C
    if fact(key) is not None:
        if not hasattr(_thread, "stash"):
            _thread.stash = []
            tricks.stash(_STASHED, _thread.stash)
        _thread.stash[:] = here.works
    elif not hasattr(_thread, "stash") and native._is_key_in_tls(_STASHED):
        return fact(key, otherwise, tuple(native._get_obj_in_tls(_STASHED)))
    return fact(key, otherwise)


def _standing(stance: Any) -> Any:
    """Blocks overlap, so the stance that one puts back may be that of another which has ended."""
    while (earlier := vars(stance).get("_autopatch_ended_at")) is not None:
        stance = earlier
    return stance


class _ByThread:
    """In the place of dynamo's stance, but only while a worker's block is open."""

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __repr__(self) -> str:
        return repr(_standing(_in_force(_STANCE, self.shared)))

    def __getattr__(self, name: str) -> Any:
        return getattr(_standing(_in_force(_STANCE, self.shared)), name)


def apply(decorators: Any, edits: Edits) -> None:
    dynamo, block = sys.modules["torch._dynamo.eval_frame"], expect_function(decorators, "set_stance")
    expect(dynamo, "_stance", "_callback_from_stance")
    stock_set = expect_function(decorators, "_set_stance", "stance")
    stock_enter, stock_exit = (expect_function(block, name, "self") for name in ("__enter__", "__exit__"))
    follow_helpers(edits)

    def shared() -> Any:
        return dynamo._stance.shared if type(dynamo._stance) is _ByThread else dynamo._stance

    def show(stance: Any) -> None:
        stock_set(_ByThread(_standing(stance)) if _open else _standing(stance))

    @edits.replacing(decorators, "_set_stance")
    def set_stance(stance: Any) -> Any:
        with _lock:
            own = next((work.facts for work in own_works() if _STANCE in work.facts), None)
            if not assignments_are_shared():
                _look_again_if_torn(dynamo, edits)
            before = shared()
            show(before if own else stance)  # it also checks that we are in no compiled region
            if own:  # a plain call inside a block ends with it, as on stock
                before, own[_STANCE] = own[_STANCE], stance
            return _standing(before)

    @edits.replacing(block, "__enter__")
    def enter(self: Any) -> Any:
        with _lock:
            vars(self.stance).pop("_autopatch_ended_at", None)
            if assignments_are_shared():
                return stock_enter(self)
            _open.add(Work({_STANCE: copy.copy(self.stance), id(self): True}))
            self.stance._autopatch_ended_at = self.prev  # making the block has set it for all
            show(shared())
            _in_force(_STANCE, None)

    @edits.replacing(block, "__exit__")
    def leave(self: Any, *exception: Any) -> Any:
        with _lock:
            work = next((work for work in _open if id(self) in work.facts and work in here.works), None)
            work = work or next((work for work in _open if id(self) in work.facts), None)
            self.stance._autopatch_ended_at = self.prev
            if work is None:
                return stock_exit(self, *exception)
            work.end()
            _open.remove(work)
            show(shared())

    edits.on_undo(lambda: setattr(dynamo, "_stance", shared()))


def _look_again_if_torn(dynamo: Any, edits: Edits) -> None:
    """Each call compares the stance with one name after another, and raises if it changed meanwhile.

    Only from a worker's first stance on, so that other programs' warm calls do not pay for it.
    """
    stock = dynamo._callback_from_stance

    @edits.replacing(dynamo, "_callback_from_stance")
    def callback_from_stance(callback: Any) -> Any:
        for _ in range(_ATTEMPTS - 1):
            try:
                return stock(callback)
            except RuntimeError as error:
                if not str(error).startswith("invalid torch.compile stance"):
                    raise
        return stock(callback)


def _autopatch_strictness(shared: bool, value: bool | None = None) -> bool:
    """Reads or sets it. Returns what the whole process is to have, or for a read what this thread has."""
    if value is None:
        return bool(_in_force(_STRICT, shared) if _strict_works else shared)
    if assignments_are_shared():
        return value
    assign_fact(_STRICT, value, _in_force(_STRICT, shared), _strict_works)
    _in_force(_STRICT, shared)
    return shared


_strict_works: set[Work] = set()
_error_on_graph_break: bool  # torch's functions get the code of these two, which so run with torch's globals


def _get_error_on_graph_break() -> bool:
    return _autopatch_strictness(_error_on_graph_break)


def _set_error_on_graph_break(value: bool) -> None:
    global _error_on_graph_break
    if (shared := _autopatch_strictness(before := _error_on_graph_break, value)) != before:
        _error_on_graph_break = shared


def apply_to_graph_breaks(utils: Any, edits: Edits) -> None:
    if hasattr(utils, "_error_on_graph_break"):  # from torch 2.9
        edits.set(utils, "_autopatch_strictness", _autopatch_strictness)
        for donor in (_get_error_on_graph_break, _set_error_on_graph_break):
            tricks.swap_code(expect_function(utils, donor.__name__), donor, edits)
