"""Who is writing a setting: the user's code, or torch's own?"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import NamedTuple

# These assign on their caller's behalf, so the caller decides.
_PLUMBING = {("torch.utils._config_module", name) for name in ("__setattr__", "_set_alias_val", "_set_raw_values")}
_PUBLIC_SETTERS = {
    ("torch.utils._config_module", "load_config"),
    ("torch", "use_deterministic_algorithms"),
    ("torch.serialization", "set_default_load_endianness"),
    ("torch.serialization", "set_crc32_options"),
    ("torch.serialization", "__init__"),  # set_default_mmap_options
    ("torch.serialization", "__exit__"),
    ("torch.nn.parallel.distributed", "__init__"),  # DistributedDataParallel
}
_HELPERS = ("autopatch.", "unittest.mock", "contextlib")

SCALARS = (bool, int, float, str, type(None))
# Each setting that anyone has written, by module and key, with the user's latest value and its origin.
written: dict[tuple[str, str], tuple[object, str] | None] = {}


class Writer(NamedTuple):
    origin: str  # file, line and thread
    setter: str | None  # the public setter in between, if any


def note_write(module: str, key: str, value: object, writer: Writer | None) -> None:
    if writer is None:
        written.setdefault((module, key), None)
    elif writer.setter in ("use_deterministic_algorithms", "__init__", "__exit__"):  # one part of a larger state
        written[module, key] = None
    else:
        written[module, key] = value if type(value) in SCALARS else ..., writer.origin  # keeps nothing alive


def is_torch(module: str) -> bool:
    return module == "torch" or module.startswith("torch.")


def find_writer() -> Writer | None:
    """The user's code that caused the current write, or None if torch did it for its own ends."""
    frame: FrameType = sys._getframe(1)
    setter = None
    while frame.f_back is not None:
        place = (module := str(frame.f_globals.get("__name__")), frame.f_code.co_name)
        if place in _PUBLIC_SETTERS:
            setter = frame.f_code.co_name
        elif place not in _PLUMBING and not module.startswith(_HELPERS):
            if is_torch(module):
                return None
            break
        frame = frame.f_back
    return Writer(f"{frame.f_code.co_filename}:{frame.f_lineno} on thread {thread_name()}", setter)


def thread_name() -> str:
    # current_thread() would register a C++ thread with `threading` for good.
    ident = threading.get_ident()
    return next((thread.name for thread in threading.enumerate() if thread.ident == ident), str(ident))
