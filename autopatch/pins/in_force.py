"""The pins that are in force, from files and from code."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Iterable
from typing import Any

from autopatch import pins
from autopatch.core import log, redact
from autopatch.core.errors import AutopatchError
from autopatch.core.options import Options

from . import pin_file, record
from .launch import ChoiceKey, Fits, Items, Launch, has_values
from .pin_file import Pin, render_items
from .pin_table import PinTable

from_files = PinTable()
from_code = PinTable()
by_function: weakref.WeakKeyDictionary[Any, Pin] = weakref.WeakKeyDictionary()
_matched: set[Pin] = set()
_digest_of_files = ""


def load(options: Options) -> None:
    global from_files, _digest_of_files
    if options.record:
        record.check(options.record)
    # A run may replay the file that it records to, and the first such run finds nothing there.
    paths = [
        path for path in options.pins if path != options.record or (os.path.exists(path) and os.path.getsize(path))
    ]
    from_files = PinTable(pin for path in paths for pin in pin_file.load(path))
    pins.exist = bool(from_files.pins or from_code.pins or by_function)
    pins.cover_inductor = any(pin.id for pin in from_files.pins.values())
    _digest_of_files = _digest(from_files.pins.values())


def digest() -> str:
    """Return a text that is equal in all processes that have the same pins."""
    return _digest_of_files + _digest([*from_code.pins.values(), *by_function.values()])


def _digest(some: Iterable[Pin]) -> str:
    return hashlib.sha256("".join(sorted(repr((pin.selector, pin.config)) for pin in some)).encode()).hexdigest()


def answer(choice: ChoiceKey, fits: Fits) -> Items | None:
    pin = from_files.pins.get((choice.id, choice.device)) or from_files.pins.get((choice.id, None))
    if pin is None:
        return None
    if not fits(pin.config):
        log.suspect(f"{pin} is not used: {render_items(pin.config)} does not fit {choice}")
        return None
    _matched.add(pin)
    return pin.config


def matching(launch: Launch) -> Pin | None:
    return by_function.get(launch.function) or from_code.find(launch) or from_files.find(launch)


def find(launch: Launch) -> int | None:
    """The place in `launch.valid` of the config that a pin gives this launch."""
    for shape in from_files.shapes.get(launch.kernel, ()):
        if unknown := [name for name in shape.key_names if name not in launch.tuned_by]:
            log.suspect(
                f"a pin for {launch.kernel} can never match: its key names {', '.join(unknown)}, "
                f"but the kernel is tuned by {list(launch.tuned_by)}",
                topic=("unknown", launch.kernel),
            )
    if (pin := matching(launch)) is None:
        return None
    _matched.add(pin)
    for place, config in enumerate(launch.valid):
        if has_values(config, pin.config):
            return place
    require_in_grid(pin, launch.kernel, launch.grid)
    log.suspect(
        f"{pin} is not used for {launch.kernel} with key {redact.in_value(launch.key)}: "
        "the kernel's own pruning rules it out",
        topic=(pin, launch.kernel),
    )
    return None


def unmatched() -> list[Pin]:
    every = [*from_files.pins.values(), *from_code.pins.values(), *by_function.values()]
    return [pin for pin in every if pin not in _matched]


def require_in_grid(pin: Pin, kernel: str, grid: list[Items]) -> None:
    if not any(has_values(config, pin.config) for config in grid):
        listing = "".join(f"\n  {render_items(config)}" for config in grid)
        raise AutopatchError(f"{pin}: no config of {kernel} has {render_items(pin.config)}. Its grid is:{listing}")
