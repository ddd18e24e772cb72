"""`autopatch report --fail-on`: whether a job had a stall, a limit hit or a failure."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autopatch.core.errors import AutopatchError

NAMES = ("stall", "limit", "failure")


def stalls_in(report: dict[str, Any]) -> int:
    """Count the work after `mark_ready()`. In a process that never called it, count recompiles and second tunings."""
    if "stalls" in report:
        is_marked = report.get("ready_at") is not None
        unfinished = [entry for entry in report.get("running", ()) if is_marked or entry["cause"] != "first call"]
        return int(report["stalls"]) + len(unfinished)
    # A file of autopatch 0.1 has no mark and no such count.
    recompiles = sum(max(0, function["compiles"] - 1) for function in report["functions"])
    retunings = sum(max(0, kernel["tuned"] - 1) for kernel in report["kernels"] if "inductor:" not in kernel["kernel"])
    return int(recompiles + retunings)


def require_compiles(path: str, report: dict[str, Any]) -> None:
    """A gate must not pass just because nothing has recorded the compiles."""
    for patch in report.get("patches", ()):
        if patch["name"] == "limit-report" and patch["state"] in ("disabled", "declined"):
            raise AutopatchError(
                f"--fail-on cannot judge {path}, because that process did not record its compiles. "
                f"The patch limit-report was {patch['state']}: {patch['reason']}"
            )


def failed(job: dict[str, Any], gates: list[str]) -> Iterator[str]:
    """A line for each gate that the job does not pass."""
    counts = {
        "stall": job["stalls"],
        "limit": len(job["limit_hits"]),
        "failure": sum(row["count"] for row in job["not_compiled"] if row["outcome"] != "skipped"),
    }
    nouns = {"stall": "stall", "limit": "limit hit", "failure": "failure"}
    for gate in gates:
        if counts[gate]:
            yield f"--fail-on {gate}: the job had {counts[gate]} {nouns[gate]}{'s' * (counts[gate] > 1)}"
