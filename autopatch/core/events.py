"""What has happened in this process, for `autopatch.report()`. Holds only text and numbers, and only so many."""

from __future__ import annotations

import bisect
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from . import log, options, redact, stack, stalls
from .event_types import Event, GraphBreak, LimitHit, copy_of, is_stall
from .locks import Lock, after_fork
from .scopes import Scope

MOST_ENTRIES = 1000
_MOST_SLOWEST = 100
_MOST_OF_A_FUNCTION = 32  # the most labels, and kinds of guard, that we keep for one function
_APART = 0.25  # seconds. Work that begins sooner after `latest_start` is not worth a write of the report file
OTHERS = "(others)"
RUNNING = "the compile or tuning that is under way"  # a scope value


class Variants:
    """Why one function was compiled more than once."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.owners: set[tuple[str, int]] = set()  # each module's class and id. A freed module's id is used again
        self.guards: dict[str, tuple[str, int]] = {}  # each kind of failed guard: its latest text, and a count
        self.threads: set[int | None] = set()  # the threads that have compiled it
        self.across_threads: set[str] = set()  # kinds of guard that failed when another thread called it
        self.breaks: dict[str, str] = {}  # each graph break's reason, by its file and line
        self.of_limit = 0, 0  # how many variants count against its recompile limit, and that limit


lock = Lock()
latest: deque[Event] = deque(maxlen=MOST_ENTRIES)
slowest: list[Event] = []  # the slowest first
variants: dict[str, Variants] = {}
not_compiled: dict[tuple[str, str], dict[str, Any]] = {}  # by name and outcome
changed_arguments: dict[str, Counter[str]] = {}  # by kernel
unseen_settings: dict[str, dict[str, Any]] = {}
functions: dict[str, Counter[str]] = {}
kernels: dict[str, Counter[str]] = {}
jit_kernels: dict[str, Counter[str]] = {}
specializations: dict[str, Counter[str]] = {}  # by kernel: what changed, and of which argument
limit_hits: dict[str, LimitHit] = {}
winners: dict[tuple[str, str], str] = {}  # by kernel and key
serial: dict[str, str] = {}  # why a kernel's grid compiled one config at a time
totals: Counter[str] = Counter()
on_event: Callable[[], object] = tuple  # is called after each compile, limit hit and tuning
declined: dict[str, str] = {}  # each patch's reason
disabled: dict[str, str] = {}  # the same, for those that the user has left out
untested: set[str] = set()  # the releases, such as "torch 2.17", on which a patch stands aside
running: set[Scope] = set()
watchers: dict[int, list[Event]] = {}  # the list of each `autopatch.watch()`
latest_start = 0.0  # of a compile or tuning
ready_at: float | None = None  # a forked child keeps it
at_ready: dict[tuple[str, str], Counter[str]] = {}  # by table and name: how often each cause had occurred by then


@lock.guard
def count(table: dict[str, Counter[str]], name: str, /, **amounts: Any) -> None:
    if name not in table and len(table) >= MOST_ENTRIES:
        name = OTHERS
    table.setdefault(name, Counter()).update(amounts)
    on_event()


@lock.guard
def mark_ready() -> None:
    global ready_at
    if ready_at is None:
        ready_at = round(time.time(), 6)
        at_ready.update((("tunings", name), counts.copy()) for name, counts in changed_arguments.items())
        at_ready.update((("specializations", name), counts.copy()) for name, counts in specializations.items())
        for name, known in variants.items():
            at_ready["guards", name] = Counter({kind: count for kind, (_, count) in known.guards.items()})


def begin(scope: Scope, kind: str, name: str, cause: str, label: str = "") -> None:
    """List a compile or tuning as running, until the scope closes or loses its value RUNNING."""
    entry = {"kind": kind, "name": name, "label": label, "cause": cause, "start": round(time.time(), 6)}
    scope.values[RUNNING] = entry | {"thread": thread_name(), "thread_id": threading.get_native_id()}
    running.difference_update([other for other in running.copy() if RUNNING not in other.values])
    running.add(scope)
    _note_start()
    if log.shows_info():
        stalls.log_start(scope.values[RUNNING])
    on_event()


def _note_start() -> None:
    global latest_start
    if time.monotonic() - latest_start > _APART:
        latest_start = time.monotonic()


def end(scope: Scope, outcome: str, reason: str = "") -> None:
    """Note the end of what has begun in this scope, unless that is noted already."""
    if (entry := scope.values.get(RUNNING)) is not None:
        seconds = max(0.0, time.time() - entry["start"])
        add(entry["kind"], entry["name"], seconds, entry["cause"], outcome, reason=reason, label=entry["label"])
        scope.values.pop(RUNNING, None)


def under_way() -> list[dict[str, Any]]:
    return [entry.copy() for scope in running.copy() if (entry := scope.values.get(RUNNING))]


def outcome_of(error: BaseException) -> tuple[str, str]:
    """Return the outcome and reason of work that an error has ended. A timeout often comes as a SystemExit."""
    if not isinstance(error, Exception):
        return "interrupted", type(error).__name__
    return "failed", f"{type(error).__name__}: {error}"


def new(kind: str, name: str, cause: str, outcome: str, seconds: float = 0.0, **details: Any) -> Event:
    """Describe work that has just ended on this thread. The details are further fields of the event."""
    return {
        "kind": kind,
        "name": name,
        "label": details.get("label", ""),
        "start": round(time.time() - seconds, 6),
        "seconds": round(seconds, 6),
        "waited": round(details.get("waited", 0.0), 6),
        "thread": thread_name(),
        "thread_id": threading.get_native_id(),
        "cause": cause,
        "outcome": outcome,
        "reason": gist(details.get("reason", "")),
        "after_ready": ready_at is not None,
        "where": stack.users_line(),
        "call": details.get("call", ""),
        "with_grad": details.get("with_grad", False),
        "part_of": details.get("part_of", ""),
        "guards": tuple(details.get("guards", ())),
        "sizes": tuple(details.get("sizes", ())),
        "breaks": tuple(details.get("breaks", ())),
    }


def add(kind: str, name: str, seconds: float, cause: str, outcome: str, **details: Any) -> None:
    """Note a compile or tuning that has just ended."""
    event = new(kind, name, cause, outcome, seconds, **details)
    _keep(event)
    show_to_watchers(event)
    if outcome in ("failed", "skipped", "rejected"):
        note_not_compiled(name, event["label"], outcome, event["reason"])
    if event["breaks"]:
        _note_breaks(name, event["breaks"])
    options.warn_of_late_variables()
    if event["after_ready"] or log.shows_info():
        stalls.log_end(copy_of(event))
    on_event()


@lock.guard
def _keep(event: Event) -> None:
    latest.append(event)
    bisect.insort(slowest, event, key=lambda other: -other["seconds"] - other["waited"])
    del slowest[_MOST_SLOWEST:]
    totals["stalls"] += is_stall(event)


@contextmanager
def watching() -> Iterator[list[Event]]:
    watched: list[Event] = []
    try:
        watchers[id(watched)] = watched
        yield watched
    finally:
        watchers.pop(id(watched), None)


def show_to_watchers(event: Event) -> None:
    for watched in list(watchers.values()):
        watched.append(copy_of(event))


@lock.guard
def take_back_uncompiled(name: str, event: Event | None) -> None:
    if row := not_compiled.get((name, "uncompiled")):
        row["count"] -= 1
        if not row["count"]:
            del not_compiled[name, "uncompiled"]
    for watched in list(watchers.values()):
        if event is not None and copy_of(event) in watched:
            watched.remove(copy_of(event))


def gist(text: str) -> str:
    """Shorten one of torch's messages to its first paragraph, without the hints and stacks that follow."""
    paragraph = re.split(r"\n\s*\n|\n\s*Hint:", text.strip(), maxsplit=1)[0]
    return " ".join(redact.in_message(paragraph).split())[:400]


