"""A job's summary as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

_MOST_ROWS = 10
_MOST_NAMES = 6


def render(job: dict[str, Any]) -> str:
    processes = job["processes"]
    compiling = "not recorded" if job["compile_seconds"] is None else _spent(job, "compile_seconds")
    lines = [
        f"Processes: {len(processes)}",
        f"Compiling: {compiling}",
        f"Tuning:    {_spent(job, 'tuning_seconds')}",
        "",
        "Limit hits:" if job["limit_hits"] else "No function hit a limit.",
    ]
    for hit in job["limit_hits"]:
        lines += [
            f"  {hit['function']}, in {_who(processes, hit['processes'])}",
            f"    {hit['limit']} = {hit['value']}, {hit['source']}; it needed {hit['needed_at_least']} or more",
            f"    Last failed guard: {' '.join(hit['last_failed_guard'].split())}",
        ]
        if hit["set_in_code"]:
            lines.append(f"    Code sets this limit and outranks the variable: make it {hit['suggested']}, or drop it")
    functions = [(f"{row['compile_seconds']:.1f}", row["compiles"], row["function"]) for row in job["functions"]]
    lines += _table("Functions", ("seconds", "compiles", "function"), functions)
    kernels = [(f"{row['tuning_seconds']:.1f}", row["tuned"], row["kernel"]) for row in job["kernels"] if row["tuned"]]
    lines += _table("Kernels", ("seconds", "tunings", "kernel"), kernels)
    settings = [
        (row["name"], value, _who(processes, places))
        for row in job["differing_settings"]
        for value, places in row["values"].items()
    ]
    lines += _table("Settings that differ", ("setting", "value", "in"), settings, 4 * _MOST_ROWS)
    winners = [
        (row["kernel"], row["key"], config, _who(processes, places))
        for row in job["differing_winners"]
        for config, places in row["configs"].items()
    ]
    lines += _table("Winners that differ", ("kernel", "key", "config", "in"), winners, 4 * _MOST_ROWS)
    lines += _table("Pins that no process used", ("pin",), [(pin,) for pin in job["unmatched_pins"]])
    lines += ["", "Next time, set:" if job["variables"] else "No variable to set next time."]
    lines += (f"  {name}={value}" for name, value in job["variables"].items())
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _spent(job: dict[str, Any], field: str) -> str:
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
