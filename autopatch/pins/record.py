"""AUTOPATCH_RECORD: adds winners to a generated pin file, safely beside other processes.

A small file is replaced, sorted, for each pin. A large one is appended to, and sorted when the process ends.
"""

from __future__ import annotations

import atexit
import os
import shutil
from collections import defaultdict
from contextlib import AbstractContextManager, suppress
from typing import Any

from autopatch.core.errors import AutopatchError

from . import pin_file
from .pin_file import APPENDED_FROM, MARK, Pin

_HEADER = f"{MARK} Comments added here are not kept.\n"
_LONGEST_WAIT = 60


class _Seen:
    """What this process has read of a file. Only the holder of the file's lock touches it."""

    def __init__(self) -> None:
        self.pins: dict[tuple[Any, ...], Pin] = {}
        self.version = 1
        self.size = 0
        self.ending = b""

    def catch_up(self, path: str) -> bool:
        """Read what others have appended. False if the file has changed in another way."""
        with suppress(FileNotFoundError, AutopatchError, UnicodeDecodeError), open(path, "rb") as file:
            file.seek(self.size - len(self.ending))
            if self.size and file.read(len(self.ending)) == self.ending:
                more = file.read()
                self.note(pin_file.parse(f"version = {self.version}\n{more.decode()}", path) if more else [], more)
                return True
        return False

    def note(self, pins: list[Pin], data: bytes) -> None:
        for pin in pins:
            self.pins.setdefault(pin.selector, pin)
            self.version = max(self.version, pin.version)
        self.size = self.size + len(data)
        self.ending = (self.ending + data)[-APPENDED_FROM:]


_seen: defaultdict[str, _Seen] = defaultdict(_Seen)
_unsorted: set[str] = set()


def check(path: str) -> None:
    if not os.path.isdir(os.path.dirname(path)):
        raise AutopatchError(f"AUTOPATCH_RECORD={path}: the folder {os.path.dirname(path)} does not exist")
    _recorded(path)


def add(path: str, pin: Pin) -> Pin:
    """Returns the pin that the file has now. An earlier one stays, so that the file does not change with noise."""
    path = os.path.realpath(path)
    with _locked(path):
        seen = _seen[path]
        if not seen.catch_up(path):
            seen = _seen[path] = _Seen()
            if pins := _recorded(path):
                with open(path, "rb") as file:
                    seen.note(pins, file.read())
        if earlier := seen.pins.get(pin.selector):
            return earlier
        if seen.size > APPENDED_FROM and seen.ending.endswith(b"}\n") and pin.version <= seen.version:
            _append(path, pin, seen)
        else:
            _replace(path, [*seen.pins.values(), pin])
    return pin


def _locked(path: str) -> AbstractContextManager[Any]:
    from filelock import FileLock

    return FileLock(f"{path}.lock", timeout=_LONGEST_WAIT)


def _append(path: str, pin: Pin, seen: _Seen) -> None:
    data = pin_file.render_pin(pin).encode()
    _check_size(path, seen.size + len(data))
    with open(path, "ab") as out:
        out.write(data)
    seen.note([pin], data)
    _unsorted.add(path)


def _replace(path: str, pins: list[Pin]) -> None:
    data = (_HEADER + pin_file.render(pins)).encode()
    _check_size(path, len(data))
    temporary = f"{path}.tmp"
    try:
        with open(temporary, "wb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        if os.path.exists(path):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary)
    _seen[path] = _Seen()
    _seen[path].note(pins, data)


@atexit.register
def _sort() -> None:
    while _unsorted:
        path = _unsorted.pop()
        with suppress(OSError, AutopatchError), _locked(path):  # the file works unsorted too
            if pins := _recorded(path):
                _replace(path, pins)


def _check_size(path: str, size: int) -> None:
    if size > pin_file.LARGEST_FILE:
        raise AutopatchError(f"pin file {path} would grow beyond 16 MB")


def _recorded(path: str) -> list[Pin]:
    if not os.path.exists(path):
        return []
    if not os.path.isfile(path):
        raise AutopatchError(f"AUTOPATCH_RECORD={path} is not a regular file")
    text = pin_file.read_text(path)
    if text.strip() and not text.lstrip().startswith(MARK):
        raise AutopatchError(
            f"AUTOPATCH_RECORD={path}: autopatch did not generate this file, and will not rewrite it. "
            "Record to another file, and name both in AUTOPATCH_PINS."
        )
    return pin_file.parse(text, path) if text.strip() else []
