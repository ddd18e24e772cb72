"""Patch `autotune-lock`: one tuning at a time, and right results even when the lock is not taken."""

from __future__ import annotations

import sys
from typing import Any

from .. import options, problems
from ..edits import Edits, expect, expect_function
from ..locks import ForkSafeLock
from ..own_frames import never_compiled
from .state import make_private

_tuning = ForkSafeLock()


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.runtime.autotuner, "Autotuner")
    tuner_class = triton.runtime.autotuner.Autotuner
    for name in ("run", "warmup"):
        expect_function(tuner_class, name)
    make_private(tuner_class, edits)
    for name in ("run", "warmup"):
        _serialize(tuner_class, name, edits)
    tuner_class.run.serialized = True  # tells fla not to add its own global lock


def _serialize(tuner_class: type, name: str, edits: Edits) -> None:
    method = getattr(tuner_class, name)

    @edits.replacing(tuner_class, name)
    @never_compiled
    def locked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not edits.active:
            return method(self, *args, **kwargs)
        # Put back afterwards: a hook may launch this kernel again, and an error must not leave tensors behind.
        outer = self.nargs, self.restore_copies
        taken = _take_lock()
        try:
            return method(self, *args, **kwargs)
        finally:
            if taken:
                _tuning.release()
            self.nargs, self.restore_copies = outer


def _take_lock() -> bool:
    if _tuning.acquire(0):
        return True
    wait = options.current.autotune_wait
    if not wait or _holds_compile_lock():  # the holder's hooks may be waiting to compile
        return False
    if _tuning.acquire(wait):
        return True
    problems.warn_once(
        f"waited {wait:g} s (AUTOPATCH_AUTOTUNE_WAIT) for another thread's Triton tuning, and went on beside it. "
        "Results stay right, but timings may be disturbed."
    )
    return False


def _holds_compile_lock() -> bool:
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    return hasattr(lock, "_is_owned") and bool(lock._is_owned())  # type: ignore[union-attr]
