"""`autopatch report --trace`: a job's events in Chrome's trace format, with a row for each process and thread."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

from autopatch.core.errors import AutopatchError
from autopatch.core.event_types import labelled

from .reader import read

_SHORTEST_WAIT = 0.01  # seconds


def write(destination: str, paths: list[str]) -> None:
    _refuse_to_replace_a_report(destination)
    reports = [read(path) for path in paths]
    starts = [event["start"] - event["waited"] for report in reports for event in report.get("events", ())]
    job_start = min(starts, default=0)
    slices = [
        piece
        for number, report in enumerate(reports, 1)  # not the pid, which two hosts can share
        for piece in _slices(number, report, job_start)
    ]
    try:
        with open(destination, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": slices, "displayTimeUnit": "ms"}, file)
    except OSError as error:
        raise AutopatchError(f"{destination} cannot be written: {error.strerror}") from None


def _refuse_to_replace_a_report(destination: str) -> None:
    """`--trace run/*.json` names the first report as the destination."""
    if not os.path.isfile(destination):
        return
    try:
        read(destination)
    except AutopatchError:
        return
    raise AutopatchError(f"--trace {destination} would replace a report. Name the file to write first")


def _slices(pid: int, report: dict[str, Any], job_start: float) -> Iterator[dict[str, Any]]:
    rank = "" if report["rank"] is None else f"rank {report['rank']}, "
    process = f"{rank}pid {report['pid']} on {report.get('host', 'an unknown host')}"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
    threads: dict[tuple[str, int], int] = {}
    for event in report.get("events", ()):
        thread = event["thread"], event["thread_id"]
        if thread not in threads:
            threads[thread] = pid * 100_000 + len(threads)
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": threads[thread], "args": {"name": thread[0]}}
        start = round((event["start"] - job_start) * 1e6)
        common = {"ph": "X", "cat": event["kind"], "pid": pid, "tid": threads[thread]}
        name = labelled(event["label"], event["name"])
        if event["waited"] >= _SHORTEST_WAIT:
            waited = round(event["waited"] * 1e6)
            yield {**common, "name": f"waiting to compile {name}", "ts": start - waited, "dur": waited}
        details = {field: event[field] for field in ("cause", "outcome", "reason")}
        yield {**common, "name": name, "ts": start, "dur": round(event["seconds"] * 1e6), "args": details}
