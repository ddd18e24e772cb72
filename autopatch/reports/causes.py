"""Why a job stalled, and what did not run compiled: summed over its processes' reports."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from typing import Any

from autopatch.core.event_types import has_waited, is_stall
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
        self._running: list[dict[str, Any]] = []
        self._late_arguments: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._specializations: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._late: dict[str, str] = {}
        # What gets advice: the stalls, or with no mark, all repeated work. Each is the most in one process.
        self.avoidable_tunings: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by kernel and argument
        self.avoidable_compiles: Counter[tuple[str, str, str]] = Counter()  # by kernel, change and argument
        self.stalled: dict[str, dict[str, Any]] = {}  # the first stall of each function or kernel

    def add(self, place: int, report: dict[str, Any]) -> None:
        is_marked = report.get("ready_at") is not None
        for entry in report["functions"]:
            self._add_function(entry)
        for entry in report["kernels"]:
            if changed := entry.get("changed_arguments"):
                self._arguments[entry["kernel"]] |= Counter(changed)  # the most in one process
                late = +Counter(entry.get("changed_after_ready", {}))
                self._late_arguments[entry["kernel"]] |= late
                self.avoidable_tunings[entry["kernel"]] |= late if is_marked else Counter(changed)
        for entry in report.get("jit_kernels", ()):
            for cause in entry["causes"]:
                names = {"kernel": entry["kernel"], "change": cause["change"], "argument": cause["argument"]}
                key = entry["kernel"], cause["change"], cause["argument"]
                row = self._specializations.setdefault(key, names | {"count": 0, "stalls": 0})
                row["count"] = max(row["count"], cause["count"])
                row["stalls"] = max(row["stalls"], cause["after_ready"])
                avoidable = cause["after_ready" if is_marked else "count"]
                self.avoidable_compiles[key] = max(self.avoidable_compiles[key], avoidable)
        self._running += [entry | {"process": place} for entry in report.get("running", ())]
        for entry in report.get("not_compiled", ()):
            first = entry | {"count": 0, "processes": []}
            row = self._not_compiled.setdefault((entry["outcome"], entry["function"]), first)
            row["count"] += entry["count"]
            row["processes"].append(place)
        events = [event | {"process": place} for event in _with_waiters(report.get("events", []))]
        for event in events:
            event["is_warm_up"] = not is_stall(event)
        unfinished: list[dict[str, Any]] = report.get("running", []) if is_marked else []
        for event in [event for event in events if is_stall(event)] + unfinished:
            self.stalled.setdefault(event["name"], event)
        self._slowest += heapq.nlargest(_MOST_EVENTS, events, key=_stalls_first)
        self._unseen.update((entry["name"], entry) for entry in report.get("unseen_settings", ()))
        self._serial.update((entry["kernel"], entry) for entry in report.get("serial_compiles", ()))
        self._late.update(report.get("late_variables", {}))

    def _add_function(self, entry: dict[str, Any]) -> None:
        function = entry["function"]
        self.labels[function].update(dict.fromkeys(entry.get("labels", ())))
        self._modules[function] = max(self._modules[function], entry.get("modules", 0))
        for cause in entry.get("causes", ()):
            first = {"guard": cause["guard"], "count": 0, "stalls": 0, "across_threads": False}
            row = self._guards[function].setdefault(kind_of_guard(cause["guard"]), first)
            row["count"] += cause["count"]
            row["stalls"] += cause.get("after_ready", 0)
            row["across_threads"] |= cause.get("across_threads", True)  # autopatch 0.1 did not note the threads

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
            "slowest_events": heapq.nlargest(_MOST_EVENTS, self._slowest, key=_stalls_first),
            "running": self._running,
            "specializations": sorted(self._specializations.values(), key=lambda row: -row["count"]),
            "not_compiled": [row for _, row in sorted(self._not_compiled.items())],
            "recompiles": sorted(recompiles, key=lambda row: -sum(cause["count"] for cause in row["causes"])),
            "retunings": [
                {
                    "kernel": kernel,
                    "arguments": dict(counts.most_common()),
                    "stalls": dict(self._late_arguments[kernel].most_common()),
                }
                for kernel, counts in sorted(self._arguments.items(), key=lambda item: -item[1].total())
            ],
            "serial_compiles": list(self._serial.values()),
            "unseen_settings": list(self._unseen.values()),
            "late_variables": self._late,
        }


def _stalls_first(event: dict[str, Any]) -> tuple[bool, float]:
    return not event["is_warm_up"], event["seconds"] + event["waited"]


def _with_waiters(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A compile and the threads that waited to run it are one stall."""
    merged: list[dict[str, Any]] = []
    latest: dict[str, dict[str, Any]] = {}  # compile, by function
    for event in sorted(events, key=lambda event: event["start"]):
        if event["outcome"] == "shared" and event["name"] in latest:
            latest[event["name"]]["waiters"].append(event["thread"])
        elif has_waited(event):
            merged.append(event | {"waiters": []})
            if event["outcome"] == "compiled":
                latest[event["name"]] = merged[-1]
    return merged
