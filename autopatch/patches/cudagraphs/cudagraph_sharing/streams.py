"""Keeps the streams of a tree manager's captures and replays from racing with other streams."""

import ctypes
from functools import cache
from typing import Any

import torch

from . import threads


def wait_for_last_step(manager: Any) -> None:
    """The graphs' buffers are the same on every stream, and the last step may have been an ended thread's."""
    stream = torch.accelerator.current_stream(manager.device_index)
    if stream != vars(manager).setdefault("_autopatch_stream", stream):
        stream.wait_stream(manager._autopatch_stream)
        manager._autopatch_stream = stream


def _set_capture_stream(manager: Any, stream: Any) -> None:
    """torch hands out the same 32 streams in turn, so another thread's new stream could be the one being captured."""
    is_private = threads.current().is_worker and hasattr(stream, "cuda_stream") and torch.version.hip is None
    vars(manager)["stream"] = _private_stream(stream.device_index) if is_private else stream
    manager._autopatch_stream = torch.accelerator.current_stream()  # on which the manager's first step runs


@cache
def _private_stream(device: int) -> Any:
    """One stream serves all workers, since one thread records at a time. Its device is the current one."""
    handle = ctypes.c_void_p()
    if error := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), 1):  # 1 means non-blocking
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {error}")
    return torch.cuda.ExternalStream(handle.value, device)


CAPTURE_STREAM = property(lambda manager: vars(manager)["stream"], _set_capture_stream)
