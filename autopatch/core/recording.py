"""The one guard around all code that only records. It keeps a fault of that code out of the user's program."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from . import log

P = ParamSpec("P")
T = TypeVar("T")

stopped_by = ""  # the error after which nothing more was recorded. A gate refuses such a process
on_stop: list[Callable[[], object]] = []


def guard(function: Callable[P, T]) -> Callable[P, T | None]:
    """A decorator. After the first error, each such function does nothing and returns None."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        if stopped_by:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _stop(f"{function.__qualname__} raised {type(error).__name__}", error)
            return None

    return guarded


def _stop(reason: str, error: Exception) -> None:
    global stopped_by
    # Only these errors are sure to name no more than upstream's attributes.
    stopped_by = f"{reason}: {error}" if isinstance(error, AttributeError | ImportError) else reason
    log.warn_once(
        f"compiles and tunings are no longer recorded in this process, because {stopped_by}. Your program is not "
        "affected, but gates and budgets will refuse it. Upgrade autopatch.",
        topic=_stop,
    )
    for action in on_stop:
        action()
