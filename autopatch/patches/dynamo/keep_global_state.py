"""Patch `keep-global-state`: the end of a compile does not undo the default dtype that another thread set meanwhile.

Upstream: dynamo restores the default dtype, and then checks that it is as it was.
Patch: let it, and afterwards set the other thread's dtype again. A graph that was traced while the dtype changed may
have the wrong one in it, so it is compiled again.
Fallback: stands aside on an untested release, and declines if the setter is missing.
Remove when: `preserve_global_state` restores only what the compile changed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Lock, after_fork
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

from . import entries, frames

_ATTEMPTS = 3
_lock = Lock()


class _Compile(Scope):
    """What other threads have set during one compile."""

    def __init__(self) -> None:
        super().__init__({_Compile: True})
        self.set_again: Callable[[], object] | None = None
        self.dtype_changed = False


_under_way: list[_Compile] = []  # at most one, since a compile holds dynamo's lock
after_fork(_under_way.clear)


def apply(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "preserve_global_state")
    follow_helpers(edits)
    native = sys.modules["torch"]._C

    @edits.replacing(native, "_set_default_dtype")
    def set_default_dtype(*args: Any, **kwargs: Any) -> Any:
        return _set_and_note(partial(set_default_dtype.__wrapped__, *args, **kwargs), native.get_default_dtype)

    frames.wrap_conversion(edits, _keep_others_dtype)


@_lock.guard
def _set_and_note(set_dtype: Callable[[], Any], get_dtype: Callable[[], Any]) -> Any:
    before = get_dtype()
    result = set_dtype()
    if _under_way and not scope_value(_Compile):
        _under_way[0].dtype_changed |= get_dtype() != before
        _under_way[0].set_again = set_dtype
    return result


def _keep_others_dtype(*args: Any, **kwargs: Any) -> Step:
    if _under_way:  # a compile within a compile
        return (yield)
    for attempts_left in reversed(range(_ATTEMPTS)):
        attempt = _Compile()
        try:
            result = yield from _compile_and_set_again(attempt)
        except AssertionError:
            # A change that comes after the restore fails dynamo's check of its own new guards.
            if attempts_left and attempt.set_again:
                continue
            raise
        if not attempt.dtype_changed or result.guarded_code is None:
            return result
    reason = "another thread changed the default dtype meanwhile"
    entries.add_guard(result.guarded_code.guard_manager.root, lambda _: False, reason)
    return result


def _compile_and_set_again(attempt: _Compile) -> Step:
    try:
        _under_way.append(attempt)
        return (yield from attempt.around())
    finally:
        try:
            _set_again(attempt)
        finally:
            del _under_way[:]  # Ctrl-C may have ended the wait for the lock


@_lock.guard
def _set_again(attempt: _Compile) -> None:
    _under_way.clear()
    if attempt.set_again is not None:
        attempt.set_again()
