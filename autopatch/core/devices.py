"""One lock for each GPU. A timing synchronizes the device, which would end another thread's graph capture."""

from __future__ import annotations

import sys
from typing import Any

from . import options
from .locks import Activity, Hold, Lock
from .scopes import scope_value

tracing_lock = Lock()  # see patches/fx/tracing_lock.py
_locks: dict[int, Lock] = {}


def device_lock(device: int) -> Lock:
    return _locks.get(device) or _locks.setdefault(device, Lock())


def is_compiling_or_tracing() -> bool:
    """Such a thread holds locks that come last in the lock order, so it waits for no earlier one."""
    compile_lock: Any = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    return scope_value(tracing_lock) is not None or (compile_lock is not None and compile_lock._is_owned())


def autotune_wait(holder: Hold) -> float:
    return 0 if is_compiling_or_tracing() else options.current.autotune_wait


ADVICE = "Results stay right, but timings may be disturbed. AUTOPATCH_AUTOTUNE_WAIT sets this wait."
TUNING = Activity("kernel tuning", autotune_wait, ADVICE)
CAPTURE = Activity("CUDA graph capture", autotune_wait, ADVICE)
