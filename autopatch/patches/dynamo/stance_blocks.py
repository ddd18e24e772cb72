"""Patch `stance-blocks`: a worker's `with set_stance(...)` covers only that thread and its helpers.

Upstream: the stance and `error_on_graph_break` are process-wide, and blocks that overlap leave one behind.
Patch: a worker's block opens a scope. A plain call, and a block on the main thread, stay process-wide.
Fallback: stands aside on an untested release, and declines if `set_stance` has changed shape.
Remove when: stances are per thread.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs, expect, expect_function
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Lock
from autopatch.core.scopes import Scope, assign_scope_value, here, own_scopes, scope_value
from autopatch.settings.store import assignments_are_shared

_STANCE = "stance"
_STRICT = "error_on_graph_break"
_STASHED = "autopatch_blocks"
_ATTEMPTS = 8
_lock = Lock()
_open: set[Scope] = set()
_edits: list[Edits] = []  # the patch's, while it is applied


def _in_force(key: str, otherwise: Any) -> Any:
    native = sys.modules["torch"]._C
    scopes = here.scopes
    if native._is_key_in_tls(_STASHED):
        scopes += native._get_obj_in_tls(_STASHED)
    return scope_value(key, otherwise, scopes)


@_lock.guard
def _reach_backward_passes(edits: Edits) -> None:
    """A backward pass may run on autograd's threads, which get what its starter has stashed.

    Only from a worker's first block on, so that other programs' backward passes do not pay for it.
    """
    edits.share(backward_passes, sys.modules["torch"].autograd)


def backward_passes(autograd: Any, edits: Edits) -> None:
    edits.wrap(autograd, "_engine_run_backward", _run_backward)


def _run_backward(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    if scope_value(_STANCE) is None and scope_value(_STRICT) is None:
        return wrapped(*args, **kwargs)
    try:
        unsafe.stash(_STASHED, here.scopes)
        return wrapped(*args, **kwargs)
    finally:
        unsafe.unstash(_STASHED)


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
    dynamo = sys.modules["torch._dynamo.eval_frame"]
    expect(dynamo, "_stance", "_callback_from_stance")
    expect(sys.modules["torch"].autograd, "_engine_run_backward")
    stock_set = expect_function(decorators, "_set_stance", "stance")
    follow_helpers(edits)

    def shared() -> Any:
        return dynamo._stance.shared if type(dynamo._stance) is _ByThread else dynamo._stance

    def show(stance: Any) -> None:
        stock_set(_ByThread(_standing(stance)) if _open else _standing(stance))

    @_lock.guard
    def set_stance(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
        (stance,) = args
        own = next((scope.values for scope in own_scopes() if _STANCE in scope.values), None)
        if not assignments_are_shared():
            edits.share(torn_stances, dynamo)
        before = shared()
        show(before if own else stance)  # it also checks that we are in no compiled region
        if own:  # a plain call inside a block ends with it, as on stock
            before = own[_STANCE]
            own[_STANCE] = stance
        return _standing(before)

    @_lock.guard
    def enter(wrapped: Any, self: Any, args: Args, kwargs: Kwargs) -> Any:
        vars(self.stance).pop("_autopatch_ended_at", None)
        if assignments_are_shared():
            return wrapped()
        _open.add(Scope({_STANCE: copy.copy(self.stance), id(self): True}).open())
        self.stance._autopatch_ended_at = self.prev  # making the block has set it for all
        show(shared())
        _reach_backward_passes(edits)

    @_lock.guard
    def leave(wrapped: Any, self: Any, args: Args, kwargs: Kwargs) -> Any:
        scope = next((scope for scope in _open if id(self) in scope.values and scope in here.scopes), None)
        scope = scope or next((scope for scope in _open if id(self) in scope.values), None)
        self.stance._autopatch_ended_at = self.prev
        if scope is None:
            return wrapped(*args)
        scope.close()
        _open.remove(scope)
        show(shared())

    edits.on_undo(lambda: setattr(dynamo, "_stance", shared()))
    edits.wrap(decorators, "_set_stance", set_stance)
    edits.wrap(decorators, "set_stance.__enter__", enter)
    edits.wrap(decorators, "set_stance.__exit__", leave)


def torn_stances(dynamo: Any, edits: Edits) -> None:
    """Each call compares the stance with one name after another, and raises if it changed meanwhile.

    Only from a worker's first stance on, so that other programs' warm calls do not pay for it.
    """

    @edits.replacing(dynamo, "_callback_from_stance")
    def callback_from_stance(callback: Any) -> Any:
        for _ in range(_ATTEMPTS - 1):
            try:
                return callback_from_stance.__wrapped__(callback)
            except RuntimeError as error:
                if not str(error).startswith("invalid torch.compile stance"):
                    raise
        return callback_from_stance.__wrapped__(callback)


def _autopatch_strictness(shared: bool, value: bool | None = None) -> bool:
    """Reads or sets it. Returns what the whole process is to have, or for a read what this thread has."""
    if value is None:
        return bool(_in_force(_STRICT, shared) if _strict_scopes else shared)
    if assignments_are_shared():
        return value
    assign_scope_value(_STRICT, value, _in_force(_STRICT, shared), _strict_scopes)
    if scope_value(_STRICT) is not None:
        _reach_backward_passes(_edits[0])
    return shared


_strict_scopes: set[Scope] = set()
_error_on_graph_break: bool  # torch's functions get the code of these two, which so run with torch's globals


def _get_error_on_graph_break() -> bool:
    return _autopatch_strictness(_error_on_graph_break)


def _set_error_on_graph_break(value: bool) -> None:
    global _error_on_graph_break
    before = _error_on_graph_break
    shared = _autopatch_strictness(before, value)
    if shared != before:  # a worker writes nothing, so it cannot undo the main thread's change
        _error_on_graph_break = shared


def apply_to_graph_breaks(utils: Any, edits: Edits) -> None:
    if hasattr(utils, "_error_on_graph_break"):  # from torch 2.9
        _edits[:] = [edits]
        edits.set(utils, "_autopatch_strictness", _autopatch_strictness)
        for donor in (_get_error_on_graph_break, _set_error_on_graph_break):
            unsafe.swap_code(expect_function(utils, donor.__name__), donor, edits)
