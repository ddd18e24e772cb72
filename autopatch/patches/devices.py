"""One lock for each GPU. A timing synchronizes the device, which would end another thread's graph capture."""

from __future__ import annotations

from autopatch.core import options
from autopatch.core.locks import Activity, Hold, Lock

from .fx.tracing_lock import is_compiling_or_tracing

_locks: dict[int, Lock] = {}


def device_lock(device: int) -> Lock:
    return _locks.get(device) or _locks.setdefault(device, Lock())


def autotune_wait(holder: Hold) -> float:
    return 0 if is_compiling_or_tracing() else options.current.autotune_wait


ADVICE = "Results stay right, but timings may be disturbed. AUTOPATCH_AUTOTUNE_WAIT sets this wait."
TUNING = Activity("kernel tuning", autotune_wait, ADVICE)
CAPTURE = Activity("CUDA graph capture", autotune_wait, ADVICE)
