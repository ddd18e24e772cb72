"""Who is writing a setting, the user's code or torch's own, and what the user has assigned so far."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from functools import lru_cache
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

from autopatch.core import events, log
from autopatch.core.options import setting_name
from autopatch.settings.store import Setting, current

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
_SET_MORE_THAN_A_SETTING = ("use_deterministic_algorithms", "__init__", "__exit__")
_HELPERS = ("autopatch.", "unittest.mock", "contextlib")

SCALARS = frozenset((bool, int, float, str, type(None)))
LIMITS = ("recompile_limit", "accumulated_recompile_limit", "fail_on_recompile_limit_hit")


class Origin:
    """Where the user's code wrote a setting. Its text is worked out only if someone asks."""

    __slots__ = ("file", "line", "setter", "thread")

    def __init__(self, frame: FrameType, setter: str | None = None) -> None:
        self.file = frame.f_code.co_filename
        self.line = frame.f_lineno
        self.setter = setter  # the public setter in between, if any
        self.thread = events.thread_name()

    def __str__(self) -> str:
        return f"{self.file}:{self.line} on thread {self.thread}"


def is_torch(module: str) -> bool:
    return module == "torch" or module.startswith("torch.")


@lru_cache(maxsize=1024)
def is_users(module: str) -> bool:
    return not (is_torch(str(module)) or str(module).startswith(_HELPERS))


def find_origin(frame: FrameType) -> Origin | None:
    """Of the write that this frame is making, or None if torch does it for its own ends."""
    setter = None
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__")
        if is_users(module):
            break
        place = module, frame.f_code.co_name
        if place in _PUBLIC_SETTERS:
            setter = frame.f_code.co_name
        elif place not in _PLUMBING and is_torch(str(module)):
            return None
        frame = frame.f_back
    return Origin(frame, setter)


class Assignment(NamedTuple):
    name: str
    value: events.Scalar
    origin: str


Place = tuple[str, str]  # a config module's name and a key

variables: dict[str, str] = {}  # by setting name: the AUTOPATCH_ variable that set its default
# Each setting that anyone has written, with the user's latest value and its origin if those may go to a child process.
written: dict[Place, tuple[Any, Origin] | None] = {}
# For reports: each thread's latest (value, origin, entry), oldest first. The thread is None if all see the value.
_latest: dict[tuple[Place, int | None], tuple[Any, Origin, Any]] = {}


def note(place: Place, entry: Any, value: Any, origin: Origin | None, is_shared: bool) -> None:
    """It keeps no object of the user's alive."""
    if origin is None:
        written.setdefault(place, None)
        return
    is_scalar = type(value) in SCALARS
    written[place] = None if origin.setter in _SET_MORE_THAN_A_SETTING else (value if is_scalar else ..., origin)
    key = place, None if is_shared else get_ident()
    _latest.pop(key, None)
    _latest[key] = value if is_scalar else reprlib.repr(value), origin, entry
    if len(_latest) > events.MOST_ENTRIES:
        _drop_older_half_of_private()
    if variables and place[1] in LIMITS:
        _warn_if_it_overrides_a_variable(setting_name(*place), entry, value, origin)


def _drop_older_half_of_private() -> None:
    private = [key for key in _latest.copy() if key[1] is not None]
    for key in private[: len(private) // 2]:
        _latest.pop(key, None)


def _warn_if_it_overrides_a_variable(name: str, entry: Any, value: Any, origin: Origin) -> None:
    if name in variables and value != entry.env_value_default:
        log.warn_once(
            f"{origin} sets {name} to {value!r}, which overrides {entry.env_value_default!r} from {variables[name]}",
            topic=("override", name),
        )


def _changes(*, are_shared: bool) -> Iterator[Assignment]:
    for (place, thread), (value, origin, entry) in reversed(_latest.copy().items()):
        if (thread is None) == are_shared and events.scalar(value) != events.scalar(entry.default):
            yield Assignment(setting_name(*place), events.scalar(value), str(origin))


def note_those_unseen_here() -> None:
    """For the report: what a worker, such as a model's loader, has assigned and this compile does not read."""
    for (place, thread), (value, origin, entry) in _latest.copy().items():
        setting = entry.user_override
        if thread is None or not isinstance(setting, Setting) or value == entry.default:
            continue
        found = setting.find(current.get())
        read = events.scalar(setting.meaning(setting.get()))
        if read != events.scalar(value) and (found is None or found.block is None) and setting not in current.get().own:
            name = setting_name(*place)
            assigned = {"name": name, "value": events.scalar(value), "origin": str(origin)}
            events.unseen_settings[name] = assigned | {"thread": events.thread_name(), "read": read}


def private_assignments(name: str | None = None) -> list[Assignment]:
    """Each worker thread's latest, newest first."""
    return [made for made in _changes(are_shared=False) if name in (None, made.name)]


def shared_origin(name: str, value: Any) -> str | None:
    """Where the setting was given this value for every thread, if that was its latest assignment."""
    matches = (made for made in _changes(are_shared=True) if made[:2] == (name, events.scalar(value)))
    return next((made.origin for made in matches), None)
