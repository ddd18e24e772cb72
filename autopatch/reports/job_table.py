"""A job's summary as text."""

from __future__ import annotations

import re
import shlex
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from autopatch.core.event_types import labelled
from autopatch.core.log import printable

from .advice import name_of

_MOST_ROWS = 10
_MOST_NAMES = 6


def render(job: dict[str, Any]) -> str:
    sections = (_totals, _running, _not_compiled, _limit_hits, _stalls, _causes, _times, _differences, _next_steps)
    return "\n".join(printable(line) for section in sections for line in section(job))


def _totals(job: dict[str, Any]) -> Iterator[str]:
    yield f"Processes: {len(job['processes'])}"
    yield "Compiling: " + ("not recorded" if job["compile_seconds"] is None else _spent(job, "compile_seconds"))
    yield "Tuning:    " + _spent(job, "tuning_seconds")
    marked = sum(process["ready_at"] is not None for process in job["processes"])
    meaning = "after mark_ready()" if marked else "none are counted without autopatch.mark_ready() or --ready-at"
    if 0 < marked < len(job["processes"]):
        meaning += f", in the {marked} of {len(job['processes'])} processes that called mark_ready()"
    yield f"Stalls:    {job['stalls']} ({meaning})"


def _running(job: dict[str, Any]) -> Iterator[str]:
    if job["running"]:
        yield from ("", "Still running when the report was last written:")
    for event in job["running"][:_MOST_ROWS]:
        yield f"  since {_clock(event['start'])}, on {_thread(job, event)}"
        yield _what_and_why(event)


def _not_compiled(job: dict[str, Any]) -> Iterator[str]:
    if job["not_compiled"]:
        yield from ("", "Failed, rejected or skipped compiles, and uncompiled calls:")
    for row in job["not_compiled"][: 2 * _MOST_ROWS]:
        times = f" {row['count']} times" if row["count"] > 1 else ""
        whats = {"skipped": "is skipped, and runs eagerly", "rejected": f"had a call rejected{times}"}
        whats["uncompiled"] = f"ran uncompiled{times}"
        what = whats.get(row["outcome"], f"failed{times}")
        yield f"  {labelled(row['label'], row['function'])} {what}, in {_who(job['processes'], row['processes'])}"
        yield f"    {row['reason']}"
    if len(job["not_compiled"]) > 2 * _MOST_ROWS:
        yield "  and more; --json has all"


def _limit_hits(job: dict[str, Any]) -> Iterator[str]:
    if job["limit_hits"]:
        yield from ("", "Limit hits:")
    elif not job["not_compiled"]:  # beside a failure, this would read as an all-clear
        yield from ("", "No function hit a limit.")
    for hit in job["limit_hits"]:
        yield f"  {name_of(hit)}, in {_who(job['processes'], hit['processes'])}"
        yield f"    {hit['limit']} = {hit['value']}, {hit['source']}; it needed {hit['needed_at_least']} or more"
        yield f"    Last failed guard: {' '.join(hit['last_failed_guard'].split())}"
        if hit["set_in_code"]:
            yield f"    Your code sets this limit, and so outranks the variable. Raise it there to {hit['suggested']}"


def _stalls(job: dict[str, Any]) -> Iterator[str]:
    is_marked = any(process["ready_at"] is not None for process in job["processes"])
    others = "Longest steps of the warm-up:" if is_marked else "Longest compiles and tunings:"
    for title, is_warm_up in (("Longest stalls:", False), (others, True)):
        events = [event for event in job["slowest_events"] if event["is_warm_up"] == is_warm_up]
        if events:
            yield from ("", title)
        for event in events[:5]:
            count = len(event["waiters"])
            waiters = f", and {count} more thread{'s' * (count > 1)} waited for it" if count else ""
            when = _clock(event["start"] - event["waited"])
            yield f"  {event['seconds'] + event['waited']:.1f} s at {when}, on {_thread(job, event)}{waiters}"
            yield _what_and_why(event)
            if event.get("call") and not is_warm_up:
                yield f"    called with {event['call']}"


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _thread(job: dict[str, Any], event: dict[str, Any]) -> str:
    return f"thread {event['thread']} of {_who(job['processes'], [event['process']])}"


def _what_and_why(event: dict[str, Any]) -> str:
    return f"    {event['kind']} of {labelled(event['label'], event['name'])}; cause: {_short(event['cause'])}"


