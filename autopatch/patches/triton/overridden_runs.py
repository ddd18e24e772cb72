"""Some libraries replace or override `Autotuner.run`. Pins hold if theirs prunes; what does not hold is reported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopatch import pins
from autopatch.core import edits, events, log

from . import describe
from .state import state_of


def narrow(tuner: Any, kwargs: dict[str, Any], configs: Any, patches: set[str]) -> Any:
    """The pruned grid, or its pinned config alone."""
    state = state_of(tuner)
    state.reached_pruning = True
    if "deferred-errors" in patches:
        log.raise_deferred()
    if not state.reached_run and "autotune-lock" in patches:
        edits.bypassed["autotune-lock"] = f"{_whose(tuner)} tunes without our locks"
    if "autotune-choice" not in patches or not pins.asked_for():
        return configs
    from autopatch.pins import decide

    valid = describe.in_grid_order(tuner, configs)
    place = decide.pinned(describe.launch(tuner, {**(getattr(tuner, "nargs", None) or {}), **kwargs}, valid))
    if place is None:
        report(tuner, patches, pins_hold=True)
        return configs
    events.count(events.kernels, describe.name(tuner), pinned=1)
    return [valid[place]]


def watched(tuner: Any, launch: Callable[..., Any]) -> Callable[..., Any]:
    """Only a launch can show whether another `run` comes to ours, as fla's does, or to our pruning."""
    state = state_of(tuner)
    if state.checked_run is type(tuner).run or not pins.asked_for():
        state.checked_run = type(tuner).run
        return launch

    from autopatch.pins import in_force

    def launch_and_check(*args: Any, **kwargs: Any) -> Any:
        state.reached_run = False
        result = launch(*args, **kwargs)
        if not (state.reached_run or state.reached_pruning or len(tuner.configs) < 2):
            described = describe.launch(tuner, {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}, [])
            is_meant = in_force.matching(described) or described.kernel in in_force.from_files.shapes
            report(tuner, {"autotune-choice"}, pins_hold=not is_meant and pins.asked_for() == ["pins"])
        state.checked_run = type(tuner).run
        return result

    return launch_and_check


def report(tuner: Any, patches: set[str], *, pins_hold: bool) -> None:
    if "autotune-choice" in patches and (lost := pins.asked_for(pins_too=not pins_hold)):
        how = f"{_whose(tuner)} chooses the configs of {describe.name(tuner)} itself, ignoring {' and '.join(lost)}"
        edits.bypassed["autotune-choice"] = how
        log.suspect(how, topic=type(tuner).run)


def _whose(tuner: Any) -> str:
    run = type(tuner).run
    return f"{getattr(run, '__module__', '')}.{getattr(run, '__qualname__', 'run')}"
