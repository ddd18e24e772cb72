"""Timing takes turns. That must not make a crowd of tunings slower than stock, nor may our compiles disturb it."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import get_ident
from typing import Any

from ..core import devices
from ..core.edits import Edits, expect_function
from ..core.locks import after_fork
from ..core.work import Sides, Turn, Work, fact

_LONGEST_WAIT = 5.0  # seconds, of a timing for compiles and the other way round
_SMALLEST_SHARE = 1 / 8

_turns: defaultdict[int, Turn] = defaultdict(Turn)  # by device
_crowds: defaultdict[int, set[Tuning]] = defaultdict(set)
after_fork(_crowds.clear)
# A compile holds the GIL so often that the GPU runs dry, and then a short kernel's timings show only Python's delays.
_quiet = Sides()


def compiling() -> AbstractContextManager[None]:
    return _quiet.enter("compiling", _wait_briefly)


def _wait_briefly(until: Callable[[float], bool]) -> None:
    until(_LONGEST_WAIT)


class Tuning:
    """From before its compiles until it has a winner."""

    def __init__(self, device: int, *, takes_turns: bool) -> None:
        self.device, self.takes_turns = device, takes_turns
        self.largest_crowd, self._thread = 1, get_ident()
        self._turn = ExitStack()

    def __enter__(self) -> Tuning:
        (crowd := _crowds[self.device]).add(self)
        for tuning in list(crowd):
            tuning.largest_crowd = max(tuning.largest_crowd, len(crowd))
        return self

    def __exit__(self, *exception: object) -> None:
        _crowds[self.device].discard(self)
        self._turn.close()

    def take_turn(self) -> None:
        if self.takes_turns:
            self._turn.enter_context(_turns[self.device].take(lambda lock: devices.wait_a_while(lock.acquire)))
            self._turn.enter_context(Work({Tuning: self}))
        self._turn.enter_context(devices.timing(self.device))

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """For a compile that the timing has come upon."""
        self._turn.close()
        try:
            yield
        finally:
            self.take_turn()

    def keep_quiet(self) -> None:
        """Until the turn ends, so that all configs are timed alike."""
        if not fact(_quiet) and self._thread == get_ident():
            self._turn.enter_context(_quiet.enter("timing", _wait_briefly))


def wrap_benchmark(testing: Any, edits: Edits) -> None:
    stock = expect_function(testing, "do_bench", "fn", "warmup", "rep")
    signature = inspect.signature(stock)

    @edits.replacing(testing, "do_bench")
    def do_bench(*args: Any, **kwargs: Any) -> Any:
        if (tuning := fact(Tuning)) is None:
            return stock(*args, **kwargs)
        tuning.keep_quiet()
        if tuning.largest_crowd > 1:  # on stock these would share the GPU, for the same milliseconds
            call = signature.bind(*args, **kwargs)
            for name in ("warmup", "rep"):
                budget = call.arguments.get(name, signature.parameters[name].default)
                call.arguments[name] = budget * max(1 / tuning.largest_crowd, _SMALLEST_SHARE)
            args, kwargs = call.args, call.kwargs
        return stock(*args, **kwargs)
