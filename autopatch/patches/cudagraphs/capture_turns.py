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

from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import SHORT_WAIT, Activity, Hold, locked, run_locked
from autopatch.core.steps import Step
from autopatch.patches.devices import CAPTURE, TUNING, device_lock

_SYNCHRONIZE = Activity("synchronize", lambda holder: SHORT_WAIT, "That capture may fail, as on stock torch.")
_captures: dict[Hold, int] = {}  # the device of each. A hold has values for as long as it lasts
_synchronizing: dict[int, int | None] = {}  # by thread: the device, if we know it


def apply(torch: Any, edits: Edits) -> None:
    follow_helpers(edits)
    for capture in filter(None, (torch.cuda.graph, getattr(torch.accelerator, "Graph", None))):
        edits.wrap(capture, "__enter__", _enter)
        edits.wrap(capture, "__exit__", _leave)
    for name in sorted(vars(torch._C).keys() & {"_cuda_synchronize", "_accelerator_synchronizeDevice"}):
        _wrap_synchronize(torch, name, edits)


def apply_to_inductor(heuristics: Any, edits: Edits) -> None:
    edits.wrap(heuristics, "CachingAutotuner.bench", _time_apart)


def _enter(capture: Any, /, *args: Any, **kwargs: Any) -> Step:
    """Upstream enters and leaves in two calls. If Ctrl-C lands between them, others wait out one deadline."""
    stream = getattr(capture, "capture_stream", None)
    device = sys.modules["torch"].accelerator.current_device_index() if stream is None else stream.device_index
    hold = capture._autopatch_hold = Hold(CAPTURE)
    try:
        hold.acquire(device_lock(device))
        _captures[hold] = device
        deadline = time.monotonic() + 1  # a synchronize that takes longer has reached the driver, and does no harm
        while {device, None} & set(_synchronizing.values()) and time.monotonic() < deadline:
            time.sleep(0.0001)
        return (yield)
    except BaseException:
        hold.release()
        _captures.pop(hold, None)
        raise


def _leave(capture: Any, /, *args: Any, **kwargs: Any) -> Step:
    hold = vars(capture).pop("_autopatch_hold", Hold(CAPTURE))  # it may have been entered before install()
    try:
        return (yield from hold.around())
    finally:
        _captures.pop(hold, None)


def _wrap_synchronize(torch: Any, name: str, edits: Edits) -> None:
    @edits.replacing(torch._C, name)
    def synchronize(*args: Any) -> Any:
        try:
            device = args[0] if args else torch.accelerator.current_device_index()
        except RuntimeError:  # there is no accelerator, and upstream's function will say so
            device = None
        thread = get_ident()
        try:
            _synchronizing[thread] = device
            if not _captures or not any(hold.values and its == device for hold, its in _captures.copy().items()):
                return synchronize.__wrapped__(*args)
        finally:
            _synchronizing.pop(thread, None)
        return run_locked(device_lock(device), _SYNCHRONIZE, partial(synchronize.__wrapped__, *args))


def _time_apart(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    device = getattr(tuner.device_props, "index", None)
    if device is None:  # under `compile_on_one_rank`, a kernel runs on the current device
        device = tuner.get_device_interface().current_device() if tuner.device_props.type != "cpu" else 0
    return locked(device_lock(device), TUNING)