@lock.guard
def note_variant(function: str, label: str, owner: int, cause: str, of_limit: tuple[int, int]) -> None:
    if function not in variants and len(variants) >= MOST_ENTRIES:
        return
    known = variants.setdefault(function, Variants())
    if label and label not in known.labels and len(known.labels) < _MOST_OF_A_FUNCTION:
        known.labels.append(label)
    if owner and len(known.owners) < MOST_ENTRIES:
        known.owners.add((label, owner))
    kind = kind_of_guard(cause)
    if cause != "first call" and (kind in known.guards or len(known.guards) < _MOST_OF_A_FUNCTION):
        known.guards[kind] = cause, known.guards.get(kind, ("", 0))[1] + 1
        # If this process has no earlier compile of it, assume that its parent compiled it on the main thread.
        if (known.threads or {threading.main_thread().ident}) != {threading.get_ident()}:
            known.across_threads.add(kind)
    if len(known.threads) < _MOST_OF_A_FUNCTION:
        known.threads.add(threading.get_ident())
    known.of_limit = max(known.of_limit, of_limit)


@lock.guard
def _note_breaks(function: str, breaks: Sequence[GraphBreak]) -> None:
    count(functions, function, graph_breaks=len(breaks))
    for found in breaks:
        if function in variants and len(variants[function].breaks) < _MOST_OF_A_FUNCTION:
            variants[function].breaks[found["where"]] = found["reason"]


def kind_of_guard(guard: str) -> str:
    """Drop a guard's comment and numbers. A size of 1 stays, since torch compiles that size separately."""
    return re.sub(r"(expected 1,|actual 1\b)|\d+", lambda match: match[1] or "N", guard.partition("#")[0])


@lock.guard
def note_not_compiled(name: str, label: str, outcome: str, reason: str) -> None:
    if (name, outcome) in not_compiled or len(not_compiled) < MOST_ENTRIES:
        times = not_compiled.get((name, outcome), {"count": 0})["count"] + 1
        entry = {"function": name, "label": label, "outcome": outcome, "reason": reason, "count": times}
        not_compiled[name, outcome] = entry
    on_event()


@lock.guard
def note_compile_time(function: str, seconds: Any) -> None:
    totals["compile_seconds"] += seconds
    if function in functions:  # or else dynamo has only skipped a frame
        functions[function]["compile_seconds"] += seconds
    on_event()


def note_serial(kernel: str, reason: str) -> None:
    if len(serial) < MOST_ENTRIES:
        serial[kernel] = reason


@lock.guard
def note_winner(kernel: str, key: str, config: dict[str, Any]) -> None:
    if len(winners) < MOST_ENTRIES or (kernel, key) in winners:
        winners[kernel, key] = ", ".join(f"{name}={value}" for name, value in config.items() if value != "None")
    on_event()


def thread_name() -> str:
    # current_thread() would register a C++ thread with `threading` for good.
    ident = threading.get_ident()
    thread = threading._active.get(ident)  # type: ignore[attr-defined]
    return str(ident) if thread is None else str(thread.name)


def function_name(code: Any) -> str:
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _forget() -> None:
    for table in (functions, kernels, limit_hits, winners, serial, totals, jit_kernels, specializations):
        table.clear()
    for history in (latest, slowest, variants, not_compiled, changed_arguments, unseen_settings, running, at_ready):
        history.clear()


after_fork(_forget)  # a child reports its own work
