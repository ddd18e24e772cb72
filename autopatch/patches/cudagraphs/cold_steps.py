"""Where inductor's CUDA graphs are warmed up and captured. Three patches have a step here.

`capture-turns` and `cudagraph-threads` take the device's lock, and `cudagraph-sharing` runs the step on its own thread.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core import devices
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.locks import run_locked
from autopatch.patches.config.threads import follow_helpers

from . import pools


def wrap(trees: Any, edits: Edits) -> None:
    expect(trees, "CUDAGraphTreeManager")
    follow_helpers(edits)
    for name in ("__init__", "run_eager", "record_function"):
        _wrap_step(trees.CUDAGraphTreeManager, name, edits)


def _wrap_step(manager_class: type, name: str, edits: Edits) -> None:
    stock = expect_function(manager_class, name, "self")

    @edits.replacing(manager_class, name)
    def cold_step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(stock, self, *args, **kwargs)
        if "cudagraph-sharing" in cold_step.patches:
            call = partial(pools.warm_up_or_record, call, is_capture=name == "record_function")
        if cold_step.patches & {"cudagraph-threads", "capture-turns"}:
            # Each step synchronizes, which would spoil another thread's capture.
            device = (*args, *kwargs.values())[0] if name == "__init__" else self.device_index
            call = partial(run_locked, devices.device_lock(device), devices.CAPTURE, call)
        return call()
