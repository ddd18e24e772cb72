"""The entry point: first a pin, then AUTOPATCH_UNPINNED, then a peer's winner, or else tune and say who won.

A Launch, which has a grid, goes through `choose` and `publish`. A ChoiceKey goes through `ask` and `tell`.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from autopatch import pins
from autopatch.core import log, options
from autopatch.core.errors import AutopatchError

from . import agreement, in_force, record
from .launch import UNSET, ChoiceKey, Fits, Items, Launch
from .pin_file import Pin

How = Literal["pinned", "adopted", "first"]


class Answer(NamedTuple):
    how: How
    config: Items  # empty for "first", which only the asker can find


class Choice(NamedTuple):
    how: How
    places: list[int]  # in `launch.valid`. The first that can run is meant


def pinned(launch: Launch) -> int | None:
    place = in_force.find(launch)
    if place is None and options.current.unpinned == "error":
        raise AutopatchError(
            f"no pin for {launch.kernel} with key {launch.key} and dtypes {list(launch.dtypes)} on "
            f"{launch.device}, and AUTOPATCH_UNPINNED=error. AUTOPATCH_RECORD=FILE records pins."
        )
    return place


def choose(launch: Launch) -> Choice | None:
    """Return None if the launch must be tuned."""
    if (place := pinned(launch)) is not None:
        return Choice("pinned", [place])
    if options.current.unpinned == "first":
        return Choice("first", list(range(len(launch.valid))))
    if (place := agreement.look_up(launch)) is not None:
        _record(launch, launch.valid[place])
        return Choice("adopted", [place])
    return None


def publish(launch: Launch, winner: Items) -> int | None:
    """The config to launch with instead of the winner, if another rank has published one."""
    place = agreement.publish(launch, winner)
    _record(launch, winner if place is None else launch.valid[place])
    return place


def ask(choice: ChoiceKey, fits: Fits) -> Answer | None:
    """Return None if inductor must time this choice."""
    chosen = options.current
    if (config := in_force.answer(choice, fits)) is not None:
        return Answer("pinned", config)
    if chosen.unpinned == "error" and (pins.cover_inductor or not choice.generated):
        raise AutopatchError(
            f"no pin for {choice} under torch.compile, and AUTOPATCH_UNPINNED=error. "
            "AUTOPATCH_RECORD=FILE records pins."
        )
    if chosen.unpinned == "first":
        return Answer("first", ())
    if pins.cover_inductor and not chosen.record:
        log.warn_once(
            f"the pin files have no pin for {choice}, so timing decides it, and any other such choice. "
            "After a change of torch, the model or the GPU, record again.",
            topic="unpinned choice",
        )
    if (config := agreement.look_up_answer(choice, fits)) is not None:
        _record_answer(choice, config)
        return Answer("adopted", config)
    return None


def is_answered(choice: ChoiceKey, fits: Fits) -> bool:
    """Whether `ask` will make the tuning needless."""
    first = options.current.unpinned == "first"
    return first or bool(in_force.answer(choice, fits) or agreement.look_up_answer(choice, fits))


def tell(choice: ChoiceKey, winner: Items, fits: Fits) -> Items:
    """Return the config to go on with. Later choices depend on it, so a recording follows what its file has already."""
    agreed = agreement.publish_answer(choice, winner, fits) or winner
    recorded = _record_answer(choice, agreed)
    follows_file = recorded != agreed and options.current.rank_mode != "spmd" and fits(recorded)
    return recorded if follows_file else agreed


def _record_answer(choice: ChoiceKey, config: Items) -> Items:
    return _add(Pin(choice.name, config, device=choice.device, id=choice.id)).config


def _record(launch: Launch, config: Items) -> None:
    if options.current.record:
        # Values that pick this config out of the grid, so also those that it leaves unset and another sets.
        values = {name: UNSET for other in launch.grid for name, _ in other} | dict(config)
        key = tuple(launch.key.items())
        _add(Pin(launch.kernel, tuple(sorted(values.items())), key, launch.dtypes, launch.device))


def _add(pin: Pin) -> Pin:
    if path := options.current.record:
        try:
            return record.add(path, pin)
        except (OSError, AutopatchError) as error:  # a full disk should not end a training run
            log.suspect(f"could not record a pin in {path}: {error}", topic="record")
    return pin
