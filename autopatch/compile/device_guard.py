"""Patch `fake-device-guard`: a compile does not crash because the thread of an earlier one has ended.

With no GPU in sight, a CUDA build of torch 2.10 or 2.11 gives the whole process a stand-in device guard. It belongs
to the first thread that compiles, and is freed with it. So a thread that never ends makes it in a worker's place.
"""

from __future__ import annotations

import _thread
import sys
import threading
from contextlib import suppress
from typing import Any

from ..core import versions
from ..core.edits import Edits, NotNeeded, expect_function


def apply(_: Any, edits: Edits) -> None:
    torch = sys.modules["torch"]
    if not versions.DEVICE_GUARD_DIES_WITH_THREAD.holds() or not torch.backends.cuda.is_built():
        raise NotNeeded("no thread owns a device guard in this torch")
    ensure_guard = expect_function(torch._C, "_ensureCUDADeviceGuardSet")
    has_lasting_owner = False

    def own_guard(made: threading.Event) -> None:
        try:
            ensure_guard()
        finally:
            made.set()
        threading.Event().wait()

    @edits.replacing(torch._C, "_ensureCUDADeviceGuardSet")
    def ensure_lasting_guard() -> None:
        nonlocal has_lasting_owner
        if not has_lasting_owner and threading.current_thread() is not threading.main_thread():
            with suppress(RuntimeError):  # no new thread can start: go on as stock does
                # Not a threading.Thread, since some programs join every one of those.
                _thread.start_new_thread(own_guard, (made := threading.Event(),))
                made.wait()
        ensure_guard()
        has_lasting_owner = True