def _causes(job: dict[str, Any]) -> Iterator[str]:
    if job["recompiles"]:
        yield from ("", "Recompiles, by guard:")
    for row in job["recompiles"][:_MOST_ROWS]:
        yield f"  {name_of(row)}"
        for cause in row["causes"][:3]:
            # Guards that differ only in their numbers are counted together.
            times = f"{cause['count']} like this one:" if cause["count"] > 1 else "1 x"
            yield f"    {times} {_short(cause['guard'])}"
    compiles = [(row["count"], f"{row['change']} {row['argument']}", row["kernel"]) for row in job["specializations"]]
    yield from _table("Kernel compiles, by what changed", ("times", "change", "kernel"), compiles)
    changes = [(n, name, row["kernel"]) for row in job["retunings"] for name, n in row["arguments"].items()]
    yield from _table("Tunings, by the argument that changed", ("times", "argument", "kernel"), changes)
    serial = [(row["kernel"], row["reason"]) for row in job["serial_compiles"]]
    yield from _table("Grids that compiled serially", ("kernel", "because"), serial)


def _times(job: dict[str, Any]) -> Iterator[str]:
    functions = [
        (f"{row['compile_seconds']:.1f}", row["compiles"], _of_limit(row), row["graph_breaks"], name_of(row))
        for row in job["functions"]
    ]
    yield from _table("Functions", ("seconds", "compiles", "limit used", "graph breaks", "function"), functions)
    # A break in a called function also breaks the graph of each of its callers.
    breaks = {one["where"]: one["reason"][:100] for row in job["functions"] for one in row["breaks"]}
    yield from _table("Graph breaks", ("where", "reason"), list(breaks.items()))
    kernels = [(f"{row['tuning_seconds']:.1f}", row["tuned"], row["kernel"]) for row in job["kernels"] if row["tuned"]]
    yield from _table("Kernels", ("seconds", "tunings", "kernel"), kernels)


def _of_limit(row: dict[str, Any]) -> str:
    return f"{row['variants']} of {row['limit']}" if row["variants"] else ""


def _differences(job: dict[str, Any]) -> Iterator[str]:
    settings = [
        (row["name"], value, _who(job["processes"], places))
        for row in job["differing_settings"]
        for value, places in row["values"].items()
    ]
    yield from _table("Settings that differ", ("setting", "value", "in"), settings, 4 * _MOST_ROWS)
    winners = [
        (row["kernel"], row["key"], config, _who(job["processes"], places))
        for row in job["differing_winners"]
        for config, places in row["configs"].items()
    ]
    yield from _table("Winners that differ", ("kernel", "key", "config", "in"), winners, 4 * _MOST_ROWS)
    yield from _table("Pins that no process used", ("pin",), [(pin,) for pin in job["unmatched_pins"]])


def _next_steps(job: dict[str, Any]) -> Iterator[str]:
    if job["advice"]:
        yield from ("", "What to do:")
    for about, rows in groupby(job["advice"][: 2 * _MOST_ROWS], key=lambda row: row["about"]):
        yield f"  {about}"
        yield from (f"    {row['advice']}" for row in rows)
    if job["variables"]:
        yield from ("", "Next time, set:")
        yield from (f"  {name}={_for_shell(value)}" for name, value in job["variables"].items())
    elif not (job["stalls"] or job["advice"] or job["not_compiled"] or job["limit_hits"]):
        yield from ("", "Nothing to change.")


def _for_shell(value: str) -> str:
    """A guard's source is full of single quotes, which are easier to read between double ones."""
    if "'" in value and not re.search(r"[$`!\\]", value):
        return '"' + value.replace('"', '\\"') + '"'
    return shlex.quote(value)


def _short(guard: str) -> str:
    return " ".join(guard.partition("#")[0].split())[:400]


def _spent(job: dict[str, Any], field: str) -> str:
    if len(job["processes"]) == 1:
        return f"{job[field]:.1f} s"
    most = max(process[field] or 0 for process in job["processes"])
    return f"{job[field]:.1f} s in all, at most {most:.1f} s in one process"


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[Any]], most: int = _MOST_ROWS) -> Iterator[str]:
    if rows:
        yield from ("", f"{title}:")
        cells = [heads, *(list(map(str, row)) for row in rows[:most])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
        if len(rows) > most:
            yield f"  and {len(rows) - most} more rows; --json has all"


def _who(processes: list[dict[str, Any]], places: list[int]) -> str:
    if len(places) == len(processes) > 1:
        return "every process"
    ranks = sorted({processes[place]["rank"] for place in places} - {None})
    ranked = set(ranks)
    firsts, lasts = ([rank for rank in ranks if rank + step not in ranked] for step in (-1, 1))
    names = [f"rank {a}" if a == b else f"ranks {a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    names += [f"pid {processes[place]['pid']}" for place in places if processes[place]["rank"] is None]
    more = f" and others ({len(places)} processes)" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
