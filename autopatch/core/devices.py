"""Who waits for whom on a GPU. A timing synchronizes the device, which would end another thread's graph capture."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from . import options, problems
from .work import COMPILE, TRACE, Sides, fact

_sides: defaultdict[int, Sides] = defaultdict(Sides)


def timing(device: int) -> AbstractContextManager[None]:
    return _sides[device].enter("timing", wait_a_while)


def capturing(device: int) -> AbstractContextManager[None]:
    return _sides[device].enter("capturing", wait_a_while)


def wait_a_while(until: Callable[[float], bool]) -> bool:
    """`until(seconds)` waits for another thread's tuning or capture, and tells whether that has ended."""
    if until(0):
        return True
    lock: Any = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    # The other's hooks may want to compile or trace, and so be waiting for us.
    blocks_hooks = fact(COMPILE) or fact(TRACE) or (hasattr(lock, "_is_owned") and lock._is_owned())
    if blocks_hooks or not (patience := options.current.autotune_wait):
        return False
    if until(patience):
        return True
    problems.warn_once(
        f"waited {patience:g} s (AUTOPATCH_AUTOTUNE_WAIT) for another thread's Triton tuning or CUDA graph capture, "
        "and went on beside it, as on stock. Results stay right, but timings may be disturbed."
    )
    return False
