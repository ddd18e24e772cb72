"""What a capture, a synchronize and one of inductor's timings each wait for."""

from __future__ import annotations

import sys
import time
from functools import partial
from threading import get_ident
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Args, Kwargs
from autopatch.core.locks import Activity, Hold, run_locked
from autopatch.patches import devices

_SYNCHRONIZE = Activity("synchronize", lambda holder: locks.SHORT_WAIT, "That capture may fail, as on stock torch.")
_captures: dict[int, tuple[Hold, int]] = {}  # each one's hold and device, by id of its context manager
_synchronizing: set[int] = set()  # threads


def enter(wrapped: Any, capture: Any, args: Args, kwargs: Kwargs) -> Any:
    """Upstream enters and leaves in two calls. If Ctrl-C lands between them, others wait out one deadline."""
    stream = getattr(capture, "capture_stream", None)
    device = sys.modules["torch"].accelerator.current_device_index() if stream is None else stream.device_index
    hold = Hold(devices.CAPTURE)
    try:
        hold.acquire(devices.device_lock(device))
        _captures[id(capture)] = hold, device
        deadline = time.monotonic() + 1  # a synchronize that takes longer has reached the driver, and does no harm
        while _synchronizing and time.monotonic() < deadline:
            time.sleep(0.0001)
        return wrapped(*args, **kwargs)
    except BaseException:
        _captures.pop(id(capture), None)
        hold.release()
        raise


def leave(wrapped: Any, capture: Any, args: Args, kwargs: Kwargs) -> Any:
    hold, _ = _captures.get(id(capture)) or (Hold(devices.CAPTURE), 0)  # it may have been entered before install()
    try:
        return hold.run(wrapped, *args, **kwargs)
    finally:
        _captures.pop(id(capture), None)


def synchronize(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    try:
        _synchronizing.add(get_ident())
        if _captures:
            device = args[0] if args else sys.modules["torch"].accelerator.current_device_index()
            if any(device == busy for _, busy in list(_captures.values())):
                _synchronizing.discard(get_ident())
                return run_locked(devices.device_lock(device), _SYNCHRONIZE, partial(wrapped, *args))
        return wrapped(*args)
    finally:
        _synchronizing.discard(get_ident())


def time_apart(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    device = getattr(tuner.device_props, "index", None)
    if device is None:  # under `compile_on_one_rank`, a kernel runs on the current device
        device = tuner.get_device_interface().current_device() if tuner.device_props.type != "cpu" else 0
    return run_locked(devices.device_lock(device), devices.TUNING, partial(wrapped, *args, **kwargs))
