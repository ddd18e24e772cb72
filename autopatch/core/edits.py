"""The tools of a patch: check upstream's shape, change it, and remember how to change it back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from importlib import import_module
from typing import Any

import wrapt

from .errors import Declined

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]  # wrapt's convention: (wrapped, instance, args, kwargs)

_ABSENT = object()


def expect(owner: Any, *paths: str) -> Any:
    """Decline the patch unless each attribute, such as "Tracer.trace", exists. Return the last one."""
    for path in paths:
        found = owner
        for name in path.split("."):
            if not hasattr(found, name):
                raise Declined(f"{_name_of(found)}.{name} is missing")
            found = getattr(found, name)
    return found


def expect_function(owner: Any, path: str, *leading_parameters: str) -> Any:
    function = expect(owner, path)
    if not callable(function):
        raise Declined(f"{_name_of(owner)}.{path} is not callable")
    if leading_parameters:
        found = tuple(inspect.signature(inspect.unwrap(function)).parameters)
        found = found[1:] if found[:1] in (("self",), ("cls",)) else found
        if found[: len(leading_parameters)] != leading_parameters:
            raise Declined(f"{_name_of(owner)}.{path} takes {found}, not {leading_parameters}")
    return function


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


@cache
def load(module: str) -> Any:
    """Import a file under `autopatch.patches`. Code that many programs never need loads at its first use."""
    return import_module(f"autopatch.patches.{module}")


def later(module: str, function: str, *first: Any) -> Wrapper:
    """A wrapper whose file under `autopatch.patches` loads at its first call. It gets `first` before wrapt's four."""

    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        return getattr(load(module), function)(*first, wrapped, instance, args, kwargs)

    return wrapper


class Edits:
    """Every change that one patch has made."""

    def __init__(self) -> None:
        self.is_on = [True]  # it is emptied at undo. As a list, it can be tested by wrapt without running our code
        self.changed: list[tuple[Any, str]] = []  # each attribute's owner and name
        self.groundwork: list[Edits] = []
        self.bypassed = ""  # how another library gets round the patch
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.is_on.clear()
        self.changed.clear()
        self.groundwork.clear()
        self.bypassed = ""
        while self._undo:
            self._undo.pop()()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module or class."""
        self.on_undo(partial(_take_out, owner, name, value, name in vars(owner), vars(owner).get(name)))
        self.changed.append((owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: Any, path: str, wrapper: Wrapper, *leading_parameters: str) -> None:
        """Put a wrapper around a function or method. Wrappers of one function stack, the latest outermost."""
        expect_function(owner, path, *leading_parameters)
        owner, name = _resolve(owner, path)
        self.set(owner, name, wrapt.FunctionWrapper(inspect.getattr_static(owner, name), wrapper, self.is_on))

    def replacing(self, owner: Any, path: str, *leading_parameters: str) -> Callable[[Any], Any]:
        """A decorator that installs a plain function: for warm paths, and for functions that get pickled or traced.

        The function calls its own `__wrapped__`. It must only pass the call on once `is_on` is empty,
        because we cannot take it out from beneath another library's wrapper.
        """
        beneath = expect_function(owner, path, *leading_parameters)

        def replace(function: Any) -> Any:
            self.set(*_resolve(owner, path), update_wrapper(function, beneath))
            return function

        return replace

    def share(self, install: Callable[..., object], *targets: Any) -> None:
        """Use wrappers that several patches need. The first patch calls `install`, and the last to end undoes it."""
        key = (install, *map(id, targets))
        is_first = key not in _groundwork
        groundwork, users = _groundwork.setdefault(key, (Edits(), set()))
        if self not in users:
            users.add(self)
            self.groundwork.append(groundwork)
            self.on_undo(partial(_stop_sharing, key, self))
        if is_first:
            install(*targets, groundwork)


_groundwork: dict[tuple[Any, ...], tuple[Edits, set[Edits]]] = {}


def _stop_sharing(key: tuple[Any, ...], user: Edits) -> None:
    groundwork, users = _groundwork[key]
    users.remove(user)
    if not users:
        del _groundwork[key]
        groundwork.undo()


def _resolve(owner: Any, path: str) -> tuple[Any, str]:
    parent, _, name = path.rpartition(".")
    return expect(owner, parent) if parent else owner, name


def _take_out(owner: Any, name: str, value: Any, was_there: bool, before: Any) -> None:
    if _is_layer(value) and was_there:
        before = value.__wrapped__  # a wrapper that lay beneath this one may have left since
    above = vars(owner).get(name, _ABSENT)
    if above is value and was_there:
        setattr(owner, name, before)
    elif above is value:
        delattr(owner, name)
    while above is not value and _is_layer(above):
        if above.__wrapped__ is value:
            above.__wrapped__ = value.__wrapped__
        above = above.__wrapped__


def _is_layer(function: Any) -> bool:
    """Whether the function looks up `__wrapped__` at each call, so that we can exchange what lies beneath it."""
    if issubclass(type(function), wrapt.FunctionWrapper):
        return True
    return inspect.isfunction(function) and "__wrapped__" in function.__code__.co_names
