"""Patch `autotune-lock`: Triton's autotuner is safe from threads.

Upstream: `Autotuner.run` keeps each call's arguments on the tuner, so another thread's launch clears them or restores
its data over ours.
Patch: those attributes are private to each thread. A key is tuned by one thread, and a device times one grid at a time.
A launch that hits takes no lock.
Fallback: declines if Autotuner has changed shape.
Remove when: the Autotuner keeps no per-call state.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.locks import single_flight
from autopatch.core.scopes import Scope, here
from autopatch.core.steps import Step
from autopatch.patches.dynamo.own_frames import never_compiled

from . import attributes, autotuner, cold_launch, timing
from .cold_launch import ColdLaunch
from .runs import is_foreign, whose_run
from .state import state_of, with_own_attributes


def apply(triton: Any, edits: Edits) -> None:
    tuner_class = triton.runtime.Autotuner

    def notice_foreign_tuning(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
        if is_foreign(tuner):
            edits.bypassed = f"{whose_run(tuner)} tunes without our locks"
        return (yield)

    edits.share(autotuner.launches, triton)
    edits.add(cold_launch.wait_for_key, _wait_for_key)
    edits.add(timing.waits_for_all, "autotune-lock")
    edits.set(tuner_class, "nargs", attributes.Arguments("nargs"))
    edits.set(tuner_class, "best_config", attributes.BestConfig("best_config"))
    edits.set(tuner_class, "restore_copies", attributes.PerThread("restore_copies"))
    edits.set(tuner_class.run, "serialized", True)  # this tells flash-linear-attention not to add its own global lock
    never_compiled(edits.wrap(tuner_class, "warmup", _warm_up))
    edits.wrap(tuner_class, "prune_configs", notice_foreign_tuning)


def _wait_for_key(launch: ColdLaunch) -> None:
    # A launch inside a tuning does not wait: the key's holder may want the device's lock, which that tuning has.
    if not any(_wait_for_key in scope.values for scope in here.scopes):
        launch.scope.values[_wait_for_key] = True
        launch.key_hold.acquire(single_flight((id(launch.tuner), launch.key)))
        state_of(launch.tuner).plan.unpublished.add(launch.key)


def _warm_up(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    """A warm-up times nothing, so it needs private attributes but no lock."""
    return with_own_attributes(tuner, Scope({}))
