"""The tools of a patch: check upstream's shape, change it, and remember how to change it back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
_ABSENT = object()


class NotNeeded(Exception):
    """Upstream is right here."""


class Declined(Exception):
    """Upstream lacks the shape that the patch expects."""


class Untested(Declined):
    """The patch mirrors upstream logic, and we have not tested this version. No cause for a warning."""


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


def expect_tested(library: str, version: str, tested: tuple[str, ...]) -> None:
    if not is_release(version, *tested):
        raise Untested(f"not tested with {library} {version}")


def is_release(version: str, *releases: str) -> bool:
    return ".".join(str(version).split(".")[:2]) in releases


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


class Edits:
    """Every change that one patch has made."""

    def __init__(self) -> None:
        # A wrapper that another library has wrapped in turn cannot be taken out; it checks this and steps aside.
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module or class."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(restore)

    def replacing(self, owner: Any, name: str) -> Callable[[F], F]:
        """Decorate a function to put it in place of `owner.name`, under the old name and signature."""

        def replace(wrapper: F) -> F:
            functools.update_wrapper(wrapper, getattr(owner, name))
            self.set(owner, name, wrapper)
            return wrapper

        return replace

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()
