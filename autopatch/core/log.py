"""How autopatch speaks up: warn once, raise now, or raise at the next safe moment."""

from __future__ import annotations

import logging
import sys
from collections.abc import Hashable, Iterable
from typing import Any

from .errors import AutopatchError

logger = logging.getLogger("autopatch")
strict = False

_MOST_REMEMBERED = 10_000
_said: dict[Hashable, object] = {}
_deferred: list[str] = []


def reset(*, be_strict: bool, show_info: bool) -> None:
    global strict
    strict = be_strict
    if show_info:
        logger.setLevel(logging.INFO)
    _said.clear()
    _deferred.clear()


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that the user's text cannot steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shows_info() -> bool:
    """Only our own logger's level counts. Many programs set the root logger to INFO, and do not want our lines."""
    return logging.NOTSET < logger.level <= logging.INFO


def say(level: int, message: str, fields: dict[str, Any]) -> None:
    if level > logging.INFO or logger.hasHandlers():
        logger.log(level, "autopatch: %s", printable(message), extra=fields)
    else:  # without a handler, `logging` shows only warnings
        print(f"autopatch: {printable(message)}", file=sys.stderr, flush=True)


def warn_once(message: str, topic: Hashable = None) -> None:
    """Log one warning per topic; the default topic is the message."""
    mine = object()
    if len(_said) < _MOST_REMEMBERED and _said.setdefault(topic or message, mine) is mine:
        logger.warning("autopatch: %s", message)


def suspect(message: str, topic: Hashable = None) -> None:
    """Warn once, or raise under AUTOPATCH_STRICT."""
    if strict:
        raise AutopatchError(message)
    warn_once(message, topic)


def defer(message: str) -> None:
    """Log an error now and raise it later. Raising during an import would leave torch half-loaded for good."""
    if message not in _deferred:
        _deferred.append(message)
        logger.error("autopatch: %s", message)


def suspect_later(message: str) -> None:
    """Do what `suspect` does, but in a way that is safe during an import."""
    (defer if strict else warn_once)(message)


def raise_deferred() -> None:
    if _deferred:
        raise AutopatchError("\n".join(_deferred))


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or nothing."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(valid), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
