"""What has happened in this process, for `autopatch.report()`. Holds only text and numbers, and only so many."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypedDict

from .locks import ForkSafeLock, after_fork

MOST_ENTRIES = 1000
OTHERS = "(others)"


class LimitHit(TypedDict):
    function: str
    thread: str
    limit: str
    value: int
    source: str
    last_failed_guard: str


lock = ForkSafeLock()
functions: dict[str, Counter[str]] = {}
kernels: dict[str, Counter[str]] = {}
limit_hits: dict[str, LimitHit] = {}


def count(table: dict[str, Counter[str]], name: str, **amounts: Any) -> None:
    with lock:
        if name not in table and len(table) >= MOST_ENTRIES:
            name = OTHERS
        table.setdefault(name, Counter()).update(amounts)


def function_name(code: Any) -> str:
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _forget() -> None:
    for table in (functions, kernels, limit_hits):
        table.clear()


after_fork(_forget)  # a child reports its own work
