"""What follows from an event: its log record, and after `mark_ready` a warning."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from . import log, ranks
from .event_types import is_stall, labelled

MOST_WARNINGS = 10  # in a minute
_warned_at: deque[float] = deque(maxlen=MOST_WARNINGS)


def log_start(running: dict[str, Any]) -> None:
    _log(logging.INFO, f"{_what(running)} has begun {_where(running)}; cause: {running['cause']}", running=running)


def log_end(event: Mapping[str, Any]) -> None:
    """Log one record for each event, so that a handler can count them. Past the tenth in a minute, a stall is INFO."""
    ending = f"{event['outcome']} ({event['reason']})" if event["reason"] else event["outcome"]
    seconds = event["seconds"] + event["waited"]
    text = f"{_what(event)} took {seconds:.2f} s {_where(event)}: {ending}; cause: {event['cause']}"
    if event["after_ready"] and _may_warn():
        more = "" if _may_warn_again() else ". For up to a minute, further stalls give no warning"
        what = "stall" if is_stall(event) else "rejected call"
        _log(logging.WARNING, f"{what} after mark_ready(): {text}{more}", event=event)
    elif log.shows_info():
        _log(logging.INFO, text, event=event)


def _may_warn() -> bool:
    may_warn = _may_warn_again()
    if may_warn:
        _warned_at.append(time.monotonic())
    return may_warn


def _may_warn_again() -> bool:
    return len(_warned_at) < MOST_WARNINGS or time.monotonic() - _warned_at[0] >= 60


def _what(event: Mapping[str, Any]) -> str:
    return f"{event['kind']} of {labelled(event['label'], event['name'])}"


def _where(event: Mapping[str, Any]) -> str:
    rank = ranks.rank()
    return f"in pid {os.getpid()}{'' if rank is None else f', rank {rank}'}, on thread {event['thread']}"


def _log(level: int, message: str, **fields: Mapping[str, Any]) -> None:
    log.say(level, message, {name: dict(value) for name, value in fields.items()})
