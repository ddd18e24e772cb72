"""Patch `inductor-turns`: threads can call inductor directly.

Upstream: direct calls, AOTInductor and lazy backward compiles do not pass dynamo's lock. Threads that make them
together register inductor's patterns twice, which raises, and each compiles the same backward graph.
Patch: one thread at a time registers patterns, and a backward graph compiles once.
Fallback: stands aside on an untested release. After a deadline, they overlap as on stock.
Remove when: inductor locks its `lazy_init`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.locks import Activity, run_locked, single_flight
from autopatch.core.steps import Step
from autopatch.patches.fx import tracing_lock

_BACKWARD_COMPILE = Activity(
    "compile of a backward graph",
    lambda holder: 0 if tracing_lock.is_compiling_or_tracing() else locks.LONG_WAIT,
    "Both compile it, as on stock torch.",
)


def apply(passes: Any, edits: Edits) -> None:
    done: set[str] = set()

    def register_alone(*args: Any, **kwargs: Any) -> Step:
        """Registering traces, so this takes the tracing lock. A lock of its own would be taken in both orders."""
        request = repr((args, kwargs))
        if request in done:
            return (yield)
        result = yield from tracing_lock.held(tracing_lock.TRACE)
        done.add(request)
        return result

    edits.wrap(passes, "lazy_init", register_alone)


def apply_to_backward(runtime_wrappers: Any, edits: Edits) -> None:
    if not hasattr(runtime_wrappers, "_AutogradBackwardCompiler"):
        raise NotNeeded("this torch has no one place where a backward graph is compiled")

    @edits.replacing(runtime_wrappers, "_AutogradBackwardCompiler.get_or_compile")
    def compile_once(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.compiled_bw is not None or not edits.is_on:
            return compile_once.__wrapped__(self, *args, **kwargs)
        # Stock looks at `compiled_bw` again, so the second thread compiles nothing.
        call = partial(compile_once.__wrapped__, self, *args, **kwargs)
        return run_locked(single_flight(id(self)), _BACKWARD_COMPILE, call)
