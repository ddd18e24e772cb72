"""Patch `autotune-lock`: Triton's autotuner is safe from threads.

Upstream: `Autotuner.run` keeps each call's arguments on the tuner, so another thread's launch clears them or restores
its data over ours.
Patch: those attributes are private to each thread. A key is tuned by one thread, and a device times one grid at a time.
A launch that hits takes no lock.
Fallback: declines if Autotuner has changed shape.
Remove when: the Autotuner keeps no per-call state.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.locks import single_flight
from autopatch.core.scopes import Scope, here, scope_value
from autopatch.patches.dynamo.own_frames import never_compiled

from . import autotuner, steps
from .runs import is_foreign, whose_run
from .state import HAS_RACED, TunerState, run_privately, state_of


def apply(triton: Any, edits: Edits) -> None:
    tuner_class = triton.runtime.Autotuner

    def notice_foreign_tuning(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
        if is_foreign(tuner):
            edits.bypassed = f"{whose_run(tuner)} tunes without our locks"
        return wrapped(*args, **kwargs)

    edits.share(autotuner.launches, triton)
    edits.set(steps, "wait_for_key", _wait_for_key)
    edits.set(steps, "waits_for_other_tunings", True)
    edits.set(tuner_class, "nargs", _Arguments("nargs"))
    edits.set(tuner_class, "best_config", _BestConfig("best_config"))
    edits.set(tuner_class, "restore_copies", PerThread("restore_copies"))
    edits.set(tuner_class, "configs_timings", _Timings("configs_timings"))
    edits.set(tuner_class.run, "serialized", True)  # tells flash-linear-attention not to add its own global lock
    edits.wrap(tuner_class, "warmup", _warm_up)
    edits.wrap(tuner_class, "prune_configs", notice_foreign_tuning)


def _wait_for_key(launch: Any) -> None:
    # A launch inside a tuning does not wait: the key's holder may want the device's lock, which that tuning has.
    if not any(_wait_for_key in scope.values for scope in here.scopes):
        launch.scope.values[_wait_for_key] = True
        launch.key_hold.acquire(single_flight((id(launch.tuner), launch.key)))
        state_of(launch.tuner).unpublished.add(launch.key)


@never_compiled
def _warm_up(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    """A warm-up times nothing, so it needs private attributes but no lock."""
    return run_privately(tuner, Scope({}), partial(wrapped, *args, **kwargs))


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
    """The attribute `nargs`, which Triton's `run` sets first and clears last."""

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
    """This is the latest launch's config, as on stock, since the reader may have waited for that launch.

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


class _Timings(PerThread):
    """The timings are private only during a cold launch, which writes them to Triton's results on disk."""

    def __set__(self, tuner: Any, value: Any) -> None:
        if scope_value(state_of(tuner).thread) is None:
            vars(tuner)[self.name] = value
        else:
            super().__set__(tuner, value)
