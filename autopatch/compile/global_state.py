"""Patch `keep-global-state`: the end of a compile does not undo what another thread set meanwhile.

Dynamo restores the default dtype, the matmul precision and the deterministic flag, then checks that
they are as they were. We let it, and afterwards repeat the other threads' latest calls. A graph that was traced
while the dtype changed may have the passing one in it, so it is not kept.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.edits import Edits, expect, expect_function
from ..core.locks import ForkSafeLock, after_fork
from ..core.work import Work, fact
from ..settings.threads import follow_helpers
from .stand_ins import never_match

_SETTERS = (
    "_set_default_dtype",
    "_set_default_tensor_type",
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_deterministic_algorithms",
)
_NEWER_SETTERS = ("_set_fp32_precision_setter",)
_ATTEMPTS = 3
_DTYPE_CHANGED = "a mark among the calls"

_lock = ForkSafeLock()
_watches: list[dict[Any, Callable[[], object]]] = []  # in a compile: others' latest call of each kind, oldest first
after_fork(_watches.clear)


def keeping_others_changes(convert: Callable[[], Any]) -> Any:
    if _watches:  # a compile within a compile
        return convert()
    for attempts_left in reversed(range(_ATTEMPTS)):
        _watches.append({})
        calls = _watches[0]
        try:
            with Work({_lock: True}):
                result = convert()
            if _DTYPE_CHANGED not in calls or result.guarded_code is None:
                return result
            if not attempts_left:
                never_match(result.guarded_code.guard_manager, "another thread changed the default dtype meanwhile")
                return result
        except AssertionError:
            # A change that comes after the restore fails dynamo's check of its own new guards.
            if not (attempts_left and calls):
                raise
        finally:
            with _lock:
                _watches.clear()
                for call in calls.values():
                    call()


def watch_setters(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "preserve_global_state")
    follow_helpers(edits)
    native = sys.modules["torch"]._C
    for name in _SETTERS + tuple(name for name in _NEWER_SETTERS if hasattr(native, name)):
        _watch_setter(native, name, edits)


def _watch_setter(native: Any, name: str, edits: Edits) -> None:
    setter = expect_function(native, name)

    @edits.replacing(native, name)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            dtype, result = native.get_default_dtype(), setter(*args, **kwargs)
            if _watches and not fact(_lock):
                if native.get_default_dtype() != dtype:
                    _watches[0][_DTYPE_CHANGED] = int
                kind = setter, args[:-1]  # the precision setter takes a backend and an operation first
                _watches[0].pop(kind, None)
                _watches[0][kind] = partial(setter, *args, **kwargs)
            return result

    watched.__module__, watched.__qualname__ = native.__name__, name  # FX graphs and pickle find it by these
