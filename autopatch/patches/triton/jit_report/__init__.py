"""Patch `jit-report`: each compile of a `@triton.jit` kernel leaves an event that says which argument caused it.

Upstream: a kernel compiles again, in silence, for each new constexpr, dtype, alignment and kind of integer.
Patch: wrap the one method that only a miss calls. A warm launch meets none of this.
Fallback: declines if that method has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import time
from typing import Any

from autopatch.core import events, recording
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.steps import Step, with_ending
from autopatch.patches.triton import describe

from . import causes

KIND = "kernel compile"


def apply(triton: Any, edits: Edits) -> None:
    if not hasattr(triton.runtime.JITFunction, "_do_compile"):
        raise NotNeeded("Triton 3.4 has no method that only a miss calls")
    edits.wrap(triton.runtime, "JITFunction._do_compile", _note_compile)
    edits.wrap(triton.runtime, "Autotuner.warmup", _note_warm_up)
    edits.wrap(triton.compiler, "ASTSource.make_ir", _note_code_generation)


def apply_to_gluon(gluon_runtime: Any, edits: Edits) -> None:
    edits.wrap(gluon_runtime, "GluonASTSource.make_ir", _note_code_generation)


class _Compile:
    """One event. That of a tuner's `warmup` covers its whole grid."""

    def __init__(self) -> None:
        self.scope = Scope({_Compile: self})
        self.name = ""  # it stays empty if nothing is compiled
        self.outcome = "from the disk cache"
        self.began = time.perf_counter()

    def around(self, step: Step | None = None) -> Step:
        return self.scope.around(with_ending(step, self._end))

    @recording.guard
    def begin(self, jit: Any, specialization: causes.Specialization) -> None:
        changes = causes.since_nearest(jit, specialization)
        self.name = describe.function_name(jit.fn)
        events.count(events.specializations, self.name, **{f"{one.kind} {one.argument}": 1 for one in changes})
        events.begin(self.scope, KIND, self.name, "; ".join(change.words for change in changes)[:400] or "first call")

    @recording.guard
    def _end(self, result: Any, error: BaseException | None) -> None:
        if not self.name:
            return
        is_pending = type(result).__name__ == "FutureKernel"  # under the user's AsyncCompileMode
        outcome = "left to AsyncCompileMode" if is_pending else self.outcome
        outcome, reason = (outcome, "") if error is None else events.outcome_of(error)
        seconds = time.perf_counter() - self.began
        from_disk = int(outcome == "from the disk cache")
        events.count(events.jit_kernels, self.name, compiles=1, from_disk=from_disk, compile_seconds=seconds)
        events.note_compile_time(self.name, seconds)
        events.end(self.scope, outcome, reason)


def _note_compile(
    jit: Any,
    /,
    key: Any,
    signature: Any,
    device: Any,
    constexprs: Any,
    options: Any,
    attrs: Any,
    *args: Any,
    **kwargs: Any,
) -> Step:
    """A compile that is part of a tuning, or of a torch.compile, stays inside that event."""

    def begin_and_compile(current: _Compile, specialization: causes.Specialization) -> Step:
        current.begin(jit, specialization)
        return (yield)

    specialization = causes.remember(jit, signature, device, constexprs, options, attrs)
    if specialization is None or scope_value(events.RUNNING):
        return (yield)
    if warm_up := scope_value(_Compile):
        return (yield from begin_and_compile(warm_up, specialization))
    current = _Compile()
    return (yield from current.around(begin_and_compile(current, specialization)))


def _note_warm_up(*args: Any, **kwargs: Any) -> Step:
    return _Compile().around()


def _note_code_generation(*args: Any, **kwargs: Any) -> Step:
    """Triton comes here only if its cache folder lacks the kernel."""
    if current := scope_value(_Compile):
        current.outcome = "compiled"
    return (yield)
