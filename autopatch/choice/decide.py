"""The door to this folder. A tuner asks `choose`; if it is told to tune, it tells `settle` the winner."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .. import AutopatchError
from ..core import options, problems
from . import agreement, pins, record
from .launch import UNSET, Items, Launch
from .pin_file import Pin


class Choice(NamedTuple):
    how: Literal["pinned", "adopted", "first"]
    places: list[int]  # in `launch.valid`. The first that can run is meant


def asked_for(*, pins_too: bool = True) -> list[str]:
    """What the user has asked of this folder. With nothing, there is no need to describe a launch."""
    chosen = options.current
    modes = {
        "pins": pins_too and pins.exist(),
        f"AUTOPATCH_UNPINNED={chosen.unpinned}": chosen.unpinned == "first" or (pins_too and chosen.unpinned != "tune"),
        "AUTOPATCH_RECORD": chosen.record,
        "AUTOPATCH_RANKS=spmd": chosen.rank_mode == "spmd",
    }
    return [mode for mode, on in modes.items() if on]


def pinned(launch: Launch) -> int | None:
    place = pins.find(launch)
    if place is None and options.current.unpinned == "error":
        raise AutopatchError(
            f"no pin for {launch.kernel} with key {launch.key} and dtypes {list(launch.dtypes)} on "
            f"{launch.device}, and AUTOPATCH_UNPINNED=error. AUTOPATCH_RECORD=FILE records pins."
        )
    return place


def choose(launch: Launch) -> Choice | None:
    """None means: tune."""
    if (place := pinned(launch)) is not None:
        return Choice("pinned", [place])
    if options.current.unpinned == "first":
        return Choice("first", list(range(len(launch.valid))))
    if (place := agreement.look_up(launch)) is not None:
        _record(launch, launch.valid[place])
        return Choice("adopted", [place])
    return None


def settle(launch: Launch, winner: Items) -> int | None:
    """The config to launch with instead of the winner, if another rank has published one."""
    place = agreement.publish(launch, winner)
    _record(launch, winner if place is None else launch.valid[place])
    return place


def _record(launch: Launch, config: Items) -> None:
    if path := options.current.record:
        # Values that pick this config out of the grid, so also those that it leaves unset and another sets.
        values = {name: UNSET for other in launch.grid for name, _ in other} | dict(config)
        key = tuple(launch.key.items())
        try:
            record.add(path, Pin(launch.kernel, tuple(sorted(values.items())), key, launch.dtypes, launch.device))
        except (OSError, AutopatchError) as error:  # a full disk should not end a training run
            problems.suspect(f"could not record a pin in {path}: {error}", topic="record")
