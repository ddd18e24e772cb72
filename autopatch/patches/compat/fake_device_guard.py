"""Patch `fake-device-guard`: a compile does not crash because the thread of an earlier one has ended.

Upstream: with no GPU in sight, a CUDA build gives the whole process a placeholder device guard. It belongs to the first
thread that compiles, and is freed with it.
Patch: a thread that never ends makes it in a worker's place.
Fallback: if no thread can start, it is made as on stock.
Remove when: torch 2.11 is no longer supported.
"""

from __future__ import annotations

import sys
import threading
from _queue import SimpleQueue  # gevent replaces queue.SimpleQueue
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.native_threads import start_native_thread
from autopatch.core.shapes import expect_function
from autopatch.core.steps import Step


def apply(_: Any, edits: Edits) -> None:
    torch = sys.modules["torch"]
    if not torch.backends.cuda.is_built():
        raise NotNeeded("only CUDA builds have that guard")
    ensure_guard = expect_function(torch._C, "_ensureCUDADeviceGuardSet")
    has_lasting_owner = False

    def own_guard(made: SimpleQueue[None]) -> None:
        try:
            ensure_guard()
        finally:
            made.put(None)
        SimpleQueue().get()  # sleep for good

    def ensure_lasting_guard(*args: Any, **kwargs: Any) -> Step:
        nonlocal has_lasting_owner
        if not has_lasting_owner and threading.current_thread() is not threading.main_thread():
            made = SimpleQueue[None]()
            with suppress(RuntimeError, Empty):  # no new thread can start: go on as stock does
                start_native_thread(partial(own_guard, made))
                made.get(timeout=locks.SHORT_WAIT)
        yield
        has_lasting_owner = True

    edits.wrap(torch._C, "_ensureCUDADeviceGuardSet", ensure_lasting_guard)
