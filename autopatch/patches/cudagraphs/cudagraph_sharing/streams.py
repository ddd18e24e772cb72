"""Keeps the streams of a tree manager's captures and replays from racing with other streams."""

import ctypes
from functools import cache
from typing import Any

import torch

from autopatch.core import log

from . import threads

_NON_BLOCKING = 1


def wait_for_last_step(manager: Any) -> None:
    """The graphs' buffers are the same on every stream, and the last step may have run on another."""
    stream = torch.accelerator.current_stream(manager.device_index)
    last = getattr(manager, "_autopatch_stream", None)  # a manager that was made before install() has none
    if last is None or stream != last:
        if last is not None:
            stream.wait_stream(last)
        manager._autopatch_stream = stream


def _set_capture_stream(manager: Any, stream: Any) -> None:
    """torch hands out the same 32 streams in turn, so another thread's new stream could be the one being captured."""
    is_private = threads.current().is_worker and hasattr(stream, "cuda_stream") and torch.version.hip is None
    private = _private_stream(stream.device_index) if is_private else None
    vars(manager)["stream"] = stream if private is None else private
    manager._autopatch_stream = torch.accelerator.current_stream()  # on which the manager's first step runs


@cache
def _private_stream(device: int) -> Any:
    """One stream serves all workers of a device, since one thread records at a time. That device is the current one."""
    handle = ctypes.c_void_p()
    try:
        if code := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise OSError(f"cuStreamCreate failed with CUDA error {code}")
    except OSError as error:
        log.warn_once(f"workers record CUDA graphs on one of torch's shared streams, as on stock, because: {error}")
        return None
    return torch.cuda.ExternalStream(handle.value, device)


CAPTURE_STREAM = property(lambda manager: vars(manager)["stream"], _set_capture_stream)
