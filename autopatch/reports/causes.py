"""Why a job stalled, and what did not run compiled: summed over its processes' reports."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from typing import Any

from autopatch.core.events import kind_of_guard

_MOST_EVENTS = 10


class Causes:
    """Takes one report at a time. A process is its place among the job's."""

    def __init__(self) -> None:
        self.labels: defaultdict[str, dict[str, None]] = defaultdict(dict)  # by function, in the order met
        self._modules: Counter[str] = Counter()
        self._guards: defaultdict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self._arguments: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._not_compiled: dict[tuple[str, str], dict[str, Any]] = {}
        self._slowest: list[dict[str, Any]] = []
        self._unseen: dict[str, Any] = {}
        self._serial: dict[str, Any] = {}
        self._late: dict[str, str] = {}

    def add(self, place: int, report: dict[str, Any]) -> None:
        for entry in report["functions"]:
            self._add_function(entry)
        for entry in report["kernels"]:
            if changed := entry.get("changed_arguments"):
                self._arguments[entry["kernel"]] |= Counter(changed)  # the most in one process
        for entry in report.get("not_compiled", ()):
            first = entry | {"count": 0, "processes": []}
            row = self._not_compiled.setdefault((entry["outcome"], entry["function"]), first)
            row["count"] += entry["count"]
            row["processes"].append(place)
        slowest = heapq.nlargest(_MOST_EVENTS, report.get("events", ()), key=_stall)
        self._slowest += [event | {"process": place} for event in slowest]
        self._unseen.update((entry["name"], entry) for entry in report.get("unseen_settings", ()))
        self._serial.update((entry["kernel"], entry) for entry in report.get("serial_compiles", ()))
        self._late.update(report.get("late_variables", {}))

    def _add_function(self, entry: dict[str, Any]) -> None:
        function = entry["function"]
        self.labels[function].update(dict.fromkeys(entry.get("labels", ())))
        self._modules[function] = max(self._modules[function], entry.get("modules", 0))
        for cause in entry.get("causes", ()):
            row = self._guards[function].setdefault(kind_of_guard(cause["guard"]), cause | {"count": 0})
            row["count"] += cause["count"]

    def summary(self) -> dict[str, Any]:
        recompiles: list[dict[str, Any]] = [
            {
                "function": function,
                "labels": list(self.labels[function]),
                "modules": self._modules[function],
                "causes": sorted(causes.values(), key=lambda cause: -cause["count"]),
            }
            for function, causes in self._guards.items()
        ]
        return {
            "slowest_events": heapq.nlargest(_MOST_EVENTS, self._slowest, key=_stall),
            "not_compiled": [row for _, row in sorted(self._not_compiled.items())],
            "recompiles": sorted(recompiles, key=lambda row: -sum(cause["count"] for cause in row["causes"])),
            "retunings": [
                {"kernel": kernel, "arguments": dict(counts.most_common())}
                for kernel, counts in sorted(self._arguments.items(), key=lambda item: -item[1].total())
            ],
            "serial_compiles": list(self._serial.values()),
            "unseen_settings": list(self._unseen.values()),
            "late_variables": self._late,
        }


def _stall(event: dict[str, Any]) -> float:
    return float(event["seconds"] + event["waited"])
