"""Patch `inductor-turns`: threads can call inductor directly.

Upstream: direct calls, AOTInductor and lazy backward compiles do not pass dynamo's lock, so they register patterns
twice and disturb each other's traces.
Patch: they take the tracing lock, and a backward graph compiles once. `settings-compile` and `limit-report` have a step
in the same wrapper.
Fallback: declines if `compile_fx` has changed shape. After a deadline, they overlap as on stock.
Remove when: inductor locks its own entry points.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from autopatch.core import devices, locks
from autopatch.core.edits import Edits, NotNeeded, expect_function
from autopatch.core.locks import Activity, run_locked, single_flight
from autopatch.patches.config.discovery import require_per_context_settings
from autopatch.patches.dynamo import compile_events
from autopatch.patches.fx import tracing_lock
from autopatch.settings import handover

_BACKWARD_COMPILE = Activity(
    "compile of a backward graph",
    lambda holder: 0 if devices.is_compiling_or_tracing() else locks.LONG_WAIT,
    "Both compile it, as on stock torch.",
)


def for_settings(compile_fx: Any, edits: Edits) -> None:
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    _wrap(compile_fx, "_compile_fx_inner", edits)


def for_lock(compile_fx: Any, edits: Edits) -> None:
    for name in ("compile_fx", "_compile_fx_inner"):
        _wrap(compile_fx, name, edits)


def for_report(compile_fx: Any, edits: Edits) -> None:
    _wrap(compile_fx, "_compile_fx_inner", edits)


def _wrap(compile_fx: Any, name: str, edits: Edits) -> None:
    stock = expect_function(compile_fx, name)

    @edits.replacing(compile_fx, name)
    def lower(*args: Any, **kwargs: Any) -> Any:
        # From the innermost step to the outermost.
        call = partial(stock, *args, **kwargs)
        if "limit-report" in lower.patches:
            call = partial(compile_events.run_inductor, call)
        if "settings-compile" in lower.patches:
            call = partial(handover.run_compile, {}, call)
        if "inductor-turns" in lower.patches:
            call = partial(tracing_lock.run, tracing_lock.INDUCTOR, call)
        return call()


def for_backward(runtime_wrappers: Any, edits: Edits) -> None:
    if not hasattr(runtime_wrappers, "_AutogradBackwardCompiler"):
        raise NotNeeded("this torch has no one place where a backward graph is compiled")
    stock = expect_function(runtime_wrappers._AutogradBackwardCompiler, "get_or_compile", "self")

    @edits.replacing(runtime_wrappers._AutogradBackwardCompiler, "get_or_compile", hot=True)
    def compile_once(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.compiled_bw is not None or not compile_once.patches:
            return stock(self, *args, **kwargs)
        # Stock looks at `compiled_bw` again, so the second thread compiles nothing.
        return run_locked(single_flight(id(self)), _BACKWARD_COMPILE, partial(stock, self, *args, **kwargs))
