"""What we keep for each of Triton's tuners."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.core.steps import Step

from .plan import Plan

HAS_RACED = "has_raced"  # in a thread's values: one of its launches has overlapped another thread's
_KEPT_AFTER_A_CALL = {"best_config", HAS_RACED}


class TunerState:
    """This is not stored on the tuner, which must stay picklable. It holds no config, whose hook may hold the tuner."""

    def __init__(self, tuner: Any) -> None:
        key = id(tuner)
        states = by_tuner_id  # at exit, the global may be gone before the tuner
        self.tuner = weakref.ref(tuner, lambda _: states.pop(key, None))
        self.thread = threading.local()
        self.latest: dict[str, Any] = {}  # the values of the thread that set `best_config` last
        self.previous_key: dict[str, Any] = {}  # of its latest tuning, for the report
        self.plan = Plan(tuner)
        # For libraries with a `run` of their own; see autotune_choice/foreign_runs.py.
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


def with_own_attributes(tuner: Any, scope: Scope, step: Step | None = None) -> Step:
    """Run a launch whose helpers see its attributes. Then restore them, since launches can be nested."""
    state = state_of(tuner)
    own = vars(state.thread)
    outer = {name: value for name, value in own.items() if name not in _KEPT_AFTER_A_CALL}
    scope.values[state.thread] = own
    try:
        return (yield from scope.around(step))
    finally:
        for name in own.keys() - _KEPT_AFTER_A_CALL - outer.keys():
            del own[name]
        own.update(outer)
        if outer.get("nargs") is None:
            vars(tuner)["nargs"] = None


def launch_of(tuner: Any) -> Any:
    """Return the cold launch of this tuner that this thread is making, if any."""
    return scope_value(state_of(tuner), among=own_scopes())
