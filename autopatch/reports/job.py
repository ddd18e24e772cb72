"""`autopatch report`: one answer for a job, from its processes' reports."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter, defaultdict
from typing import Any

from autopatch.core.errors import AutopatchError
from autopatch.core.event_types import is_stall
from autopatch.core.options import variable_for

from . import advice
from .causes import Causes
from .function_advice import Recompiles, Remedies
from .gates import Evidence
from .reader import read
from .ready_at import mark

# After a hit torch no longer looks at a function's inputs, so nobody knows how many variants were to come.
_HEADROOM = 4
_FROM_NO_CODE = ("left at", "set by")


class _Job:
    """Takes one report at a time, and keeps only sums and differences. A process is its place in `processes`."""

    def __init__(self) -> None:
        self.processes: list[dict[str, Any]] = []
        self.functions: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.kernels: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.hits: defaultdict[tuple[str, str], list[tuple[int, Any]]] = defaultdict(list)
        self.settings: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self.winners: defaultdict[Any, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self.unmatched: Counter[str] = Counter()
        self.causes = Causes()
        self.recompiles = Recompiles()
        self.breaks: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.of_limit: defaultdict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))  # the most in one process
        self.tunes_unwarmed = False
        self.variables: defaultdict[str, set[str]] = defaultdict(set)  # the values that some process had

    def add(self, path: str, report: dict[str, Any]) -> None:
        place = len(self.processes)
        tuning = round(sum(kernel["tuning_seconds"] for kernel in report["kernels"]), 6)
        who = {field: report.get(field) for field in ("host", "pid", "rank", "compile_seconds", "ready_at")}
        self.processes.append({"file": path, **who, "tuning_seconds": tuning, "stalls": _stalls_in(report)})
        if report.get("ready_at") is None:
            self.tunes_unwarmed |= any(kernel["tuned"] for kernel in report["kernels"])
        self.tunes_unwarmed |= any(e["kind"] == "tuning" and is_stall(e) for e in report.get("events", ()))
        for entry in report["functions"]:
            sums = self.functions[entry["function"]]
            sums["compiles"] += entry["compiles"]
            sums["compile_seconds"] += entry.get("compile_seconds", 0)
            sums["graph_breaks"] += entry.get("graph_breaks", 0)
            sums["most"] = max(sums["most"], entry["compiles"] + entry["limit_hits"])
            self.breaks[entry["function"]].update((one["where"], one["reason"]) for one in entry.get("breaks", ()))
            of_limit = entry.get("variants", 0), entry.get("limit", 0)
            self.of_limit[entry["function"]] = max(self.of_limit[entry["function"]], of_limit)
        for entry in report["kernels"]:
            for field in ("tuned", "tuning_seconds"):
                self.kernels[entry["kernel"]][field] += entry[field]
        for hit in report["limit_hits"]:
            self.hits[hit["function"], hit["limit"]].append((place, hit))
        values = defaultdict(set)  # threads may have several
        for entry in report["settings"]:
            values[entry["name"]].add(re.sub(r"( at 0x|\.\.\.)[0-9a-fx]+>", ">", repr(entry["value"])))
        for name, texts in values.items():
            self.settings[name][" or ".join(sorted(texts))].append(place)
        for entry in report.get("winners", ()):
            self.winners[entry["kernel"], entry["key"]][entry["config"]].append(place)
        self.unmatched.update(set(report["unmatched_pins"]))
        self.causes.add(place, report)
        self.recompiles.add(report)
        for name, value in (*report.get("variables", {}).items(), *report.get("late_variables", {}).items()):
            self.variables[name].add(value)


def _stalls_in(report: dict[str, Any]) -> int:
    """Work that never ended counts too. With no mark there are no stalls, whatever an earlier autopatch has counted."""
    return 0 if report.get("ready_at") is None else int(report.get("stalls", 0)) + len(report.get("running", ()))


def files_of(paths: list[str], *, with_earlier: bool = False) -> list[str]:
    """A folder stands for the reports in it. Each file is named once."""
    files = []
    for path in paths:
        found = sorted(glob.glob(os.path.join(glob.escape(path), "*.json"))) if os.path.isdir(path) else [path]
        if not found:
            raise AutopatchError(f"the folder {path} has no *.json file. Set AUTOPATCH_REPORT={path}/report.json")
        files += found
        if with_earlier and os.path.isdir(path):  # a worker that was restarted looks like an earlier run
            files += sorted(glob.glob(os.path.join(glob.escape(path), "*.json.[1-9]")))
    return list({os.path.realpath(path): path for path in files}.values())


def summarise(paths: list[str], *, ready_at: float | None = None, evidence: Evidence | None = None) -> dict[str, Any]:
    job = _Job()
    for path in files_of(paths, with_earlier=evidence is not None):
        report = read(path)
        if ready_at is not None:
            mark(path, report, ready_at)
        if evidence is not None:
            evidence.add(path, report)
        job.add(path, report)
    everyone = range(len(job.processes))
    for by_value in job.settings.values():
        if others := sorted(set(everyone).difference(*by_value.values())):
            by_value["(default)"] = others
    hits = [_hit(job, *names) for names in sorted(job.hits)]
    timed = [process["compile_seconds"] for process in job.processes if process["compile_seconds"] is not None]
    functions = _slowest_first(job.functions, "function", "compiles", "compile_seconds")
    for row in (*functions, *hits):
        row["labels"] = list(job.causes.labels[row["function"]])
    for row in functions:
        row["graph_breaks"] = job.functions[row["function"]]["graph_breaks"]
        row["breaks"] = [{"where": place, "reason": why} for place, why in job.breaks[row["function"]].items()]
        row["variants"], row["limit"] = job.of_limit[row["function"]]
    causes = job.causes.summary()
    remedies = job.recompiles.remedies({hit["function"] for hit in hits})
    return {
        "processes": job.processes,
        "stalls": sum(process["stalls"] for process in job.processes),
        "compile_seconds": round(sum(timed), 6) if timed else None,
        "tuning_seconds": round(sum(process["tuning_seconds"] for process in job.processes), 6),
        "functions": functions,
        "kernels": _slowest_first(job.kernels, "kernel", "tuned", "tuning_seconds"),
        "limit_hits": hits,
        "differing_settings": [
            {"name": name, "values": by} for name, by in sorted(job.settings.items()) if len(by) > 1
        ],
        "differing_winners": [
            {"kernel": kernel, "key": key, "configs": by}
            for (kernel, key), by in sorted(job.winners.items())
            if len(by) > 1
        ],
        "unmatched_pins": sorted(pin for pin, count in job.unmatched.items() if count == len(everyone)),
        "variables": _variables(job, hits, remedies),
        "advice": advice.for_job(causes, job.causes, remedies),
        **causes,
    }


def _hit(job: _Job, function: str, limit: str) -> dict[str, Any]:
    hits = job.hits[function, limit]
    highest = max((hit for _, hit in hits), key=lambda hit: hit["value"])
    needed = highest["value"] + 1
    generous = max(_HEADROOM * needed, job.functions.get(function, Counter())["most"])
    return {
        **{field: highest[field] for field in ("function", "limit", "value", "source", "last_failed_guard")},
        "processes": [place for place, _ in hits],
        "needed_at_least": needed,
        "suggested": 1 << (generous - 1).bit_length(),
        "set_in_code": any(not hit["source"].startswith(_FROM_NO_CODE) for _, hit in hits),
    }


def _slowest_first(table: dict[str, Counter[str]], title: str, count: str, seconds: str) -> list[dict[str, Any]]:
    rows = sorted(table.items(), key=lambda row: (-row[1][seconds], row[0]))
    return [{title: name, count: sums[count], seconds: round(sums[seconds], 6)} for name, sums in rows]


def _variables(job: _Job, hits: list[dict[str, Any]], remedies: Remedies) -> dict[str, str]:
    """Suggest variables for the next run, leaving out those that have that value already."""
    variables = {}
    if remedies.dynamic_sources:
        variables["AUTOPATCH_CONFIG"] = _with_dynamic_sources(
            job.variables["AUTOPATCH_CONFIG"], remedies.dynamic_sources
        )
    for hit in sorted(hits, key=lambda hit: hit["suggested"]):  # so the highest stays
        earlier = [int(value) for value in job.variables[variable_for(hit["limit"])] if value.isdecimal()]
        if hit["function"] not in remedies.no_limit_helps and hit["suggested"] > min(earlier, default=0):
            variables[variable_for(hit["limit"])] = str(hit["suggested"])
    if job.tunes_unwarmed:
        given = job.variables["AUTOPATCH_RECORD"]
        path = min(given, default="pins.toml")
        variables["AUTOPATCH_RECORD"] = path
        if not job.variables["AUTOPATCH_PINS"]:
            variables["AUTOPATCH_PINS"] = path
    return {name: value for name, value in variables.items() if value not in job.variables[name]}


def _with_dynamic_sources(configs: set[str], sources: list[str]) -> str:
    """Keep the other items of the job's AUTOPATCH_CONFIG."""
    others = re.sub(r"""compiler\.dynamic_sources\s*=\s*("[^"]*"|'[^']*'|[^,]*),?""", "", min(configs, default=""))
    return ",".join(filter(None, [others.strip(", \n"), f'compiler.dynamic_sources="{",".join(sources)}"']))
