"""Did a compile draw random numbers itself? A stream cannot tell who drew, so we watch where a compile can."""

from __future__ import annotations

import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

from ..core.work import Work

PYTHON, TORCH = "Python's", "torch's"
_UNWATCHED = ("torch._inductor", "torch._functorch")  # too slow to watch; inductor draws when it times something


class Draws(Work):
    """Of one compile."""

    def __init__(self) -> None:
        super().__init__({Draws: self})
        self.own: set[str] = set()
        self.others: set[str] = set()  # streams that moved between our own draws
        self._times, self._timings = _cpu_times(), _inductors_timings()  # first, so that they span every draw
        self._states = {PYTHON: _state(PYTHON)}  # torch's is slow to read, and most misses compile nothing

    def may_have_drawn(self, stream: str) -> bool:
        if stream in self.own:
            self.note(stream, ours=False)
            self._states[stream] = None  # it is about to be rewound
            return True
        if stream == TORCH and _inductors_timings() != self._timings:
            return True
        if stream == PYTHON and _state(PYTHON) == self._states[PYTHON]:
            return False
        now = _cpu_times()  # if nobody else has run, then whatever moved the stream was this compile
        return all(now.get(other) == spent for other, spent in self._times.items() if other not in self.helpers)

    def note(self, stream: str, *, ours: bool) -> None:
        before, self._states[stream] = self._states[stream], _state(stream)
        if ours:
            self.own.add(stream)
        elif before not in (None, self._states[stream]):
            self.others.add(stream)

    @contextmanager
    def watching(self) -> Iterator[None]:
        def on_event(frame: FrameType, event: str, function: Any) -> None:
            if event == "call" and str(frame.f_globals.get("__name__")).startswith(_UNWATCHED):
                sys.setprofile(None)
            elif event.startswith("c_") and (stream := _stream_of(function)):
                self.note(stream, ours=event != "c_call")

        if sys.getprofile() is not None:  # a profiler has the place, so we cannot tell
            self._times.clear()
            yield
            return
        if TORCH not in self._states:
            self._states[TORCH] = _state(TORCH)
        sys.setprofile(on_event)
        try:
            yield
        finally:
            if sys.getprofile() is on_event:
                sys.setprofile(None)


def _stream_of(builtin: Any) -> str | None:
    owner, name = getattr(builtin, "__self__", None), getattr(builtin, "__name__", "")
    if owner is random.random.__self__:  # type: ignore[attr-defined]
        return None if name == "getstate" else PYTHON
    torch = sys.modules["torch"]
    if type(owner) is torch.Generator:
        return TORCH if name in ("manual_seed", "seed", "set_state") else None
    is_torchs = issubclass(type(owner), torch.Tensor) or str(getattr(builtin, "__module__", "")).startswith("torch")
    return TORCH if is_torchs and _is_random_operator(name) else None


@cache
def _is_random_operator(name: str) -> bool:
    torch = sys.modules["torch"]
    operator = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, overload) for overload in getattr(operator, "_overload_names", ()) if overload]
    overloads += [operator.default] if hasattr(operator, "default") else []  # type: ignore[union-attr]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _state(stream: str) -> Any:
    if stream == PYTHON:
        return random.getstate()
    native = sys.modules["torch"]._C
    with native.DisableTorchFunction(), native._DisableTorchDispatch(), native._DisableFuncTorch():
        return native.default_generator.get_state().tolist()


def _inductors_timings() -> int:
    counts = sys.modules["torch._dynamo.utils"].counters.get("inductor", {})
    return sum(count for name, count in list(counts.items()) if name.startswith("benchmarking."))


def _cpu_times() -> dict[int | None, int]:
    """Of the other threads. By Linux's clock for a thread id: `pthread_getcpuclockid` may crash if it has ended."""
    times, main = {}, threading.main_thread()
    for thread in threading.enumerate() if sys.platform == "linux" else ():
        native_id = os.getpid() if thread is main else thread.native_id  # which a fork leaves out of date
        if native_id and thread.ident != threading.get_ident():
            with suppress(OSError):
                times[thread.ident] = time.clock_gettime_ns(~native_id << 3 | 6)
    return times
