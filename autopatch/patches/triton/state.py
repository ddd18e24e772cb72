"""What we keep for each of Triton's tuners."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from autopatch.core.scopes import Scope, own_scopes, scope_value

HAS_RACED = "has_raced"  # in a thread's values: one of its launches has overlapped another thread's
_OUTLAST_A_CALL = {"best_config", HAS_RACED}


class TunerState:
    """This is not stored on the tuner, which must stay picklable. It holds no config, whose hook may hold the tuner."""

    def __init__(self, tuner: Any) -> None:
        key = id(tuner)
        states = by_tuner_id  # at exit, the global may be gone before the tuner
        self.tuner = weakref.ref(tuner, lambda _: states.pop(key, None))
        self.thread = threading.local()
        self.latest: dict[str, Any] = {}  # the values of the thread that set `best_config` last
        self.unpublished: set[Any] = set()  # keys whose config in the tuner's cache may still change
        self.previous_key: dict[str, Any] = {}  # of its latest tuning, for the report
        self.plan: Any = None  # the warm path's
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


def run_privately(tuner: Any, scope: Scope, launch: Callable[[], Any]) -> Any:
    """Run a launch whose helpers see its attributes. Then restore them, since launches can be nested."""
    state = state_of(tuner)
    own = vars(state.thread)
    outer = {name: value for name, value in own.items() if name not in _OUTLAST_A_CALL}
    scope.values[state.thread] = own
    try:
        return scope.run(launch)
    finally:
        for name in own.keys() - _OUTLAST_A_CALL - outer.keys():
            del own[name]
        own.update(outer)
        if outer.get("nargs") is None:
            vars(tuner)["nargs"] = None


def launch_of(tuner: Any) -> Any:
    """The cold launch of this tuner that this thread is making, if any."""
    return scope_value(state_of(tuner), among=own_scopes())
