"""A tuning times its configs under the device's lock, and apart from our parallel compiles.

A compile holds the GIL so often that the GPU runs dry, and then a short kernel's timings show only Python's delays.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from autopatch.core.locks import Hold, after_fork
from autopatch.core.scopes import Scope, here
from autopatch.core.steps import Step
from autopatch.patches import devices

LONGEST_WAIT = 5.0  # seconds, of a timing for compiles and the other way round

# A timing always waits for a capture on its device. While a patch is in this list, it waits for other tunings too.
waits_for_all: list[str] = []


def _deadline(holder: Hold) -> float:
    return devices.autotune_wait(holder) if holder.activity is devices.CAPTURE or waits_for_all else 0


_TIMING = devices.TUNING._replace(deadline=_deadline)

_quiet_timings: set[Scope] = set()
_compiles: set[Scope] = set()
after_fork(_quiet_timings.clear)
after_fork(_compiles.clear)


def run_compiles(compile_them: Callable[[], Any]) -> Any:
    _wait_until_closed(_quiet_timings)
    scope = Scope({run_compiles: True})
    try:
        _compiles.add(scope)
        return scope.run(compile_them)
    finally:
        _compiles.discard(scope)


def _wait_until_closed(scopes: set[Scope]) -> None:
    """Wait for other threads' scopes to close. A scope that this thread is in does not count."""
    deadline = time.monotonic() + LONGEST_WAIT
    while any(scope.values and scope not in here.scopes for scope in list(scopes)) and time.monotonic() < deadline:
        time.sleep(0.005)


class DeviceHold:
    """One tuning's hold on its device."""

    def __init__(self) -> None:
        self._device = 0
        self._hold = Hold(_TIMING)

    def around(self, step: Step) -> Step:
        return self._hold.around(step)

    def acquire(self, device: int) -> None:
        self._device = device
        self._hold.acquire(devices.device_lock(device))
        if self._hold in _quiet_timings:
            _wait_until_closed(_compiles)

    def release(self) -> None:
        self._hold.release()
        _quiet_timings.discard(self._hold)

    def step_aside(self, compile_it: Callable[[], Any]) -> Any:
        """Give up the device during a compile that the timing turns out to need."""
        if not self._hold.values:
            return compile_it()
        self._hold.release()
        try:
            result = compile_it()
        except Exception:
            self.acquire(self._device)  # Triton goes on with the next config
            raise
        self.acquire(self._device)
        return result

    def keep_compiles_away(self) -> None:
        """Hold off our parallel compiles until this tuning ends, so that all its configs are timed alike."""
        if self._hold not in _quiet_timings:
            _wait_until_closed(_compiles)
            _quiet_timings.add(self._hold)


def is_capturing() -> bool:
    """This wakes the driver, so call it only where Triton's benchmarker is about to use the device."""
    device = sys.modules["triton"].runtime.driver.active.get_device_interface()
    return hasattr(device, "is_current_stream_capturing") and bool(device.is_current_stream_capturing())
