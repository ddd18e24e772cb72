"""Reads one process's report file, of this or any earlier autopatch."""

from __future__ import annotations

import json
from typing import Any

from autopatch import AutopatchError

_LARGEST_FILE = 64 * 1024 * 1024
_NUMBER = (int, float)
_SCALAR = (bool, int, float, str, type(None))
# What we read of a report. A list holds the shape of its items.
_SHAPE: dict[str, Any] = {
    "version": str,
    "pid": int,
    "rank": (int, type(None)),
    "host": str,
    "compile_seconds": _NUMBER,
    "settings": [{"name": str, "value": _SCALAR}],
    "functions": [{"function": str, "compiles": int, "limit_hits": int, "compile_seconds": _NUMBER}],
    "limit_hits": [{"function": str, "limit": str, "value": int, "source": str, "last_failed_guard": str}],
    "kernels": [{"kernel": str, "tuned": int, "tuning_seconds": _NUMBER}],
    "winners": [{"kernel": str, "key": str, "config": str}],
    "unmatched_pins": [str],
}
_ADDED_LATER = ("host", "compile_seconds", "winners")


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            report: dict[str, Any] = json.loads(file.read(_LARGEST_FILE))
        _check(report, _SHAPE, "it")
    except OSError as error:
        raise AutopatchError(f"{path} cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AutopatchError(f"{path} is not a report from AUTOPATCH_REPORT=FILE: it is not JSON ({error})") from None
    except ValueError as error:
        raise AutopatchError(f"{path} is not a report from AUTOPATCH_REPORT=FILE: {error}") from None
    return report


def _check(value: Any, shape: Any, where: str) -> None:
    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise ValueError(f"{where} cannot be {json.dumps(value)[:40]}")
    if isinstance(shape, list):
        for item in value:
            _check(item, shape[0], f"an entry of {where}")
    elif isinstance(shape, dict):
        for name, part in shape.items():
            if name not in value:
                if name not in _ADDED_LATER:
                    raise ValueError(f"{where} has no {name!r}")
            elif type(value[name]) is not part:
                _check(value[name], part, repr(name))
