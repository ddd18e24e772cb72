"""What one tuner's launches have in common, so that a warm one need not work it out again."""

from __future__ import annotations

from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

from .state import NO_DTYPE

T = TypeVar("T")

_MOST_REMEMBERED = 256


class Plan:
    """Users may change the tuner at any time, so each use checks it."""

    def __init__(self, tuner: Any) -> None:
        self.keys = _snapshot(tuner.keys)
        self.arg_names = _snapshot(tuner.arg_names)
        self.layouts: dict[tuple[Any, ...], tuple[Any, tuple[str, ...]]] = {}
        self.options: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def lay_out(self, call: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
        """The two halves of a key: a function that picks the key's values from all values, and the dtypes' names.

        `call` is the count of positional arguments, the keywords, and then each value's dtype.
        """
        count = call[0]
        dtypes = call[1 + len(kwargs) :]
        place = dict(zip(self.arg_names, range(count), strict=False))
        place.update((name, count + index) for index, name in enumerate(kwargs) if name in self.arg_names)
        places = [place[name] for name in self.keys if name in place]
        if len(places) > 1:
            pick: Any = itemgetter(*places)
        else:  # only a slice gives a tuple of one or none
            pick = itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
        layout = pick, tuple(str(dtypes[index]) for index in place.values() if dtypes[index] is not NO_DTYPE)
        with suppress(TypeError):  # a dtype that cannot be hashed
            _remember(self.layouts, call, layout)
        return layout

    def note_options(self, config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """`all_kwargs()` is slow, and comparing the config with a snapshot is not."""
        known = {**vars(config), "kwargs": dict(config.kwargs)}, config.all_kwargs()
        values = (*config.kwargs.values(), *(value for name, value in vars(config).items() if name != "kwargs"))
        if all(type(value) in (int, float, bool, str, type(None)) for value in values):  # others may hold the tuner
            _remember(self.options, id(config), known)
        return known


def _snapshot(names: Any) -> Any:
    return names.copy() if hasattr(names, "copy") else names


def _remember(memory: dict[Any, T], key: Any, value: T) -> None:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
