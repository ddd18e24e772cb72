"""The tracing lock, with which FX traces and dynamo's compiles run one at a time.

A trace patches `nn.Module.__call__` and more for the whole process, and a compile takes those patches off and puts
them back. A trace may compile, as `torch.cond` does. So nobody waits for this lock while holding dynamo's.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from autopatch.core import locks
from autopatch.core.locks import Activity, Hold, Lock, locked
from autopatch.core.scopes import scope_value
from autopatch.core.steps import Step

from . import traces

_ADVICE = "They overlap as on stock torch. If one waits for the other, set AUTOPATCH_DISABLE=fx-turns."

lock = Lock()


def _deadline(holder: Hold) -> float:
    if has_compile_lock() or (holder.activity is TRACE and _is_autograd_thread()):
        return 0
    return locks.SHORT_WAIT


TRACE = Activity("trace", _deadline, _ADVICE)
COMPILE = Activity("compile", _deadline, _ADVICE)


def held(activity: Activity) -> Step:
    traces.join_by_dispatch_mode()
    return locked(lock, activity)


def has_compile_lock() -> bool:
    compile_lock: Any = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    return compile_lock is not None and bool(compile_lock._is_owned())


def is_compiling_or_tracing() -> bool:
    """Such a thread holds locks that come last in the lock order, so it waits for no earlier one."""
    return scope_value(lock) is not None or has_compile_lock()


def is_held_by_another_thread() -> bool:
    """Whether another thread is tracing or compiling, and this one is not its helper."""
    holder = lock.holder
    return holder is not None and bool(holder.values) and scope_value(lock) is None


def _is_autograd_thread() -> bool:
    """Such a thread runs the backward pass of a traced function while the tracer waits for it."""
    in_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
    return in_backward and type(threading.current_thread()).__name__ == "_DummyThread"
