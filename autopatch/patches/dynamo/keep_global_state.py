"""Patch `keep-global-state`: the end of a compile does not undo what another thread set meanwhile.

Upstream: dynamo restores the default dtype, the matmul precision and the deterministic flag, then checks that they are
as they were.
Patch: let it, and afterwards repeat the other threads' latest calls. A graph that was traced while the dtype changed
may have the passing one in it, so it is compiled again.
Fallback: stands aside on an untested release, and declines if one of the setters is missing.
Remove when: `preserve_global_state` restores only what the compile changed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Lock, after_fork
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.stack import caller

from . import entries, frames

_SETTERS = (
    "_set_default_dtype",
    "_set_default_tensor_type",
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_deterministic_algorithms",
)
_NEWER_SETTERS = ("_set_fp32_precision_setter",)
_ATTEMPTS = 3

_lock = Lock()


class _Changes(Scope):
    """What other threads set during one compile."""

    def __init__(self) -> None:
        super().__init__({_Changes: True})
        self.calls: dict[Any, Callable[[], object]] = {}  # the latest of each kind, oldest first
        self.dtype_changed = False

    def run_and_repeat(self, convert: Callable[[], Any]) -> Any:
        global _changes
        try:
            _changes = self
            return self.run(convert)
        finally:
            try:
                self._repeat()
            finally:
                _changes = None  # Ctrl-C may have ended the wait for the lock

    @_lock.guard
    def _repeat(self) -> None:
        global _changes
        _changes = None
        for call in self.calls.values():
            call()


_changes: _Changes | None = None  # of the compile that is under way


def _forget_parents_compile() -> None:
    global _changes
    _changes = None


after_fork(_forget_parents_compile)


def _keep_others_changes(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    convert = partial(wrapped, *args, **kwargs)
    if _changes is not None:  # a compile within a compile
        return convert()
    for attempts_left in reversed(range(_ATTEMPTS)):
        changes = _Changes()
        try:
            result = changes.run_and_repeat(convert)
        except AssertionError:
            # A change that comes after the restore fails dynamo's check of its own new guards.
            if attempts_left and changes.calls:
                continue
            raise
        if not changes.dtype_changed or result.guarded_code is None:
            return result
    reason = "another thread changed the default dtype meanwhile"
    entries.add_guard(result.guarded_code.guard_manager.root, lambda _: False, reason)
    return result


def apply(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "preserve_global_state")
    follow_helpers(edits)
    native = sys.modules["torch"]._C
    for name in _SETTERS + tuple(name for name in _NEWER_SETTERS if hasattr(native, name)):
        _watch_setter(native, name, edits)
    frames.wrap_conversion(edits, _keep_others_changes)


def _watch_setter(native: Any, name: str, edits: Edits) -> None:
    @edits.replacing(native, name)
    def watched(*args: Any, **kwargs: Any) -> Any:
        # A setter's warnings name its caller, and users filter them by that.
        return _set_and_note(watched.__wrapped__, unsafe.calling_from(caller()), args, kwargs)

    # FX graphs and pickle find it by these.
    watched.__module__ = native.__name__
    watched.__qualname__ = name


@_lock.guard
def _set_and_note(setter: Any, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    native = sys.modules["torch"]._C
    dtype = native.get_default_dtype()
    result = call(setter, args, kwargs)
    changes = _changes
    if changes is not None and not scope_value(_Changes):
        changes.dtype_changed |= native.get_default_dtype() != dtype
        kind = setter, args[:-1]  # the precision setter takes a backend and an operation first
        changes.calls.pop(kind, None)
        changes.calls[kind] = partial(call, setter, args, kwargs)
    return result
