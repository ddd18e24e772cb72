"""What we keep for each of Triton's tuners, and the attributes that we make private to each thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.scopes import Scope, scope_value

NO_DTYPE = object()  # of an argument that has none
HAS_RACED = "has_raced"  # in a thread's values: one of its launches has overlapped another thread's
_OUTLAST_A_CALL = {"best_config", HAS_RACED}


class TunerState:
    """Kept off the tuner, so that it can be copied and pickled. It holds no config, whose hook may hold the tuner."""

    def __init__(self, tuner: Any) -> None:
        key = id(tuner)
        states = by_tuner_id  # at exit, the global may be gone before the tuner
        self.tuner = weakref.ref(tuner, lambda _: states.pop(key, None))
        self.thread = threading.local()
        self.latest: dict[str, Any] = {}  # the values of the thread that set `best_config` last
        self.unpublished: set[Any] = set()  # keys whose config in the tuner's cache may still change
        self.previous_key: dict[str, Any] = {}  # of its latest tuning, for the report
        self.plan: Any = None  # the warm path's
        # For libraries with a `run` of their own; see overridden_runs.py.
        self.checked_run: Any = None
        self.reached_run = False
        self.reached_pruning = False
        self.has_own_key = False

    def note_race(self, own: dict[str, Any]) -> None:
        """Another thread began a launch during this thread's."""
        own[HAS_RACED] = True
        self.latest[HAS_RACED] = True


by_tuner_id: dict[int, TunerState] = {}


def state_of(tuner: Any) -> TunerState:
    return by_tuner_id.get(id(tuner)) or by_tuner_id.setdefault(id(tuner), TunerState(tuner))


def run_cold_call(tuner: Any, call: object, scope: Scope, launch: Callable[[], Any]) -> Any:
    """Makes `call` the answer of `call_on`. It leaves no tensors behind, and a hook may launch this kernel again."""
    state = state_of(tuner)
    own = vars(state.thread)
    outer = {name: value for name, value in own.items() if name not in _OUTLAST_A_CALL}
    scope.values[state] = call
    scope.values[state.thread] = own
    try:
        return scope.run(launch)
    finally:
        for name in own.keys() - _OUTLAST_A_CALL - outer.keys():
            del own[name]
        own.update(outer)
        if outer.get("nargs") is None:
            vars(tuner)["nargs"] = None


def call_on(tuner: Any) -> Any:
    return scope_value(state_of(tuner))


class PerThread:
    """A thread reads its own value, else that of the call that it helps, else the latest, as on stock."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        if tuner is None:
            return self
        value = self.private_value(tuner, state_of(tuner))
        if value is None and self.name not in vars(tuner):
            raise AttributeError(f"{type(tuner).__name__!r} object has no attribute {self.name!r}")
        return vars(tuner)[self.name] if value is None else value

    def private_value(self, tuner: Any, state: TunerState) -> Any:
        value = vars(state.thread).get(self.name)
        return scope_value(state.thread, {}).get(self.name) if value is None else value

    def __set__(self, tuner: Any, value: Any) -> None:
        vars(tuner)[self.name] = value
        vars(state_of(tuner).thread)[self.name] = value

    def __delete__(self, tuner: Any) -> None:
        vars(state_of(tuner).thread).pop(self.name, None)
        vars(tuner).pop(self.name, None)


class _Arguments(PerThread):
    """Triton's `run` sets `nargs` first, and clears it last."""

    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        value = super().__get__(tuner, owner)
        if type(value) is tuple:  # the warm path leaves them unnamed, since hardly any launch looks
            return dict(zip(tuner.arg_names, value, strict=False))
        return value

    def __set__(self, tuner: Any, value: Any) -> None:
        super().__set__(tuner, value)
        state = state_of(tuner)
        own = vars(state.thread)
        if value is None and "best_config" in own and state.latest is not own:
            state.note_race(own)


class _BestConfig(PerThread):
    """The latest launch's, as on stock: the reader may have waited for a helper that made it.

    But libraries read it right after their own launch. So a thread that races with the latest one gets its own.
    """

    def private_value(self, tuner: Any, state: TunerState) -> Any:
        own = vars(state.thread)
        is_launching = state.latest.get("nargs") is not None
        is_race = is_launching or (HAS_RACED in own and HAS_RACED in state.latest)
        return own["best_config"]() if is_race and "best_config" in own else None

    def __set__(self, tuner: Any, value: Any) -> None:
        state = state_of(tuner)
        own = vars(state.thread)
        own["best_config"] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        vars(tuner)["best_config"] = value
        state.latest = own


def make_private(tuner_class: type, edits: Edits) -> None:
    edits.set(tuner_class, "nargs", _Arguments("nargs"))
    edits.set(tuner_class, "best_config", _BestConfig("best_config"))
    for name in ("restore_copies", "bench_time"):
        edits.set(tuner_class, name, PerThread(name))
