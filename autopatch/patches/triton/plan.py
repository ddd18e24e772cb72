"""What one tuner's launches have in common, so that a warm one need not work it out again."""

from __future__ import annotations

from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeVar

from autopatch.core.steps import Args, Kwargs

T = TypeVar("T")

_MOST_REMEMBERED = 256
_NO_DTYPE = object()  # of an argument that has none
# The second and third arguments of getattr, for `map`.
_DTYPE = repeat("dtype")
_OR_NONE = repeat(_NO_DTYPE)


class Plan:
    """Users may change a tuner at any time, so each lookup checks that this plan still fits it."""

    def __init__(self, tuner: Any) -> None:
        self.unpublished: set[Any] = set()  # keys whose config in the tuner's cache may still change
        self._fit(tuner)

    def _fit(self, tuner: Any) -> None:
        self.layouts: dict[tuple[Any, ...], tuple[Any, tuple[str, ...]]] = {}
        self.options: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self.plain_class = type(tuner) if _keeps_our_attributes(type(tuner)) else None
        # These come last, so that another thread does not use the old layouts with the new names.
        self.keys = _snapshot(getattr(tuner, "keys", None))
        self.arg_names = _snapshot(getattr(tuner, "arg_names", None))

    def look_up(self, tuner: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
        """Return the key as Triton makes it, and the config to launch with. Each is None if there is none."""
        configs = tuner.configs
        if len(configs) < 2:
            return None, configs[0] if configs else None
        if self.keys != tuner.keys or self.arg_names != tuner.arg_names:
            self._fit(tuner)
        values = (*args, *kwargs.values())
        call = (len(args), *kwargs, *map(getattr, values, _DTYPE, _OR_NONE))
        try:
            pick, dtype_names = self.layouts[call]
        except (KeyError, TypeError):
            pick, dtype_names = self._lay_out(call, kwargs)
        key = pick(values) + dtype_names
        winners = tuner.cache
        try:
            config = winners.get(key) if type(winners) is dict else _look_up(winners, key)
        except TypeError:  # it cannot be hashed: Triton will say so, unless a library makes the key
            return None, None
        return key, None if self.unpublished and key in self.unpublished else config

    def _lay_out(self, call: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
        """Return the two halves of a key: a function that picks its values from all values, and the dtypes' names.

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
        layout = pick, tuple(str(dtypes[index]) for index in place.values() if dtypes[index] is not _NO_DTYPE)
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


def _keeps_our_attributes(tuner_class: Any) -> bool:
    """A subclass may declare `nargs` itself, or watch its attributes. Then only Triton's own `run` is right for it."""
    attributes = (getattr(tuner_class, name, None) for name in ("nargs", "best_config"))
    are_ours = all(type(attribute).__module__.startswith("autopatch.") for attribute in attributes)
    return are_ours and tuner_class.__setattr__ is object.__setattr__


def _look_up(winners: Any, key: Any) -> Any:
    """Look the key up as Triton does, since a library's own mapping may have no `get`."""
    return winners[key] if key in winners else None  # noqa: SIM401


def _snapshot(names: Any) -> Any:
    return names.copy() if hasattr(names, "copy") else names


def _remember(memory: dict[Any, T], key: Any, value: T) -> None:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
