"""Turns the text of each AUTOPATCH_* variable into its value."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from autopatch.core.options import BOOLEANS, STDERR, ConfigItem, tidy
from autopatch.core.setting_names import setting_name, split_setting


def parse_value(field: str, text: str) -> Any:
    """A ValueError says what was expected."""
    return _PARSERS[field](text)


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError("expected 1/0, true/false, yes/no or on/off")
    return BOOLEANS[text.lower()]


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]+(_[0-9]+)*", text) or int(text) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        raise ValueError("expected a number of seconds, 0 or more")
    return float(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def _items(text: str, separator: str = ",") -> list[str]:
    return [item for item in map(tidy, text.split(separator)) if item]


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))  # now, since the program may change directory


def _store(text: str) -> str:
    scheme, _, rest = text.partition("://")
    if scheme.lower() == "file" and rest:
        return f"file://{_path(unquote(rest))}"
    with suppress(ValueError):
        if scheme.lower() == "tcp" and (address := urlsplit(text)).hostname and address.port:
            return f"tcp://{address.netloc}"
    raise ValueError("expected file:///PATH or tcp://HOST:PORT")


def _report(text: str) -> str | None:
    if text.lower() in BOOLEANS:
        return STDERR if BOOLEANS[text.lower()] else None
    return _path(text)


def _config(text: str) -> tuple[ConfigItem, ...]:
    items = []
    # A comma inside a quoted value is part of the value.
    for item in re.findall(r"""(?:=\s*"[^"]*"|=\s*'[^']*'|[^,\n])+""", text):
        name, equals, value = item.strip().partition("=")
        if equals:
            items.append(ConfigItem(setting_name(*split_setting(name.strip())), tidy(value)))
        elif name:
            raise ValueError(f"expected MODULE.KEY=VALUE, separated by commas, but found {name!r}")
    return tuple(items)


def _patch_names(text: str) -> tuple[str, ...]:
    return tuple(name.lower().replace("_", "-") for name in _items(text))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "enabled": _boolean,
    "recompile_limit": _whole_number(0),
    "accumulated_recompile_limit": _whole_number(0),
    "fail_on_recompile_limit_hit": _boolean,
    "config": _config,
    "share": _one_of("main", "all"),
    "enable": _patch_names,
    "disable": _patch_names,
    "only": _patch_names,
    "untested": _one_of("skip", "apply"),
    "strict": _boolean,
    "autotune_wait": _seconds,
    "compile_threads": _whole_number(1),
    "pins": lambda text: tuple(map(_path, _items(text, os.pathsep))),
    "record": _path,
    "unpinned": _one_of("tune", "first", "error"),
    "ranks": lambda text: "off" if BOOLEANS.get(text.lower()) is False else _one_of("off", "spmd", "mpmd")(text),
    "rank": _whole_number(0),
    "world_size": _whole_number(1),
    "store": _store,
    "log": _one_of("warning", "info"),
    "report": _report,
}
