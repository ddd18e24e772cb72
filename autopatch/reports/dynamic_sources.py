"""Writes the value of `compiler.dynamic_sources`. Each of its items is a guard's source, or a regular expression."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from autopatch.core.redact import HIDDEN

_FEWEST_TO_MERGE = 3  # sources that differ only in an index, as those of a model's layers do


def in_force(report: dict[str, Any]) -> list[str]:
    """Return the items that the process had, from a variable or from its code."""
    values = [setting["value"] for setting in report["settings"] if setting["name"] == "compiler.dynamic_sources"]
    return [item for value in values for item in str(value).replace(" ", "").split(",") if item]


def can_add(source: str, items: list[str]) -> bool:
    """torch splits the value at commas and drops its spaces, so not every source can be named."""
    source = source.replace(HIDDEN, "'key'")
    for item in items:
        with suppress(re.error):
            if item == source or re.match(item, source):
                return False
    return not re.search(r'[, "]', source)


def patterns(sources: list[str]) -> list[str]:
    by_pattern: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for source in sources:
        by_pattern[re.sub(r"(?<=[\['])\d+", r"\\d+", _escape(source))][source] = None
    found = []
    for pattern, alike in by_pattern.items():
        if len(alike) >= _FEWEST_TO_MERGE:
            found.append(pattern)
        else:
            found += [source if _is_safe_as_it_is(source) else _escape(source) for source in alike]
    return found


def _escape(source: str) -> str:
    """A report does not have a dict's keys, so the pattern fits any key."""
    return re.escape(source).replace(re.escape(HIDDEN), "'[^']*'") + "$"


def _is_safe_as_it_is(source: str) -> bool:
    """torch also tries the item as a regular expression, and raises if it is none."""
    return bool(re.fullmatch(r"[LG]\['\w+'\](\.\w+|\[\d+\]|\['\w+'\])*", source))
