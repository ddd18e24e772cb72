"""Checks that upstream has the shape that a patch expects. Each check declines the patch if it fails."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .errors import Declined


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
        found = tuple(inspect.signature(function).parameters)
        found = found[1:] if found[:1] in (("self",), ("cls",)) else found
        if found[: len(leading_parameters)] != leading_parameters:
            raise Declined(f"{_name_of(owner)}.{path} takes {found}, not {leading_parameters}")
    return function


def expect_parameters_of(ours: Callable[..., Any], owner: Any, path: str) -> None:
    """Upstream's function must begin with the parameters that ours names. Those before a `/` may have any name."""
    parameters = inspect.signature(ours).parameters.values()
    expect_function(owner, path, *(one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD))


def expect_only_parameters(owner: Any, path: str, *parameters: str) -> None:
    """Check a method that we call ourselves. Any further parameter must have a default."""
    try:
        inspect.signature(expect_function(owner, path, *parameters)).bind("self", *parameters)
    except TypeError as error:
        raise Declined(f"{_name_of(owner)}.{path} takes more than {parameters}: {error}") from None


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))
