"""The tools of a patch: check upstream's shape, change it, and remember how to change it back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

_ABSENT = object()


class NotNeeded(Exception):
    """Upstream is right here."""


class Declined(Exception):
    """Upstream lacks the shape that the patch expects."""


class Untested(Declined):
    """We have not tested the patch with this release. No cause for a warning."""


def expect(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Declined(f"{_name_of(owner)}.{name} is missing")


def expect_function(owner: Any, name: str, *leading_parameters: str) -> Any:
    expect(owner, name)
    function = getattr(owner, name)
    if not callable(function):
        raise Declined(f"{_name_of(owner)}.{name} is not callable")
    if leading_parameters:
        found = tuple(inspect.signature(function).parameters)
        if found[: len(leading_parameters)] != leading_parameters:
            raise Declined(f"{_name_of(owner)}.{name} takes {found}, not {leading_parameters}")
    return function


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


class Change(NamedTuple):
    """Our one replacement of an attribute."""

    owner: Any
    name: str
    before: Any
    value: Any
    source: object  # a second patch may ask for this very replacement, and for no other
    patches: set[str]  # those that need it now


changes: dict[tuple[int, str], Change] = {}
bypassed: dict[str, str] = {}  # by patch: how another library gets round it


class Edits:
    """Every change that one patch has made."""

    def __init__(self, patch: str) -> None:
        self.patch = patch
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        bypassed.pop(self.patch, None)
        while self._undo:
            self._undo.pop()()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module or class."""
        self._join(Change(owner, name, vars(owner).get(name, _ABSENT), value, value, set()))

    def replacing(self, owner: Any, name: str, *, hot: bool = False) -> Callable[[Any], Any]:
        """Decorate a function to put it in place of `owner.name`, under the old name and signature.

        The result's `patches` are those that use it. With none left it passes calls through, since we cannot take
        it out from beneath another library's wrapper. A `hot` function sees to that itself, and saves a call.
        """
        stock = getattr(owner, name)
        patches = set[str]()

        def replace(wrapper: Any) -> Any:
            def unless_undone(*args: Any, **kwargs: Any) -> Any:
                return (wrapper if patches else stock)(*args, **kwargs)

            new: Any = functools.update_wrapper(wrapper if hot else unless_undone, stock)
            new.patches = patches
            return self._join(Change(owner, name, vars(owner).get(name, _ABSENT), new, wrapper.__code__, patches))

        return replace

    def _join(self, wanted: Change) -> Any:
        key = id(wanted.owner), wanted.name
        change = changes.get(key, wanted)
        if change.source is not wanted.source:
            raise Declined(f"{_name_of(change.owner)}.{change.name} is already replaced, for {min(change.patches)}")
        if change is wanted:
            setattr(change.owner, change.name, change.value)
            changes[key] = change
        if self.patch not in change.patches:
            change.patches.add(self.patch)
            self.on_undo(functools.partial(self._leave, change))
        return change.value

    def _leave(self, change: Change) -> None:
        owner, name, before, value, _, patches = change
        patches.remove(self.patch)
        if patches:
            return
        del changes[id(owner), name]
        if vars(owner).get(name) is value and before is _ABSENT:
            delattr(owner, name)
        elif vars(owner).get(name) is value:
            setattr(owner, name, before)
