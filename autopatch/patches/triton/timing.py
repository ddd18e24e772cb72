"""A tuning times its configs under the device's lock, and apart from our parallel compiles.

A compile holds the GIL so often that the GPU runs dry, and then a short kernel's timings show only Python's delays.
"""

from __future__ import annotations

import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from autopatch.core import devices
from autopatch.core.edits import Edits, expect_function
from autopatch.core.locks import Activity, Hold, after_fork
from autopatch.core.scopes import Scope, here, scope_value

LONGEST_WAIT = 5.0  # seconds, of a timing for compiles and the other way round
_SMALLEST_SHARE = 1 / 8

# Without `autotune-lock`, a tuning waits for captures alone.
_BESIDE_TUNINGS = Activity(
    devices.TUNING.name,
    lambda holder: devices.autotune_wait(holder) if holder.activity is devices.CAPTURE else 0,
    devices.ADVICE,
)

_tunings: set[Tuning] = set()  # that are under way
_compiles: set[Scope] = set()
after_fork(_tunings.clear)
after_fork(_compiles.clear)


def run_compiles(compile_them: Callable[[], Any]) -> Any:
    _wait_until_closed(lambda: [tuning.hold for tuning in list(_tunings) if tuning.is_quiet])
    scope = Scope({run_compiles: True})
    try:
        _compiles.add(scope)
        return scope.run(compile_them)
    finally:
        _compiles.discard(scope)


def _wait_until_closed(scopes: Callable[[], list[Any]]) -> None:
    """It does not wait for a scope that this thread is in."""
    deadline = time.monotonic() + LONGEST_WAIT
    while any(scope.values and scope not in here.scopes for scope in scopes()) and time.monotonic() < deadline:
        time.sleep(0.005)


class Tuning:
    """From before its compiles until it has a winner."""

    def __init__(self, *, waits_for_tunings: bool) -> None:
        self.hold = Hold(devices.TUNING if waits_for_tunings else _BESIDE_TUNINGS)
        self.device: int | None = None
        self.most_at_once = 1
        self.is_quiet = False  # it keeps compiles away

    def run(self, launch: Callable[[], Any]) -> Any:
        try:
            return self.hold.run(launch)
        finally:
            _tunings.discard(self)

    def begin(self, device: int) -> None:
        self.device = device
        _tunings.add(self)
        concurrent = [tuning for tuning in list(_tunings) if tuning.device == device]
        for tuning in concurrent:
            tuning.most_at_once = max(tuning.most_at_once, len(concurrent))

    def lock_device(self) -> None:
        assert self.device is not None
        self.hold.acquire(devices.device_lock(self.device))
        self.hold.values[Tuning] = self
        if self.is_quiet:
            _wait_until_closed(lambda: list(_compiles))

    def end(self) -> None:
        self.hold.release()
        _tunings.discard(self)

    def step_aside(self, compile_it: Callable[[], Any]) -> Any:
        """For a compile that the timing has come upon."""
        if not self.hold.values:
            return compile_it()
        self.hold.release()
        try:
            result = compile_it()
        except Exception:
            self.lock_device()  # Triton goes on with the next config
            raise
        self.lock_device()
        return result

    def keep_quiet(self) -> None:
        """Until the end, so that all configs are timed alike."""
        if not self.is_quiet:
            _wait_until_closed(lambda: list(_compiles))
            self.is_quiet = True


def uses_default_benchmarker(tuner: Any) -> bool:
    """Then every config is sure to be launched."""
    if tuner._do_bench is not None:
        return False
    benchmarker = tuner.do_bench
    return benchmarker is sys.modules["triton"].testing.do_bench and benchmarker.__module__ == "triton.testing"


def wrap_benchmark(testing: Any, edits: Edits) -> None:
    stock = expect_function(testing, "do_bench", "fn", "warmup", "rep")
    signature = inspect.signature(stock)

    @edits.replacing(testing, "do_bench")
    def do_bench(*args: Any, **kwargs: Any) -> Any:
        if (tuning := scope_value(Tuning)) is None:
            return stock(*args, **kwargs)
        tuning.keep_quiet()
        call = signature.bind(*args, **kwargs)
        if tuning.most_at_once > 1:  # on stock these would share the GPU, for the same milliseconds
            for name in ("warmup", "rep"):
                budget = call.arguments.get(name, signature.parameters[name].default)
                call.arguments[name] = budget * max(1 / tuning.most_at_once, _SMALLEST_SHARE)
        return stock(*call.args, **call.kwargs)
