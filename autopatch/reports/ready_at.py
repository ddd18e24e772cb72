"""`autopatch report --ready-at`: reads a report as if its process had called `mark_ready()` at that time."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import Any

from autopatch.core.errors import AutopatchError
from autopatch.core.event_types import is_stall
from autopatch.core.events import kind_of_guard


def mark(path: str, report: dict[str, Any], ready_at: float) -> None:
    """A report keeps its latest events, so it has a stall if there was one. Very many are counted too low."""
    if "events" not in report:
        raise AutopatchError(f"--ready-at needs the times of events, and {path} is too old to have them")
    causes: defaultdict[str, list[str]] = defaultdict(list)  # of the stalls, by function or kernel
    for event in report["events"]:
        event["after_ready"] = event["start"] + event["seconds"] > ready_at
        if is_stall(event):
            causes[event["name"]].append(event["cause"])
    report["ready_at"] = ready_at
    report["stalls"] = sum(map(len, causes.values()))
    for function in report["functions"]:
        kinds = Counter(map(kind_of_guard, causes[function["function"]]))
        for cause in function.get("causes", ()):
            cause["after_ready"] = kinds[kind_of_guard(cause["guard"])]
    for kernel in report["kernels"]:
        changed = kernel.get("changed_arguments", ())
        kernel["changed_after_ready"] = {name: _naming(name, causes[kernel["kernel"]]) for name in changed}
    for kernel in report.get("jit_kernels", ()):
        for cause in kernel["causes"]:
            cause["after_ready"] = min(cause["count"], _naming(cause["argument"], causes[kernel["kernel"]]))


def _naming(argument: str, causes: list[str]) -> int:
    return sum(argument in re.findall(r"\w+", cause) for cause in causes)
