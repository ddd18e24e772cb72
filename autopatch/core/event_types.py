"""The fields of an event and of a limit hit, and how values appear in them. docs/reports.md describes them."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

Scalar = bool | int | float | str | None
NUMBERS = ("size", "size 1", "int")  # the kinds of failed guard that `compiler.dynamic_sources` covers


class LimitHit(TypedDict):
    function: str
    thread: str
    limit: str
    value: int
    source: str
    last_failed_guard: str


class FailedGuard(TypedDict):
    kind: str
    source: str
    guard: str


class GraphBreak(TypedDict):
    where: str
    reason: str


class Event(TypedDict):
    kind: str
    name: str
    label: str
    start: float
    seconds: float
    waited: float
    thread: str
    thread_id: int
    cause: str
    outcome: str
    reason: str
    after_ready: bool
    where: str
    call: str
    with_grad: bool
    part_of: str
    guards: Sequence[FailedGuard]
    sizes: Sequence[FailedGuard]
    breaks: Sequence[GraphBreak]


def copy_of(event: Event) -> Event:
    """Make a copy for the user. We keep tuples, which the garbage collector does not have to visit."""
    copied = event.copy()
    copied["guards"] = [guard.copy() for guard in event["guards"]]
    copied["sizes"] = [guard.copy() for guard in event["sizes"]]
    copied["breaks"] = [found.copy() for found in event["breaks"]]
    return copied


def has_waited(event: Mapping[str, Any]) -> bool:
    """Whether a call has waited for a compile or a tuning. A rejected call raises at once."""
    return event["outcome"] not in ("rejected", "uncompiled")


def is_stall(event: Mapping[str, Any]) -> bool:
    return bool(event.get("after_ready")) and has_waited(event)


def labelled(label: str, name: str) -> str:
    """How logs, tables and traces name a function. The label is the module or function behind a decorator."""
    if label and "torch/_dynamo/external_utils.py" in name:  # dynamo's own wrapper around a module of torch.nn
        return label
    return f"{label}: {name}" if label else name


def scalar(value: Any) -> Scalar:
    if type(value) in (bool, int, str, type(None)) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    return reprlib.repr(value)
