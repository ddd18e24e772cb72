"""Patch `keep-global-state`: the end of a compile does not undo what another thread set meanwhile.

Dynamo restores the default dtype, the matmul precision and the deterministic flag, then checks that
they are as they were. We let it, and afterwards repeat the other threads' latest calls.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from ..edits import Edits, expect, expect_function
from ..locks import ForkSafeLock, after_fork
from ..own_frames import part_of_convert_frame

_SETTERS = (
    "_set_default_dtype",
    "_set_default_tensor_type",
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_deterministic_algorithms",
)
_NEWER_SETTERS = ("_set_fp32_precision_setter",)
_ATTEMPTS = 3


class _Watch:
    """Notes what other threads set while one thread compiles."""

    def __init__(self) -> None:
        self.forget()
        self._lock = ForkSafeLock()

    def forget(self) -> None:
        self.compiler: int | None = None
        self._calls: dict[Any, tuple[Any, Any, Any]] = {}  # the latest of each kind, oldest first

    def call(self, setter: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            result = setter(*args, **kwargs)
            if self.compiler not in (None, threading.get_ident()):
                kind = setter, args[:-1]  # the precision setter takes a backend and an operation first
                self._calls.pop(kind, None)
                self._calls[kind] = setter, args, kwargs
            return result

    def begin(self) -> None:
        with self._lock:
            self.compiler = threading.get_ident()

    def disturbed(self) -> bool:
        return bool(self._calls)

    def end(self) -> None:
        with self._lock:
            calls = self._calls
            self.forget()
            for setter, args, kwargs in calls.values():
                setter(*args, **kwargs)


_watch = _Watch()
after_fork(_watch.forget)


def apply(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "ConvertFrameAssert", "preserve_global_state")
    convert = expect_function(convert_frame.ConvertFrameAssert, "__call__", "self", "frame")
    native = sys.modules["torch"]._C
    for name in _SETTERS + tuple(name for name in _NEWER_SETTERS if hasattr(native, name)):
        _watch_setter(native, name, edits)

    @edits.replacing(convert_frame.ConvertFrameAssert, "__call__")
    @part_of_convert_frame
    def convert_and_put_back(*args: Any, **kwargs: Any) -> Any:
        if _watch.compiler is not None:  # a compile within a compile
            return convert(*args, **kwargs)
        for attempts_left in reversed(range(_ATTEMPTS)):
            _watch.begin()
            try:
                return convert(*args, **kwargs)
            except AssertionError:
                # A change that comes after the restore fails dynamo's check of its own new guards.
                if not (attempts_left and _watch.disturbed()):
                    raise
            finally:
                _watch.end()


def _watch_setter(native: Any, name: str, edits: Edits) -> None:
    setter = expect_function(native, name)

    @edits.replacing(native, name)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return _watch.call(setter, args, kwargs)

    watched.__module__, watched.__qualname__ = native.__name__, name  # FX graphs and pickle find it by these
