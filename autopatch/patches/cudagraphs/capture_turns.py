"""Patch `capture-turns`: another thread's kernel tuning or device-wide synchronize does not end a graph capture.

Upstream: synchronizing a device ends any capture on it with an error, and each timing synchronizes.
Patch: a capture takes the device's lock, as both tuners' timings do. A synchronize waits only if there is a capture.
Fallback: stands aside on an untested release. After the deadline, the two overlap as on stock.
Remove when: a synchronize leaves out the streams that are being captured.
"""

import sys
import time
from functools import partial
from threading import get_ident
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import SHORT_WAIT, Activity, Hold, run_locked
from autopatch.patches.devices import CAPTURE, TUNING, device_lock

_SYNCHRONIZE = Activity("synchronize", lambda holder: SHORT_WAIT, "That capture may fail, as on stock torch.")
_captures: dict[Hold, int] = {}  # the device of each. A hold has values for as long as it lasts
_synchronizing: set[int] = set()  # threads


def apply(torch: Any, edits: Edits) -> None:
    follow_helpers(edits)
    for capture in filter(None, (torch.cuda.graph, getattr(torch.accelerator, "Graph", None))):
        edits.wrap(capture, "__enter__", _enter)
        edits.wrap(capture, "__exit__", _leave)
    for name in vars(torch._C).keys() & {"_cuda_synchronize", "_accelerator_synchronizeDevice"}:
        edits.wrap(torch._C, name, _synchronize)


def apply_to_inductor(heuristics: Any, edits: Edits) -> None:
    edits.wrap(heuristics, "CachingAutotuner.bench", _time_apart)


def _enter(wrapped: Any, capture: Any, args: Args, kwargs: Kwargs) -> Any:
    """Upstream enters and leaves in two calls. If Ctrl-C lands between them, others wait out one deadline."""
    stream = getattr(capture, "capture_stream", None)
    device = sys.modules["torch"].accelerator.current_device_index() if stream is None else stream.device_index
    hold = capture._autopatch_hold = Hold(CAPTURE)
    try:
        hold.acquire(device_lock(device))
        _captures[hold] = device
        deadline = time.monotonic() + 1  # a synchronize that takes longer has reached the driver, and does no harm
        while _synchronizing and time.monotonic() < deadline:
            time.sleep(0.0001)
        return wrapped(*args, **kwargs)
    except BaseException:
        hold.release()
        _captures.pop(hold, None)
        raise


def _leave(wrapped: Any, capture: Any, args: Args, kwargs: Kwargs) -> Any:
    hold = vars(capture).pop("_autopatch_hold", Hold(CAPTURE))  # it may have been entered before install()
    try:
        return hold.run(wrapped, *args, **kwargs)
    finally:
        _captures.pop(hold, None)


def _synchronize(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    try:
        _synchronizing.add(get_ident())
        if not _captures:
            return wrapped(*args)
        device = args[0] if args else sys.modules["torch"].accelerator.current_device_index()
        if not any(hold.values and its_device == device for hold, its_device in _captures.copy().items()):
            return wrapped(*args)
    finally:
        _synchronizing.discard(get_ident())
    return run_locked(device_lock(device), _SYNCHRONIZE, partial(wrapped, *args))


def _time_apart(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    device = getattr(tuner.device_props, "index", None)
    if device is None:  # under `compile_on_one_rank`, a kernel runs on the current device
        device = tuner.get_device_interface().current_device() if tuner.device_props.type != "cpu" else 0
    return run_locked(device_lock(device), TUNING, partial(wrapped, *args, **kwargs))
