"""Notes a kernel's compile. One that is part of a tuning, or of a torch.compile, stays inside that event."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Args, Kwargs
from autopatch.core.scopes import Scope, scope_value
from autopatch.patches.triton import describe

from . import causes

KIND = "kernel compile"


class _Compile:
    """One event. That of a tuner's `warmup` covers its whole grid."""

    def __init__(self) -> None:
        self.scope = Scope({_Compile: self})
        self.name = ""  # stays empty if nothing is compiled
        self.cause = ""
        self.outcome = "from the disk cache"

    def run(self, function: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        try:
            result = self.scope.run(function)
        except Exception as error:
            self._note(time.perf_counter() - started, "failed", f"{type(error).__name__}: {error}")
            raise
        is_pending = type(result).__name__ == "FutureKernel"  # under the user's AsyncCompileMode
        self._note(time.perf_counter() - started, "left to AsyncCompileMode" if is_pending else self.outcome)
        return result

    def begin(self, name: str, changes: list[causes.Change]) -> None:
        self.name = name
        self.cause = "; ".join(change.words for change in changes)[:400] or "first call"
        events.count(events.specializations, name, **{f"{change.kind} {change.argument}": 1 for change in changes})
        events.begin(self.scope, KIND, name, self.cause)

    def _note(self, seconds: float, outcome: str, reason: str = "") -> None:
        if self.name:
            from_disk = int(outcome == "from the disk cache")
            events.count(events.jit_kernels, self.name, compiles=1, from_disk=from_disk, compile_seconds=seconds)
            events.note_compile_time(self.name, seconds)
            events.add(KIND, self.name, seconds, self.cause, outcome, reason=reason)


def compile_kernel(wrapped: Any, jit: Any, args: Args, kwargs: Kwargs) -> Any:
    def begin_and_compile(current: _Compile) -> Any:
        current.begin(describe.function_name(jit.fn), causes.since_nearest(jit, specialization))
        return wrapped(*args, **kwargs)

    specialization = causes.remember(jit, *args[1:6])
    if scope_value(events.RUNNING):
        return wrapped(*args, **kwargs)
    if warm_up := scope_value(_Compile):
        return begin_and_compile(warm_up)
    current = _Compile()
    return current.run(partial(begin_and_compile, current))


def warm_up(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    return _Compile().run(partial(wrapped, *args, **kwargs))


def generate_code(wrapped: Any, source: Any, args: Args, kwargs: Kwargs) -> Any:
    """Triton comes here only if its cache folder lacks the kernel."""
    if current := scope_value(_Compile):
        current.outcome = "compiled"
    return wrapped(*args, **kwargs)
