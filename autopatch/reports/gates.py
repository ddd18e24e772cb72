"""`autopatch report --fail-on`: what each gate counts, and when it cannot judge."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

NOUNS = {"stall": "stall", "limit": "limit hit", "failure": "failure", "uncompiled": "uncompiled call"}
_TUNING_PATCHES = ("autotune-lock", "autotune-choice", "parallel-compile", "quick-timing")  # any of them records


def why_not_recorded(report: Mapping[str, Any], *, kernels_too: bool = True) -> str:
    """Return why a process has not recorded all of its compiles, or an empty string if it has."""
    patches = {patch["name"]: patch for patch in report.get("patches", ())}
    needed = ["limit-report"]
    if kernels_too and "triton" in report.get("libraries", ()):
        needed.append("jit-report")
        if not any(patches.get(name, {}).get("state") == "applied" for name in _TUNING_PATCHES):
            needed.append(_TUNING_PATCHES[0])
    for name in needed:
        if patches.get(name, {}).get("state") in ("disabled", "declined"):
            return "the patch {name} was {state}: {reason}".format(**patches[name])
    return f"recording stopped, because {error}" if (error := report.get("stopped_recording")) else ""


class Evidence:
    """What the gates must know of a job, besides its counts. Takes one report at a time."""

    def __init__(self, gates: list[str]) -> None:
        self.gates = gates
        self._refusals: list[str] = []
        self._unmarked: dict[tuple[Any, Any], str] = {}  # each file, by its host and pid
        self._parents_of_marked: set[tuple[Any, Any]] = set()
        self._has_compiled = False

    def add(self, path: str, report: dict[str, Any]) -> None:
        if reason := why_not_recorded(report, kernels_too=bool({"stall", "failure"} & set(self.gates))):
            self._refusals.append(f"--fail-on cannot judge {path}, because {reason}")
        elif "uncompiled" in self.gates and "stopped_recording" not in report:
            self._refusals.append(f"--fail-on uncompiled cannot judge {path}: autopatch counts such calls from 0.3")
        if report.get("ready_at") is not None:
            self._parents_of_marked.add((report.get("host"), report.get("parent_pid")))
        elif any(map(report.get, ("functions", "kernels", "events", "running"))):
            self._unmarked[report.get("host"), report["pid"]] = path
        self._has_compiled |= _has_compiled(report)

    def refusals(self, job: dict[str, Any]) -> Iterator[str]:
        """Yield a line for each reason why the gates cannot judge the job."""
        yield from self._refusals
        # A parent may only warm up, and leave the mark to the processes that it forks.
        unmarked = [path for process, path in self._unmarked.items() if process not in self._parents_of_marked]
        if "stall" in self.gates and (unmarked or not self._parents_of_marked):
            yield (
                f"--fail-on stall cannot tell a stall from the warm-up in {unmarked[0] if unmarked else 'this job'}. "
                "Call autopatch.mark_ready() after the warm-up, or give --ready-at UNIX_TIME"
            )
        if not self._has_compiled and not any(self.failures(job)):
            yield (
                "--fail-on cannot pass a job in which nothing ran compiled. Check that it got traffic, and look for "
                "TORCH_COMPILE_DISABLE, TORCHDYNAMO_DISABLE or an early set_stance"
            )

    def failures(self, job: dict[str, Any]) -> Iterator[str]:
        """Yield a line for each gate that the job does not pass."""

        def calls(*outcomes: str) -> int:
            return sum(row["count"] for row in job["not_compiled"] if row["outcome"] in outcomes)

        counts = {
            "stall": job["stalls"],
            "limit": len(job["limit_hits"]),
            "failure": calls("failed", "rejected"),
            "uncompiled": calls("uncompiled"),
        }
        for gate in self.gates:
            if counts[gate]:
                yield f"--fail-on {gate}: the job had {counts[gate]} {NOUNS[gate]}{'s' * (counts[gate] > 1)}"


def _has_compiled(report: dict[str, Any]) -> bool:
    """A function's `compiles` also count the attempts that ended with no code."""
    if "events" not in report:
        return any(function["compiles"] for function in report["functions"]) or bool(report["kernels"])
    has_code = any(event["outcome"] == "compiled" for event in report["events"])
    return has_code or bool(report["kernels"] or report.get("jit_kernels"))
