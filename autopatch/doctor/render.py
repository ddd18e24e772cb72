"""The doctor's findings as text for 80 columns."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

WIDTH = 80
_COLOURS = {"pass": 32, "applied": 32, "active": 32, "fail": 31, "declined": 31, "inactive": 31, "disabled": 33}


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _painter(colour: bool) -> Callable[..., str]:
    def paint(word: str, width: int = 0) -> str:
        padding = " " * (width - len(word))
        return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m{padding}" if colour and word in _COLOURS else word + padding

    return paint


def installation(findings: dict[str, Any], *, colour: bool) -> str:
    sections = [
        ["The installation is in order." if findings["ok"] else "The installation has a problem."],
        _listing("Problems", findings["problems"]),
        _listing("Warnings", findings["warnings"]),
        _setup(findings, _painter(colour)),
        _patches(findings["patches"], _painter(colour)),
    ]
    return _join(sections)


def probes(findings: dict[str, Any], problems_shown: int, *, colour: bool) -> str:
    verdict = "autopatch works, but see the warnings." if findings["warnings"] else "All is well."
    sections = [
        _probes(findings["probes"], _painter(colour)),
        _listing("Problems", findings["problems"][problems_shown:]),
        [verdict if findings["ok"] else "There is a problem. See above for what to do."],
    ]
    return _join(sections)


def _join(sections: Sequence[Iterable[str]]) -> str:
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _listing(heading: str, texts: list[str]) -> Iterator[str]:
    if texts:
        yield f"{heading}:"
    for text in texts:
        yield from _wrap(text, "  - ", "    ")


def _setup(findings: dict[str, Any], paint: Callable[..., str]) -> Iterator[str]:
    versions = ", ".join(f"{name} {version or 'not installed'}" for name, version in findings["versions"].items())
    yield from _wrap(versions, "", "")
    yield "Hook: " + paint("active" if findings["hook"]["active"] else "inactive")
    yield from _wrap(findings["hook"]["interpreter"])
    yield "Options:" if findings["options"] else "Options: all at their defaults"
    for name, value in findings["options"].items():
        yield from _wrap(f"{name}={value}")


def _patches(patches: list[dict[str, str]], paint: Callable[..., str]) -> Iterator[str]:
    """List the patches by state. A reason is shown only where a patch is needed and does not work."""
    yield "Patches:"
    for state in ("declined", "bypassed", "disabled", "applied", "waiting", "not needed"):
        by_reason = defaultdict(list)
        for patch in patches:
            if patch["state"] == state:
                reason = patch["reason"] if state in ("declined", "bypassed", "disabled") else ""
                by_reason[reason].append(patch["name"])
        for reason, names in by_reason.items():
            indent = " " * 14
            first, *rest = _wrap(", ".join(names) + (f" ({reason})" if reason else ""), indent, indent)
            yield f"  {paint(state, 12)}{first.strip()}"
            yield from rest


def _probes(probes: list[dict[str, str]], paint: Callable[..., str]) -> Iterator[str]:
    yield "Probes. One that fails only with autopatch off shows a fault that it fixes."
    yield f"{'':<54}{'off':<8}on"
    for probe in probes:
        yield f"  {probe['title']:<52}{paint(probe['off'], 8)}{paint(probe['on'])}"
    if any(probe["on"] == "skip" for probe in probes):
        yield "  A skipped probe needs a GPU, Triton, or a patch that you have left out."


def _wrap(text: str, first: str = "  ", rest: str = "  ") -> list[str]:
    return textwrap.wrap(text, WIDTH - 1, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
