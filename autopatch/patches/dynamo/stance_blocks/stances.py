"""Sets, enters and leaves a stance, once a worker has set one."""

from __future__ import annotations

import dataclasses
import sys
import threading
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.locks import Lock
from autopatch.core.scopes import Scope, here, own_scopes
from autopatch.core.shapes import expect
from autopatch.patches.dynamo import stance_hooks
from autopatch.settings.contexts import counts_as_main_thread

from . import backward
from .backward import STANCE

_EVAL_FRAME = "torch._dynamo.eval_frame"
_lock = Lock()
_open: set[Scope] = set()  # the blocks of all workers


class _Field:
    """Each compiled call reads these, so a thread that is in no block calls no other function."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, by_thread: _ByThread | None, owner: type) -> Any:
        if by_thread is None:
            return self
        stance = by_thread.shared
        if backward.under_way:
            stance = backward.in_force(STANCE, stance)
        else:
            for scope in here.scopes:
                if (found := scope.values.get(STANCE)) is not None:
                    stance = found
                    break
        return getattr(_in_effect(stance) if "_autopatch_ended_at" in stance.__dict__ else stance, self.name)


class _ByThread(threading.local):
    """Stands in for dynamo's stance while any worker has a block open, and gives each thread its own."""

    stance = _Field()
    skip_guard_eval_unsafe = _Field()
    backend = _Field()

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __repr__(self) -> str:
        return repr(_in_effect(backward.in_force(STANCE, self.shared)))


def stances_by_thread(decorators: Any, edits: Edits) -> None:
    eval_frame = sys.modules[_EVAL_FRAME]
    expect(_ByThread, *(field.name for field in dataclasses.fields(expect(eval_frame, "DynamoStance"))))
    expect(eval_frame, "_stance")
    edits.share(stance_hooks.stance_choices)
    edits.on_undo(lambda: setattr(eval_frame, "_stance", _shared()))

    def show(stance: Any) -> None:
        """Dynamo's own function also checks that we are in no compiled region."""
        set_stance.__wrapped__(_ByThread(_in_effect(stance)) if _open else _in_effect(stance))

    @edits.replacing(decorators, "_set_stance")
    @_lock.guard
    def set_stance(stance: Any) -> Any:
        own = next((scope.values for scope in own_scopes() if STANCE in scope.values), None) if _open else None
        before = _shared()
        show(before if own else stance)
        if own:  # a plain call inside a block ends with that block, as on stock
            before = own[STANCE]
            own[STANCE] = stance
        return _in_effect(before)

    @edits.replacing(decorators, "set_stance.__enter__")
    @_lock.guard
    def enter(block: Any, /) -> Any:
        vars(block.stance).pop("_autopatch_ended_at", None)
        if counts_as_main_thread() or not edits.is_on:
            return enter.__wrapped__(block)
        _open.add(Scope({STANCE: dataclasses.replace(block.stance), id(block): True}).open())
        block.stance._autopatch_ended_at = block.prev  # torch set the stance for all threads when the block was made
        show(_shared())

    @edits.replacing(decorators, "set_stance.__exit__")
    @_lock.guard
    def leave(block: Any, /, *exception: Any) -> Any:
        scopes = [scope for scope in (*here.scopes, *_open) if id(block) in scope.values]  # this thread's come first
        block.stance._autopatch_ended_at = block.prev
        if not scopes:
            return leave.__wrapped__(block, *exception)
        scopes[0].close()
        _open.remove(scopes[0])
        show(_shared())


def _shared() -> Any:
    stance = sys.modules[_EVAL_FRAME]._stance
    return stance.shared if type(stance) is _ByThread else stance


def _in_effect(stance: Any) -> Any:
    """Blocks overlap, so one may put back the stance of another that has ended. Then we take the stance before that."""
    while (earlier := vars(stance).get("_autopatch_ended_at")) is not None:
        stance = earlier
    return stance
