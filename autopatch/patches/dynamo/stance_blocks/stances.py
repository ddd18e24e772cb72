"""Sets, enters and leaves a stance. In each function, `stock_set` is dynamo's own `_set_stance`."""

from __future__ import annotations

import copy
import sys
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.scopes import Scope, here, own_scopes
from autopatch.settings.contexts import counts_as_main_thread

from .workers import STANCE, in_force, lock, reach_backward_passes

_ATTEMPTS = 8
_open: set[Scope] = set()  # the blocks of all workers


class _ByThread:
    """Stands in for dynamo's stance while any worker has a block open, and gives each thread its own."""

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __repr__(self) -> str:
        return repr(_standing(in_force(STANCE, self.shared)))

    def __getattr__(self, name: str) -> Any:
        return getattr(_standing(in_force(STANCE, self.shared)), name)


@lock.guard
def set_stance(edits: Edits, stock_set: Any, wrapped: Any, block: None, args: Args, kwargs: Kwargs) -> Any:
    (stance,) = args
    own = next((scope.values for scope in own_scopes() if STANCE in scope.values), None)
    if not counts_as_main_thread():
        edits.share(workers_stances, sys.modules["torch._dynamo.eval_frame"])
    before = _shared()
    _show(before if own else stance, stock_set)  # torch also checks there that we are in no compiled region
    if own:  # a plain call inside a block ends with that block, as on stock
        before = own[STANCE]
        own[STANCE] = stance
    return _standing(before)


@lock.guard
def enter(edits: Edits, stock_set: Any, wrapped: Any, block: Any, args: Args, kwargs: Kwargs) -> Any:
    vars(block.stance).pop("_autopatch_ended_at", None)
    if counts_as_main_thread():
        return wrapped()
    edits.share(workers_stances, sys.modules["torch._dynamo.eval_frame"])
    _open.add(Scope({STANCE: copy.copy(block.stance), id(block): True}).open())
    block.stance._autopatch_ended_at = block.prev  # torch set the stance for all threads when the block was made
    _show(_shared(), stock_set)
    reach_backward_passes(edits)


@lock.guard
def leave(edits: Edits, stock_set: Any, wrapped: Any, block: Any, args: Args, kwargs: Kwargs) -> Any:
    scope = next((scope for scope in _open if id(block) in scope.values and scope in here.scopes), None)
    scope = scope or next((scope for scope in _open if id(block) in scope.values), None)
    block.stance._autopatch_ended_at = block.prev
    if scope is None:
        return wrapped(*args)
    scope.close()
    _open.remove(scope)
    _show(_shared(), stock_set)


def _shared() -> Any:
    stance = sys.modules["torch._dynamo.eval_frame"]._stance
    return stance.shared if type(stance) is _ByThread else stance


def _show(stance: Any, stock_set: Any) -> None:
    stock_set(_ByThread(_standing(stance)) if _open else _standing(stance))


def _standing(stance: Any) -> Any:
    """Blocks overlap, so one may put back the stance of another that has ended. Then take the stance before that."""
    while (earlier := vars(stance).get("_autopatch_ended_at")) is not None:
        stance = earlier
    return stance


def workers_stances(dynamo: Any, edits: Edits) -> None:
    """Each compiled call compares the stance with one name after another, and raises if it changes meanwhile.

    We retry that only from a worker's first stance on, so that other programs' warm calls do not pay for it.
    """
    edits.on_undo(lambda: setattr(dynamo, "_stance", _shared()))

    @edits.replacing(dynamo, "_callback_from_stance")
    def callback_from_stance(callback: Any) -> Any:
        for _ in range(_ATTEMPTS - 1):
            try:
                return callback_from_stance.__wrapped__(callback)
            except RuntimeError as error:
                if not str(error).startswith("invalid torch.compile stance"):
                    raise
        return callback_from_stance.__wrapped__(callback)
