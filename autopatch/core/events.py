"""What has happened in this process, for `autopatch.report()`. Holds only text and numbers, and only so many."""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from collections.abc import Callable
from typing import Any, TypedDict

from .locks import Lock, after_fork

MOST_ENTRIES = 1000
OTHERS = "(others)"

Scalar = bool | int | float | str | None


class LimitHit(TypedDict):
    function: str
    thread: str
    limit: str
    value: int
    source: str
    last_failed_guard: str


lock = Lock()
functions: dict[str, Counter[str]] = {}
kernels: dict[str, Counter[str]] = {}
limit_hits: dict[str, LimitHit] = {}
winners: dict[tuple[str, str], str] = {}  # by kernel and key
serial: dict[str, str] = {}  # why a kernel's grid compiled one config at a time
totals: Counter[str] = Counter()
on_event: Callable[[], object] = tuple  # is called after each compile, limit hit and tuning
declined: dict[str, str] = {}  # each patch's reason


def count(table: dict[str, Counter[str]], name: str, **amounts: Any) -> None:
    with lock:
        if name not in table and len(table) >= MOST_ENTRIES:
            name = OTHERS
        table.setdefault(name, Counter()).update(amounts)
    on_event()


def note_compile_time(function: str | None, seconds: Any) -> None:
    with lock:
        totals["compile_seconds"] += seconds
        if function in functions:  # or else dynamo has only skipped a frame
            functions[function]["compile_seconds"] += seconds
    on_event()


def note_serial(kernel: str, reason: str) -> None:
    if len(serial) < MOST_ENTRIES:
        serial[kernel] = reason


def note_winner(kernel: str, key: str, config: dict[str, Any]) -> None:
    with lock:
        if len(winners) < MOST_ENTRIES or (kernel, key) in winners:
            winners[kernel, key] = ", ".join(f"{name}={value}" for name, value in config.items() if value != "None")
    on_event()


def scalar(value: Any) -> Scalar:
    if type(value) in (bool, int, str, type(None)) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    return reprlib.repr(value)


def function_name(code: Any) -> str:
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _forget() -> None:
    for table in (functions, kernels, limit_hits, winners, serial, totals):
        table.clear()


after_fork(_forget)  # a child reports its own work
