"""Finds the most specific pin for a launch, in a time that does not grow with the number of exact pins."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from autopatch.core.errors import AutopatchError

from .launch import Launch
from .pin_file import Pin


class Shape(NamedTuple):
    """What a pin is narrowed by. One kernel's pins have few shapes, however many pins there are."""

    key_names: tuple[str, ...]
    dtypes: bool
    device: bool


class PinTable:
    def __init__(self, pins: Iterable[Pin] = ()) -> None:
        self.pins: dict[tuple[Any, ...], Pin] = {}
        self.shapes: dict[str, dict[Shape, None]] = {}  # by kernel, in the order met
        self._patterns: list[str] = []
        for pin in pins:
            earlier = self.pins.get(pin.selector, pin)
            if earlier.config != pin.config:
                raise AutopatchError(f"conflicting pins: {earlier} and {pin} cover the same launches")
            self.put(earlier)

    def put(self, pin: Pin) -> None:
        self.pins[pin.selector] = pin
        if pin.id:  # found by its selector alone
            return
        shape = Shape(tuple(name for name, _ in pin.key), pin.dtypes is not None, pin.device is not None)
        if pin.kernel not in self.shapes and _is_pattern(pin.kernel):
            self._patterns.append(pin.kernel)
        self.shapes.setdefault(pin.kernel, {})[shape] = None

    def find(self, launch: Launch) -> Pin | None:
        ranked = sorted(self._matches(launch), key=_specificity, reverse=True)
        for rival in ranked[1:]:
            if _specificity(rival) == _specificity(ranked[0]) and rival.config != ranked[0].config:
                raise AutopatchError(
                    f"conflicting pins: {ranked[0]} and {rival} match this launch of {launch.kernel} equally well"
                )
        return ranked[0] if ranked else None

    def _matches(self, launch: Launch) -> Iterator[Pin]:
        patterns = (pattern for pattern in self._patterns if fnmatchcase(launch.kernel, pattern))
        for kernel in (launch.kernel, *patterns):
            for shape in list(self.shapes.get(kernel, ())):
                if all(name in launch.key for name in shape.key_names):
                    key = tuple((name, launch.key[name]) for name in shape.key_names)
                    dtypes = launch.dtypes if shape.dtypes else None
                    if pin := self.pins.get((kernel, key, dtypes, launch.device if shape.device else None)):
                        yield pin


def _is_pattern(kernel: str) -> bool:
    return any(mark in kernel for mark in "*?[")


def _specificity(pin: Pin) -> tuple[bool, int, int]:
    narrowings = len(pin.key) + (pin.dtypes is not None) + (pin.device is not None)
    return not _is_pattern(pin.kernel), narrowings, len(re.sub(r"[*?]|\[.*?\]", "", pin.kernel))
