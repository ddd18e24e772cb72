"""The doctor's findings as text for 80 columns."""

from __future__ import annotations

import os
import textwrap
from typing import Any, TextIO

WIDTH = 80
_COLOURS = {"pass": 32, "applied": 32, "active": 32, "fail": 31, "declined": 31, "inactive": 31, "disabled": 33}


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render(findings: dict[str, Any], *, colour: bool) -> str:
    def paint(word: str, width: int = 0) -> str:
        padding = " " * (width - len(word))
        return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m{padding}" if colour and word in _COLOURS else word + padding

    versions = ", ".join(f"{name} {version or 'not installed'}" for name, version in findings["versions"].items())
    lines = [*_wrap(versions, "", ""), "", "Hook: " + paint("active" if findings["hook"]["active"] else "inactive")]
    lines += _wrap(findings["hook"]["interpreter"])
    lines += ["", "Options:" if findings["options"] else "Options: all at their defaults"]
    for name, value in findings["options"].items():
        lines += _wrap(f"{name}={value}")
    lines += ["", "Patches:"]
    for patch in findings["patches"]:
        reason = _wrap(patch["reason"], " " * 36, " " * 36) or [""]
        lines += [f"  {patch['name']:<23}{paint(patch['state'], 11)}{reason[0].strip()}", *reason[1:]]
    lines += ["", f"{'Probes:':<54}{'off':<8}on"]
    lines += (f"  {probe['title']:<52}{paint(probe['off'], 8)}{paint(probe['on'])}" for probe in findings["probes"])
    for heading in ("warnings", "problems"):
        if findings[heading]:
            lines += ["", f"{heading.capitalize()}:"]
            for text in findings[heading]:
                lines += _wrap(text, "  - ", "    ")
    return "\n".join([*lines, "", "All is well." if findings["ok"] else "Something needs mending; see above."])


def _wrap(text: str, first: str = "  ", rest: str = "  ") -> list[str]:
    return textwrap.wrap(text, WIDTH - 1, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
