"""What we keep for each of Triton's tuners, and the attributes that we make private to each thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.edits import Edits
from ..core.work import Turn, Work, fact


class TunerState:
    """Kept off the tuner, so that it can be copied and pickled. It holds no config, whose hook may hold the tuner."""

    def __init__(self, tuner: Any) -> None:
        key, states = id(tuner), by_tuner_id
        self.tuner = weakref.ref(tuner, lambda _: states.pop(key, None))
        self.thread = threading.local()
        self.unsettled: dict[Any, Turn] = {}  # the keys that are being tuned or tried
        self.plan: Any = None  # the warm path's
        # For libraries with a `run` of their own; see foreign_runs.py.
        self.checked_run: Any = None
        self.reached_run = self.reached_pruning = self.has_own_key = False


by_tuner_id: dict[int, TunerState] = {}


def state_of(tuner: Any) -> TunerState:
    return by_tuner_id.get(id(tuner)) or by_tuner_id.setdefault(id(tuner), TunerState(tuner))


@contextmanager
def cold_call(tuner: Any, call: object) -> Iterator[None]:
    """Makes `call` the answer of `call_on`. It leaves no tensors behind, and a hook may launch this kernel again."""
    state = state_of(tuner)
    outer = dict(own := vars(state.thread))
    try:
        with Work({state: call, state.thread: own}):
            yield
    finally:
        for name in own.keys() - {"best_config"} - outer.keys():
            del own[name]
        own.update((name, value) for name, value in outer.items() if name != "best_config")
        if outer.get("nargs") is None:
            vars(tuner)["nargs"] = None


def call_on(tuner: Any) -> Any:
    return fact(state_of(tuner))


class PerThread:
    """A thread reads its own value, else that of the call that it helps, else the latest, as on stock."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        if tuner is None:
            return self
        thread = state_of(tuner).thread
        for values in (vars(thread), fact(thread, {}), vars(tuner)):
            if (value := values.get(self.name)) is not None:
                if type(value) is tuple:  # the warm path's `nargs`, which hardly any launch looks at
                    return dict(zip(tuner.arg_names, value, strict=False))
                if type(value) is not weakref.ref or (value := value()) is not None:
                    return value
        if self.name in vars(tuner):
            return None
        raise AttributeError(f"{type(tuner).__name__!r} object has no attribute {self.name!r}")

    def __set__(self, tuner: Any, value: Any) -> None:
        own, vars(tuner)[self.name] = vars(state_of(tuner).thread), value
        if value is None or (self.name == "configs_timings" and call_on(tuner) is None):
            own.pop(self.name, None)
        else:
            own[self.name] = (
                weakref.ref(value) if self.name == "best_config" and type(value).__weakrefoffset__ else value
            )

    def __delete__(self, tuner: Any) -> None:
        vars(state_of(tuner).thread).pop(self.name, None)
        vars(tuner).pop(self.name, None)


def make_private(tuner_class: type, edits: Edits) -> None:
    for name in ("nargs", "restore_copies", "best_config", "bench_time"):
        edits.set(tuner_class, name, PerThread(name))
