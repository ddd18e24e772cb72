"""Patch `triton-kernel-load`: no thread sees a half-loaded CompiledKernel.

Triton publishes the launcher before the function handle. We load into a twin and publish it whole.
"""

from __future__ import annotations

from typing import Any

from ..core.edits import Edits, expect_function
from ..core.own_frames import never_compiled
from ..core.work import TurnPerObject
from ..settings.threads import follow_helpers

_loading = TurnPerObject()
_SIGNS_OF_READINESS = {"function": 1, "run": 2, "_run": 2, "module": 3}  # readers test these, so they come last


def apply(triton: Any, edits: Edits) -> None:
    kernel_class = triton.compiler.compiler.CompiledKernel
    load = expect_function(kernel_class, "_init_handles", "self")
    follow_helpers(edits)

    @edits.replacing(kernel_class, "_init_handles", hot=True)
    @never_compiled
    def load_whole(self: Any) -> None:
        if self.module is not None:
            return
        if self.function is not None or not load_whole.patches:  # a backend that gives no module loads each time
            load(self)
            return
        with _loading[self].take():
            if self.module is None and self.function is None:
                _load_through_twin(self, load)


def _load_through_twin(kernel: Any, load: Any) -> None:
    twin = object.__new__(type(kernel))
    loaded = vars(twin)
    loaded.update(vars(kernel))
    is_loaded = False
    try:
        load(twin)
        is_loaded = True
    finally:
        if is_loaded or twin.module is not None:  # after an error too: Triton then leaves a launcher that raises it
            for name in sorted(loaded, key=lambda name: _SIGNS_OF_READINESS.get(name, 0)):
                vars(kernel)[name] = loaded[name]
            twin.module = None  # or its __del__ would unload it
