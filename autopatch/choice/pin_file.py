"""The pin file format, version 1. It is described in docs/pins.md."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import AutopatchError
from ..core.problems import did_you_mean
from .launch import Items

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
LARGEST_FILE = 16 * 1024 * 1024


class Pin(NamedTuple):
    kernel: str
    config: Items
    key: Items = ()
    dtypes: tuple[str, ...] | None = None
    device: str | None = None
    where: str = ""

    @property
    def selector(self) -> tuple[Any, ...]:
        return self.kernel, self.key, self.dtypes, self.device

    def __str__(self) -> str:
        return f"{self.where} ({self.kernel})"


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise AutopatchError(f"pin file {path} is larger than 16 MB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise AutopatchError(f"pin file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise AutopatchError(f"pin file {path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None


def parse(text: str, path: str) -> list[Pin]:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise AutopatchError(f"pin file {path} is not valid TOML: {error}") from None
    try:
        _check_header(document)
    except ValueError as error:
        raise AutopatchError(f"pin file {path}: {error}") from None
    pins = []
    for number, table in enumerate(document.get("pin", []), 1):
        where = f"{path}, pin {number}"
        try:
            pins.append(_parse_pin(table, where))
        except ValueError as error:
            raise AutopatchError(f"pin file {where} ({table.get('kernel', 'no kernel')}): {error}") from None
    return pins


def load(path: str) -> list[Pin]:
    return parse(read_text(path), path)


def _check_header(document: dict[str, Any]) -> None:
    version = document.get("version")
    if type(version) is int and version > VERSION:  # first, since a newer format may have other fields
        raise ValueError(f"version {version} is newer than this autopatch reads ({VERSION}); upgrade autopatch")
    _check_fields(document, ("version", "pin"))
    if type(version) is not int or version != VERSION:
        raise ValueError(f"it must begin with the line: version = {VERSION}")
    tables = document.get("pin", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("each pin must begin with [[pin]], in double brackets")


def _check_fields(table: dict[str, Any], known: tuple[str, ...]) -> None:
    for field in table:
        if field not in known:
            raise ValueError(f"unknown field {field!r}.{did_you_mean(field.lower(), known)}")


def _parse_pin(table: dict[str, Any], where: str) -> Pin:
    _check_fields(table, ("kernel", "config", "key", "dtypes", "device"))
    kernel, config, dtypes, device = (table.get(field) for field in ("kernel", "config", "dtypes", "device"))
    if not isinstance(kernel, str) or not kernel.strip():
        raise ValueError('kernel must be a name, such as "my_module.my_kernel"')
    if not config:
        raise ValueError("config must have at least one value, such as { BLOCK = 64 }")
    if dtypes is not None:
        if not isinstance(dtypes, list) or not all(isinstance(dtype, str) for dtype in dtypes):
            raise ValueError('dtypes must be a list of names, such as ["float16", "float16"]')
        dtypes = tuple(dtype.strip().removeprefix("torch.") for dtype in dtypes)
    if device is not None:
        if not isinstance(device, str):
            raise ValueError('device must be a name, such as "NVIDIA H200"')
        device = re.sub("[\xa0\u202f]", " ", device).strip()  # no-break spaces, as pasted from a web page
    key = _parse_items(table.get("key", {}), "key")
    return Pin(kernel.strip(), _parse_items(config, "config"), key, dtypes, device, where)


def _parse_items(table: Any, field: str) -> Items:
    def frozen(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(frozen(name, item) for item in value)
        if not isinstance(value, int | float | str):
            raise ValueError(f"{field}.{name} must be a number, a boolean, a string or a list of those")
        return value

    if not isinstance(table, dict):
        raise ValueError(f"{field} must be a table, such as {{ N = 64 }}")
    return tuple((name, frozen(name, table[name])) for name in sorted(table))


def render(pins: Iterable[Pin]) -> str:
    """Sorted, and one line to a field, so that files diff well."""
    return f"version = {VERSION}\n" + "".join(sorted(map(_render_pin, pins), key=_selector_lines))


def _render_pin(pin: Pin) -> str:
    fields = {
        "kernel": _quote(pin.kernel),
        "key": render_items(pin.key) if pin.key else None,
        "dtypes": None if pin.dtypes is None else _quote(pin.dtypes),
        "device": None if pin.device is None else _quote(pin.device),
        "config": render_items(pin.config),
    }
    return "\n[[pin]]\n" + "".join(f"{name} = {text}\n" for name, text in fields.items() if text is not None)


def _selector_lines(rendered: str) -> str:
    return rendered.rpartition("\nconfig = ")[0]


def render_items(items: Items) -> str:
    pairs = (f"{name if name.isascii() and name.isidentifier() else _quote(name)} = {_quote(v)}" for name, v in items)
    return "{ " + ", ".join(pairs) + " }"


def _quote(value: Any) -> str:
    """TOML writes scalars and arrays as JSON does, but for DEL and for floats that are not finite."""
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_quote, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
