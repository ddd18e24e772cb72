"""Reads one process's report file, of this or any earlier autopatch."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from autopatch.core.errors import AutopatchError

_LARGEST_FILE = 64 * 1024 * 1024


class _Number(NamedTuple):
    """A number and its bounds. We cannot have measured a value beyond them, so we give no advice from it."""

    types: tuple[type, ...]
    least: float
    most: float


class _OneOf(frozenset[str]):
    pass


class _ByName(NamedTuple):
    shape: Any


_COUNT = _Number((int,), 0, 2**32)
_SECONDS = _Number((int, float), 0, 1e11)  # also since 1970
_SCALAR = (bool, int, float, str, type(None))
_TEXTS = ("kind", "name", "label", "thread", "cause", "outcome", "reason")
# What we read of a report. A list holds the shape of its items. A name with "?" is absent from earlier versions' files.
_SHAPE: dict[str, Any] = {
    "version": str,
    "pid": _COUNT,
    "rank": _Number((int, type(None)), 0, 2**32),
    "host?": str,
    "ready_at?": _Number((int, float, type(None)), 0, 1e11),
    "stalls?": _COUNT,
    "parent_pid?": _COUNT,
    "stopped_recording?": str,
    "libraries?": _ByName(str),
    "compile_seconds?": _SECONDS,
    "patches?": [{"name": str, "state": str, "reason": str}],
    "settings": [{"name": str, "value": _SCALAR}],
    "functions": [
        {
            "function": str,
            "compiles": _COUNT,
            "limit_hits": _COUNT,
            "compile_seconds?": _SECONDS,
            "graph_breaks?": _COUNT,
            "labels?": [str],
            "modules?": _COUNT,
            "causes?": [{"guard": str, "count": _COUNT, "after_ready?": _COUNT, "across_threads?": bool}],
            "breaks?": [{"where": str, "reason": str}],
            "variants?": _COUNT,
            "limit?": _Number((int,), -(2**64), 2**64),
        }
    ],
    "limit_hits": [
        {
            "function": str,
            "limit": _OneOf(("recompile_limit", "accumulated_recompile_limit")),
            "value": _Number((int,), -(2**32), 2**32),
            "source": str,
            "last_failed_guard": str,
        }
    ],
    "kernels": [
        {
            "kernel": str,
            "tuned": _COUNT,
            "tuning_seconds": _SECONDS,
            "changed_arguments?": _ByName(_COUNT),
            "changed_after_ready?": _ByName(_COUNT),
        }
    ],
    "jit_kernels?": [
        {
            "kernel": str,
            "compiles": _COUNT,
            "compile_seconds": _SECONDS,
            "causes": [{"change": str, "argument": str, "count": _COUNT, "after_ready": _COUNT}],
        }
    ],
    "winners?": [{"kernel": str, "key": str, "config": str}],
    "serial_compiles?": [{"kernel": str, "reason": str}],
    "unmatched_pins": [str],
    "events?": [
        dict.fromkeys(_TEXTS, str)
        | dict.fromkeys(("start", "seconds", "waited"), _SECONDS)
        | {"thread_id": _COUNT, "after_ready?": bool, "call?": str, "with_grad?": bool, "part_of?": str}
        | {name: [{"kind": str, "source": str, "guard": str}] for name in ("guards?", "sizes?")}
    ],
    "running?": [dict.fromkeys(("kind", "name", "label", "thread", "cause"), str) | {"start": _SECONDS}],
    "not_compiled?": [
        {
            "function": str,
            "label": str,
            "outcome": _OneOf(("failed", "skipped", "rejected", "uncompiled")),
            "reason": str,
            "count": _COUNT,
        }
    ],
    "unseen_settings?": [{"name": str, "value": _SCALAR, "origin": str, "thread": str, "read": _SCALAR}],
    "variables?": _ByName(str),
    "late_variables?": _ByName(str),
}


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            report: dict[str, Any] = json.loads(file.read(_LARGEST_FILE))
        _check(report, _SHAPE, "it")
    except FileNotFoundError as error:
        hint = "Was autopatch on, and AUTOPATCH_REPORT set?"
        raise AutopatchError(f"{path} cannot be read: {error.strerror}. {hint}") from None
    except OSError as error:
        raise AutopatchError(f"{path} cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AutopatchError(f"{path} is not a report from AUTOPATCH_REPORT=FILE: it is not JSON ({error})") from None
    except ValueError as error:
        raise AutopatchError(f"{path} is not a report from AUTOPATCH_REPORT=FILE: {error}") from None
    return report


def _check(value: Any, shape: Any, where: str) -> None:
    if not _fits(value, shape):
        raise ValueError(f"{where} cannot be {json.dumps(value)[:40]}")
    if isinstance(shape, list):
        for item in value:
            _check(item, shape[0], f"an entry of {where}")
    elif isinstance(shape, _ByName):
        for item in value.values():
            _check(item, shape.shape, f"an entry of {where}")
    elif isinstance(shape, dict):
        for field, part in shape.items():
            name = field.removesuffix("?")
            if name not in value:
                if name == field:
                    raise ValueError(f"{where} has no {name!r}")
            elif type(value[name]) is not part:  # most are plain text, and a job has a million
                _check(value[name], part, repr(name))


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, _Number):
        return type(value) in shape.types and (value is None or shape.least <= value <= shape.most)
    if isinstance(shape, _OneOf):
        return isinstance(value, str) and value in shape
    if isinstance(shape, dict | _ByName):
        return isinstance(value, dict)
    if isinstance(value, float) and not math.isfinite(value):
        return False
    return isinstance(value, list if isinstance(shape, list) else shape)
