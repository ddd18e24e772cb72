"""Patch `triton-kernel-load`: no thread launches a half-loaded kernel.

Upstream: CompiledKernel._init_handles sets `_run` before the function handle, so a second thread can launch a null
handle.
Patch: load into a private copy, and publish the launcher after the handle.
Fallback: stands aside on an untested release, and declines if `_init_handles` is missing.
Remove when: Triton sets the handle first.
"""

from __future__ import annotations

import traceback
from functools import partial
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, Lock, run_locked, single_flight
from autopatch.patches.dynamo.own_frames import never_compiled

_LOADING = Activity("load of a Triton kernel", lambda holder: locks.SHORT_WAIT, "Both load it, and the first is kept.")
_publishing = Lock()
_SIGNS_OF_READINESS = {"function": 1, "run": 2, "_run": 2, "module": 3}  # readers test these, so they come last


def apply(triton: Any, edits: Edits) -> None:
    kernel_class = triton.compiler.compiler.CompiledKernel
    follow_helpers(edits)

    @edits.replacing(kernel_class, "_init_handles")
    @never_compiled
    def load_whole(self: Any, /) -> None:
        if self.module is not None:
            return
        if self.function is not None or not edits.is_on:  # a backend that gives no module loads each time
            load_whole.__wrapped__(self)
            return
        run_locked(single_flight(id(self)), _LOADING, partial(_load_through_copy, self, load_whole.__wrapped__))


def _load_through_copy(kernel: Any, load: Any) -> None:
    if kernel.module is not None or kernel.function is not None:  # while we waited
        return
    copy = object.__new__(type(kernel))
    vars(copy).update(vars(kernel))
    is_loaded = False
    try:
        load(copy)
        is_loaded = True
    except Exception as error:
        # One of Triton's frames holds this error. That cycle would keep the launch's tensors until a collection.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        if is_loaded or copy.module is not None:  # after an error too: Triton then leaves a launcher that raises it
            _publish(kernel, copy)


@_publishing.guard
def _publish(kernel: Any, copy: Any) -> None:
    fields = sorted(vars(copy).items(), key=lambda field: _SIGNS_OF_READINESS.get(field[0], 0))
    if kernel.module is None:
        copy.module = None  # or its __del__ would unload it
        for name, value in fields:
            vars(kernel)[name] = value
