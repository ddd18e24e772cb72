"""Patch `triton-kernel-load`: no thread sees a half-loaded CompiledKernel.

Triton publishes the launcher before the function handle. We load into a twin and publish it whole.
"""

from __future__ import annotations

from typing import Any

from ..edits import Edits, expect_function
from ..locks import LockPerObject
from ..own_frames import never_compiled

_loading = LockPerObject()
_SIGNS_OF_READINESS = ("_run", "module")  # readers test these, so they come last


def apply(triton: Any, edits: Edits) -> None:
    kernel_class = triton.compiler.compiler.CompiledKernel
    load = expect_function(kernel_class, "_init_handles", "self")

    @edits.replacing(kernel_class, "_init_handles")
    @never_compiled
    def load_whole(self: Any) -> None:
        if self.module is None:
            with _loading[self]:
                if self.module is None:
                    _load_through_twin(self, load)


def _load_through_twin(kernel: Any, load: Any) -> None:
    twin = object.__new__(type(kernel))
    loaded = vars(twin)
    loaded.update(vars(kernel))
    try:
        load(twin)
    finally:
        if twin.module is not None:  # also after an error: Triton then leaves a launcher that raises it again
            for name in sorted(loaded, key=_SIGNS_OF_READINESS.__contains__):
                if name != "module":
                    vars(kernel)[name] = loaded[name]
            kernel.module, twin.module = twin.module, None  # or the twin's __del__ would unload it
