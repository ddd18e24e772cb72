"""The fields of an event and of a limit hit. docs/reports.md describes them."""

from typing import TypedDict


class LimitHit(TypedDict):
    function: str
    thread: str
    limit: str
    value: int
    source: str
    last_failed_guard: str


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
