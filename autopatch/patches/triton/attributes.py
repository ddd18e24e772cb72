"""Descriptors that make a tuner's per-call attributes private to each thread.

A library's own `run` meets them several times in each launch. So they call as few functions as they can.
"""

from __future__ import annotations

import weakref
from typing import Any

from autopatch.core.scopes import scope_value

from .state import HAS_RACED, TunerState, by_tuner_id, launch_of, state_of


class PerThread:
    """A thread reads its own value, else that of the call that it helps, else the latest, as on stock."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        if tuner is None:
            return self
        value = self.private_value(state_of(tuner))
        if value is None and self.name not in vars(tuner):
            raise AttributeError(f"{type(tuner).__name__!r} object has no attribute {self.name!r}")
        return vars(tuner)[self.name] if value is None else value

    def private_value(self, state: TunerState) -> Any:
        value = vars(state.thread).get(self.name)
        return scope_value(state.thread, {}).get(self.name) if value is None else value

    def __set__(self, tuner: Any, value: Any) -> None:
        vars(tuner)[self.name] = value
        vars(state_of(tuner).thread)[self.name] = value

    def __delete__(self, tuner: Any) -> None:
        vars(state_of(tuner).thread).pop(self.name, None)
        vars(tuner).pop(self.name, None)


class Arguments(PerThread):
    """The attribute `nargs`, which Triton's `run` sets first and clears last."""

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        state = by_tuner_id.get(id(tuner))
        value = state and state.thread.__dict__.get("nargs")
        if value is None:
            value = super().__get__(tuner, owner)
        if type(value) is tuple:  # the warm path leaves them unnamed, since hardly any launch looks
            return dict(zip(tuner.arg_names, value, strict=False))
        return value

    def __set__(self, tuner: Any, value: Any) -> None:
        state = by_tuner_id.get(id(tuner)) or state_of(tuner)
        own = state.thread.__dict__
        own["nargs"] = value
        tuner.__dict__["nargs"] = value
        if value is None and state.latest is not own and "best_config" in own:
            state.note_race(own)


class BestConfig(PerThread):
    """This is the latest launch's config, as on stock, since the reader may have waited for that launch.

    But libraries read it right after their own launch. So a thread that races with the latest one gets its own.
    """

    def private_value(self, state: TunerState) -> Any:
        own = vars(state.thread)
        is_launching = state.latest.get("nargs") is not None
        is_race = is_launching or (HAS_RACED in own and HAS_RACED in state.latest)
        return own["best_config"]() if is_race and "best_config" in own else None

    def __set__(self, tuner: Any, value: Any) -> None:
        state = by_tuner_id.get(id(tuner)) or state_of(tuner)
        own = state.thread.__dict__
        own["best_config"] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        tuner.__dict__["best_config"] = value
        state.latest = own


class Timings(PerThread):
    """The attribute `configs_timings`. Triton sets it once it has a winner, and before it launches with that.

    It is private only during a cold launch, which writes it to Triton's results on disk.
    """

    def __set__(self, tuner: Any, value: Any) -> None:
        if scope_value(state_of(tuner).thread) is None:
            vars(tuner)[self.name] = value
        else:
            super().__set__(tuner, value)
        if (launch := launch_of(tuner)) is not None:
            launch.on_winner()
