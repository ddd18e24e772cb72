"""Makes a tuner's per-call attributes private to each thread."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from ..edits import Edits


class TunerState:
    """Kept off the tuner, so that it can still be copied and pickled."""

    def __init__(self, tuner: Any) -> None:
        key, states = id(tuner), by_tuner_id
        self.tuner = weakref.ref(tuner, lambda _: states.pop(key, None))
        self.thread = threading.local()
        self.plan: Any = None  # the warm path's


by_tuner_id: dict[int, TunerState] = {}


def state_of(tuner: Any) -> TunerState:
    return by_tuner_id.get(id(tuner)) or by_tuner_id.setdefault(id(tuner), TunerState(tuner))


class _PerThread:
    """An attribute that each thread sets for itself."""

    def __init__(self, name: str, *, idle: Any) -> None:
        self.name, self.idle = name, idle

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        return self if tuner is None else getattr(state_of(tuner).thread, self.name, self.idle())

    def __set__(self, tuner: Any, value: Any) -> None:
        setattr(state_of(tuner).thread, self.name, value)

    def __delete__(self, tuner: Any) -> None:
        vars(state_of(tuner).thread).pop(self.name, None)


class _Arguments(_PerThread):
    """`nargs`. The warm path stores the bare tuple, since hardly any launch looks at it."""

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        value = super().__get__(tuner, owner)
        return dict(zip(tuner.arg_names, value, strict=False)) if type(value) is tuple else value


class _OwnOrLatest:
    """The outcome of this thread's last launch, or else of any thread's."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        if tuner is None:
            return self
        for values in (vars(state_of(tuner).thread), vars(tuner)):
            if self.name in values:
                return values[self.name]
        raise AttributeError(f"{type(tuner).__name__!r} object has no attribute {self.name!r}")

    def __set__(self, tuner: Any, value: Any) -> None:
        vars(state_of(tuner).thread)[self.name] = vars(tuner)[self.name] = value

    def __delete__(self, tuner: Any) -> None:
        vars(state_of(tuner).thread).pop(self.name, None)
        vars(tuner).pop(self.name, None)


def make_private(tuner_class: type, edits: Edits) -> None:
    edits.set(tuner_class, "nargs", _Arguments("nargs", idle=lambda: None))
    edits.set(tuner_class, "restore_copies", _PerThread("restore_copies", idle=dict))
    for name in ("best_config", "configs_timings", "bench_time"):
        edits.set(tuner_class, name, _OwnOrLatest(name))
    edits.on_undo(by_tuner_id.clear)
