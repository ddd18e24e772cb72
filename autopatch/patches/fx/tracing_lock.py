"""The tracing lock: FX traces, dynamo's compiles and direct calls of inductor run one at a time.

A trace patches `nn.Module.__call__` and more for the whole process, and a compile takes those patches off and puts
them back. A compile takes this lock inside dynamo's `compile_lock`.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from autopatch.core import locks
from autopatch.core.devices import tracing_lock
from autopatch.core.locks import Activity, Hold, run_locked
from autopatch.core.scopes import Scope, here

from . import traces

_ADVICE = "They overlap as on stock torch. If one waits for the other, set AUTOPATCH_DISABLE=fx-turns."
_at_compile_lock: set[Scope] = set()  # each maps the Holds that its thread is part of to when it began
_PARKED = 0.05  # seconds. Dynamo skips many frames without taking its lock, and is quicker than this about it


def _deadline(holder: Hold) -> float:
    if holder.activity is TRACE and _is_autograd_thread():
        return 0
    return locks.SHORT_WAIT


def _deadline_of_compile(holder: Hold) -> float:
    # We have `compile_lock`, so a holder that wants it, as a trace of torch.cond does, stands still until we end.
    now = time.monotonic()
    for scope in list(_at_compile_lock):
        if now - scope.values.get(holder, now) > _PARKED and not scope.is_mine():
            return 0
    return _deadline(holder)


def _deadline_of_inductor(holder: Hold) -> float:
    return locks.LONG_WAIT if holder.activity is INDUCTOR else _deadline(holder)


TRACE = Activity("trace", _deadline, _ADVICE)
COMPILE = Activity("compile", _deadline_of_compile, _ADVICE)
INDUCTOR = Activity("call of inductor", _deadline_of_inductor, _ADVICE)


def run(activity: Activity, function: Callable[[], Any]) -> Any:
    traces.join_by_dispatch_mode()
    return run_locked(tracing_lock, activity, function)


def wanting_compile_lock(function: Callable[[], Any]) -> Any:
    """Around a call that takes dynamo's lock. With the tracing lock held, that is against the lock order."""
    holds = [scope for scope in here.scopes if tracing_lock in scope.values]
    if not holds:
        return function()
    scope = Scope(dict.fromkeys(holds, time.monotonic()))
    try:
        _at_compile_lock.add(scope)
        return scope.run(function)
    finally:
        _at_compile_lock.discard(scope)


def _is_autograd_thread() -> bool:
    """Such a thread runs the backward pass of a traced function while the tracer waits for it."""
    in_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
    return in_backward and type(threading.current_thread()).__name__ == "_DummyThread"
