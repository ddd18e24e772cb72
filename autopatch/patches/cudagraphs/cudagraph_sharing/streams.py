"""Workers record on a stream of our own.

`torch.cuda.Stream()` hands out the same 32 streams in turn. So another thread's new stream can be the very one that a
tree manager is capturing on, which ends the capture. Only one thread records at a time, so one stream serves them all.
"""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import Any

_NON_BLOCKING = 1  # as torch's own streams are


def assign(manager: Any, stream: Any) -> None:
    """Stand in for the assignment of a tree manager's `stream`."""
    is_nvidias = hasattr(stream, "cuda_stream") and sys.modules["torch"].version.hip is None
    if is_nvidias and manager._autopatch_graphs.is_worker:
        stream = _private_stream(stream.device_index)
    vars(manager)["stream"] = stream


@cache
def _private_stream(device: int) -> Any:
    """The tree manager has made this device current."""
    handle = ctypes.c_void_p()
    if error := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {error}")
    return sys.modules["torch"].cuda.ExternalStream(handle.value, device)
