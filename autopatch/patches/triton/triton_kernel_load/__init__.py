"""Patch `triton-kernel-load`: no thread launches a half-loaded kernel.

Upstream: CompiledKernel._init_handles sets `_run` before the function handle, so a second thread can launch a null
handle.
Patch: load into a private copy, and publish the launcher after the handle.
Fallback: stands aside on an untested release, and declines if `_init_handles` is missing.
Remove when: Triton sets the handle first.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits, load
from autopatch.core.helpers import follow_helpers
from autopatch.patches.dynamo.own_frames import never_compiled


def apply(triton: Any, edits: Edits) -> None:
    kernel_class = triton.compiler.compiler.CompiledKernel
    follow_helpers(edits)

    @edits.replacing(kernel_class, "_init_handles")
    @never_compiled
    def load_whole(self: Any) -> None:
        if self.module is not None:
            return
        if self.function is not None or not edits.is_on:  # a backend that gives no module loads each time
            load_whole.__wrapped__(self)
            return
        load("triton.triton_kernel_load.loading").load_alone(self, load_whole.__wrapped__)
