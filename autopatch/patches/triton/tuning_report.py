"""Notes a cold launch for the report."""

from __future__ import annotations

import time
from typing import Any

from autopatch.core import events, recording

from . import describe
from .state import state_of


@recording.guard
def begin(launch: Any) -> None:
    events.begin(launch.scope, "tuning", launch.name, _cause(launch))


@recording.guard
def end(launch: Any, *, from_disk: bool) -> None:
    events.count(events.kernels, launch.name, tuned=1, tuning_seconds=time.perf_counter() - launch.began)
    events.end(launch.scope, "from the result cache" if from_disk else "tuned")


@recording.guard
def end_with_error(launch: Any, error: BaseException) -> None:
    events.end(launch.scope, *events.outcome_of(error))


@recording.guard
def note_winner(launch: Any, config: Any) -> None:
    if hasattr(config, "all_kwargs"):  # a library may keep something else in the cache
        values = describe.key_for_report(launch.tuner, launch.arguments()).values()
        dtypes = launch.key[len(values) :]
        events.note_winner(launch.name, str((*values, *dtypes)), dict(describe.items(config.all_kwargs())))


def _cause(launch: Any) -> str:
    """Name the arguments in which this key differs from that of the kernel's previous tuning."""
    state = state_of(launch.tuner)
    key = describe.key_for_report(launch.tuner, launch.arguments())
    key["dtypes"] = describe.dtypes(launch.tuner, launch.arguments())
    changed = {name: value for name, value in key.items() if (state.previous_key or key).get(name) != value}
    state.previous_key = key
    if not changed:
        return "first call"
    events.count(events.changed_arguments, launch.name, **dict.fromkeys(changed, 1))
    return "new key: " + ", ".join(f"{name}={value}" for name, value in changed.items())[:400]
