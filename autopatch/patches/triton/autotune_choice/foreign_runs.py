"""Some libraries replace or override `Autotuner.run`. Pins hold if theirs prunes; what does not hold is reported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopatch import pins
from autopatch.core import events, log
from autopatch.core.edits import Edits
from autopatch.patches.triton import describe
from autopatch.patches.triton.runs import whose_run
from autopatch.patches.triton.state import state_of
from autopatch.pins import decide, in_force


def narrow(tuner: Any, kwargs: dict[str, Any], configs: Any, edits: Edits) -> Any:
    """Return the pinned config alone if there is one, and the pruned grid otherwise."""
    state_of(tuner).reached_pruning = True
    valid = describe.in_grid_order(tuner, configs)
    place = decide.pinned(describe.launch(tuner, {**(getattr(tuner, "nargs", None) or {}), **kwargs}, valid))
    if place is None:
        report(tuner, edits, pins_hold=True)
        return configs
    events.count(events.kernels, describe.name(tuner), pinned=1)
    return [valid[place]]


def watched(tuner: Any, launch: Callable[..., Any], edits: Edits) -> Callable[..., Any]:
    """Watch one launch, to learn whether the library's `run` calls ours, as fla's does, or at least prunes."""
    state = state_of(tuner)
    if state.checked_run is type(tuner).run:
        return launch

    def launch_and_check(*args: Any, **kwargs: Any) -> Any:
        state.reached_run = False
        result = launch(*args, **kwargs)
        if not (state.reached_run or state.reached_pruning or len(tuner.configs) < 2):
            described = describe.launch(tuner, {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}, [])
            is_meant = in_force.matching(described) or described.kernel in in_force.from_files.shapes
            report(tuner, edits, pins_hold=not is_meant and pins.asked_for() == ["pins"])
        state.checked_run = type(tuner).run
        return result

    return launch_and_check


def report(tuner: Any, edits: Edits, *, pins_hold: bool) -> None:
    if lost := pins.asked_for(pins_too=not pins_hold):
        how = f"{whose_run(tuner)} chooses the configs of {describe.name(tuner)} itself, ignoring {' and '.join(lost)}"
        edits.bypassed = how
        log.suspect(how, topic=type(tuner).run)
