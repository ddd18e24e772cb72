"""`autopatch.report()`: what happened in this process, as JSON-ready data."""

from __future__ import annotations

import multiprocessing
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from autopatch.core import events, log, options, ranks, recording, versions
from autopatch.core.about import __version__
from autopatch.core.event_types import Event, LimitHit, Scalar, copy_of, scalar
from autopatch.patches.config.explain import changed_settings
from autopatch.patches.config.notes import private_assignments
from autopatch.pins import in_force


class PatchReport(TypedDict):
    name: str
    state: str
    reason: str


class SettingReport(TypedDict):
    name: str
    value: Scalar
    rule: str
    origin: str


class FunctionReport(TypedDict):
    function: str
    compiles: int
    duplicates_avoided: int
    limit_hits: int
    graph_breaks: int
    labels: list[str]
    modules: int
    causes: list[dict[str, Any]]
    breaks: list[dict[str, str]]
    variants: int
    limit: int
    compile_seconds: float


class KernelReport(TypedDict):
    """Each count is a number of keys."""

    kernel: str
    tuned: int
    pinned: int
    adopted: int
    first: int
    tuning_seconds: float
    changed_arguments: dict[str, int]
    changed_after_ready: dict[str, int]


class JitKernelReport(TypedDict):
    kernel: str
    compiles: int
    from_disk: int
    compile_seconds: float
    causes: list[dict[str, Any]]


class WinnerReport(TypedDict):
    kernel: str
    key: str
    config: str


class SerialReport(TypedDict):
    kernel: str
    reason: str


class Report(TypedDict):
    version: str
    host: str
    pid: int
    parent_pid: int
    rank: int | None
    ready_at: float | None
    stalls: int
    stopped_recording: str
    libraries: dict[str, str]
    compile_seconds: float
    patches: list[PatchReport]
    settings: list[SettingReport]
    functions: list[FunctionReport]
    limit_hits: list[LimitHit]
    kernels: list[KernelReport]
    jit_kernels: list[JitKernelReport]
    winners: list[WinnerReport]
    serial_compiles: list[SerialReport]
    unmatched_pins: list[str]
    events: list[Event]
    running: list[dict[str, Any]]
    not_compiled: list[dict[str, Any]]
    unseen_settings: list[dict[str, Any]]
    variables: dict[str, str]
    late_variables: dict[str, str]


def build(patches: Sequence[tuple[str, str, str]]) -> Report:
    functions, kernels, jit_kernels, winners, kept, not_compiled = _copy_tables()
    return Report(
        version=__version__,
        host=socket.gethostname(),
        pid=os.getpid(),
        parent_pid=getattr(multiprocessing.parent_process(), "pid", None) or os.getppid(),
        rank=ranks.rank(),
        ready_at=events.ready_at,
        stalls=events.totals["stalls"],
        stopped_recording=recording.stopped_by,
        libraries={name: version for name in versions.TESTED if (version := versions.loaded(name))},
        compile_seconds=round(float(events.totals["compile_seconds"]), 6),
        patches=[PatchReport(name=name, state=state, reason=reason) for name, state, reason in patches],
        settings=[] if versions.is_too_old("torch") else _settings(),
        functions=functions,
        limit_hits=[hit.copy() for hit in list(events.limit_hits.values())],
        kernels=kernels,
        jit_kernels=jit_kernels,
        winners=winners,
        serial_compiles=[SerialReport(kernel=kernel, reason=reason) for kernel, reason in events.serial.copy().items()],
        unmatched_pins=[str(pin) for pin in in_force.unmatched()[: events.MOST_ENTRIES]],
        events=sorted(kept, key=lambda event: event["start"]),
        running=sorted(events.under_way(), key=lambda entry: entry["start"]),
        not_compiled=not_compiled,
        unseen_settings=[entry.copy() for entry in events.unseen_settings.copy().values()],
        variables=options.as_read.copy(),
        late_variables=options.changed_variables(),
    )


@events.lock.guard
def _copy_tables() -> tuple[list[Any], ...]:
    functions = [_function(name, counts) for name, counts in events.functions.items()]
    kernels = [_kernel(name, counts) for name, counts in events.kernels.items()]
    jit_kernels = [_jit_kernel(name, counts) for name, counts in events.jit_kernels.items()]
    winners = [WinnerReport(kernel=kernel, key=key, config=won) for (kernel, key), won in events.winners.items()]
    kept = {id(event): copy_of(event) for event in (*events.slowest, *events.latest)}
    not_compiled = [entry.copy() for entry in events.not_compiled.values()]
    return functions, kernels, jit_kernels, winners, list(kept.values()), not_compiled


def _settings() -> list[SettingReport]:
    seen = [
        SettingReport(name=found.name, value=scalar(found.value), rule=found.rule, origin=found.origin)
        for found in changed_settings()
    ]
    listed = {(setting["name"], setting["origin"]) for setting in seen}
    elsewhere = [
        SettingReport(name=made.name, value=made.value, rule="other thread", origin=made.origin)
        for made in private_assignments()
        if (made.name, made.origin) not in listed
    ]
    return sorted(seen + elsewhere, key=lambda setting: setting["name"])


def _function(name: str, counts: Counter[str]) -> FunctionReport:
    variants = events.variants.get(name) or events.Variants()
    late = _since_ready("guards", name, Counter({kind: count for kind, (_, count) in variants.guards.items()}))
    causes = [
        {"guard": guard, "count": count, "after_ready": late[kind], "across_threads": kind in variants.across_threads}
        for kind, (guard, count) in variants.guards.items()
    ]
    return FunctionReport(
        function=name,
        compiles=counts["compiles"],
        duplicates_avoided=counts["duplicates_avoided"],
        limit_hits=counts["limit_hits"],
        graph_breaks=counts["graph_breaks"],
        labels=list(variants.labels),
        modules=len(variants.owners),
        causes=causes,
        breaks=[{"where": place, "reason": reason} for place, reason in variants.breaks.items()],
        variants=variants.of_limit[0],
        limit=variants.of_limit[1],
        compile_seconds=round(float(counts["compile_seconds"]), 6),
    )


def _kernel(name: str, counts: Counter[str]) -> KernelReport:
    changed = events.changed_arguments.get(name, Counter())
    return KernelReport(
        kernel=name,
        tuned=counts["tuned"],
        pinned=counts["pinned"],
        adopted=counts["adopted"],
        first=counts["first"],
        tuning_seconds=round(float(counts["tuning_seconds"]), 6),
        changed_arguments=dict(changed),
        changed_after_ready=dict(_since_ready("tunings", name, changed)),
    )


def _jit_kernel(name: str, counts: Counter[str]) -> JitKernelReport:
    changes = events.specializations.get(name, Counter())
    late = _since_ready("specializations", name, changes)
    causes = [
        {"change": key.partition(" ")[0], "argument": key.partition(" ")[2], "count": count, "after_ready": late[key]}
        for key, count in changes.items()
    ]
    seconds = round(float(counts["compile_seconds"]), 6)
    return JitKernelReport(
        kernel=name, compiles=counts["compiles"], from_disk=counts["from_disk"], compile_seconds=seconds, causes=causes
    )


def _since_ready(table: str, name: str, counts: Counter[str]) -> Counter[str]:
    return Counter() if events.ready_at is None else counts - events.at_ready.get((table, name), Counter())


def summary(report: Report) -> str:
    states = Counter(patch["state"] for patch in report["patches"])
    rank = "" if report["rank"] is None else f", rank {report['rank']}"
    lines = [
        "patches: " + ", ".join(f"{count} {state}" for state, count in states.items()),
        *("{state}: {name}: {reason}".format(**p) for p in report["patches"] if p["state"] in ("declined", "bypassed")),
        *("setting: {name} = {value!r} ({rule}: {origin})".format(**setting) for setting in report["settings"]),
        *(line for function in report["functions"] for line in _function_lines(function)),
        *("{outcome}: {function}: {reason}".format(**entry) for entry in report["not_compiled"]),
        *("limit hit: {function}: {limit} = {value}, {source}".format(**hit) for hit in report["limit_hits"]),
        *(
            "kernel: {kernel}: {tuned} tuned in {tuning_seconds:.2f} s, {pinned} pinned, {adopted} adopted, "
            "{first} took the first config".format(**kernel)
            for kernel in report["kernels"]
        ),
        *("kernel: {kernel}: {compiles} compiles, {from_disk} from disk".format(**k) for k in report["jit_kernels"]),
        *(
            "  {count} x {change} of {argument}, in {kernel}".format(**cause, kernel=kernel["kernel"])
            for kernel in report["jit_kernels"]
            for cause in kernel["causes"]
        ),
        *(
            f"  {count} x a new {argument}, in {kernel['kernel']}"
            for kernel in report["kernels"]
            for argument, count in kernel["changed_arguments"].items()
        ),
        *([f"recording stopped: {report['stopped_recording']}"] if report["stopped_recording"] else []),
        *([f"stalls: {report['stalls']}"] if report["stalls"] else []),
        *("compiled serially: {kernel}: {reason}".format(**entry) for entry in report["serial_compiles"]),
        *(f"pin never matched: {pin}" for pin in report["unmatched_pins"]),
    ]
    return "\n  ".join([f"autopatch report (pid {report['pid']}{rank})", *map(log.printable, lines)])


def _function_lines(function: FunctionReport) -> Iterator[str]:
    yield "function: {function}: {compiles} compiles, {duplicates_avoided} duplicates avoided".format(**function)
    for cause in function["causes"]:
        yield f"  {cause['count']} x {' '.join(cause['guard'].split())}"


def is_idle(report: Mapping[str, Any]) -> bool:
    return not any(
        report.get(field)
        for field in ("functions", "kernels", "events", "running", "not_compiled", "stopped_recording")
    )
