"""Who is writing a setting, the user's code or torch's own, and the assignments that the store does not show."""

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

_CONFIG_MODULE = "torch.utils._config_module"
# These assign on their caller's behalf, so the caller decides.
_PUBLIC_SETTERS = {
    (_CONFIG_MODULE, "load_config"),
    ("torch", "use_deterministic_algorithms"),
    ("torch.nn.parallel.distributed", "__init__"),  # DistributedDataParallel
}
_PATCH_METHODS = ("__enter__", "__exit__")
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
    """Of the read or write that this frame is making, or None if torch does it for its own ends."""
    setter = None
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__")
        if is_users(module):
            break
        function = frame.f_code.co_name
        if (module, function) in _PUBLIC_SETTERS:
            setter = function
        elif is_torch(str(module)) and (module != _CONFIG_MODULE or function in _PATCH_METHODS):
            return None
        frame = frame.f_back
    return Origin(frame, setter)


class Assignment(NamedTuple):
    name: str
    value: events.Scalar
    origin: str


Place = tuple[str, str]  # a config module's name and a key

variables: dict[str, str] = {}  # by setting name: the AUTOPATCH_ variable that set its default
# Each thread's latest (value, origin, entry), oldest first. The store has a worker's only in that worker's context.
# The thread is None if all see the value, which is noted only for settings that are not in the store.
_latest: dict[tuple[Place, int | None], tuple[Any, Origin, Any]] = {}


def note(place: Place, entry: Any, value: Any, origin: Origin, *, is_shared: bool) -> None:
    """It keeps no object of the user's alive."""
    key = place, None if is_shared else get_ident()
    _latest.pop(key, None)
    _latest[key] = value if type(value) in SCALARS else _Description(reprlib.repr(value)), origin, entry
    if len(_latest) > events.MOST_ENTRIES:
        _drop_older_half_of_private()


class _Description(str):
    """Of a value that is not a scalar."""


def latest_shared(place: Place) -> tuple[Any, Origin | None]:
    value, origin, _ = _latest.get((place, None), (None, None, None))
    return value, origin


def _drop_older_half_of_private() -> None:
    private = [key for key in _latest.copy() if key[1] is not None]
    for key in private[: len(private) // 2]:
        _latest.pop(key, None)


def warn_if_it_overrides_a_variable(place: Place, entry: Any, value: Any, origin: Origin) -> None:
    if not variables or place[1] not in LIMITS:
        return
    name = setting_name(*place)
    if name in variables and value != entry.env_value_default:
        log.warn_once(
            f"{origin} sets {name} to {value!r}, which overrides {entry.env_value_default!r} from {variables[name]}",
            topic=("override", name),
        )


def note_those_unseen_here() -> None:
    """For the report: what a worker, such as a model's loader, has assigned and this compile does not read."""
    for (place, thread), (value, origin, entry) in _latest.copy().items():
        setting = entry.user_override
        if thread is None or not isinstance(setting, Setting) or value == entry.default:
            continue
        found = setting.find(current.get())
        read = events.scalar(setting.meaning(setting.read()))
        if read != value and (found is None or found.block is None) and setting not in current.get().own:
            name = setting_name(*place)
            assigned = {"name": name, "value": _for_report(value), "origin": str(origin)}
            events.unseen_settings[name] = assigned | {"thread": events.thread_name(), "read": read}


def private_assignments() -> Iterator[Assignment]:
    """Each worker thread's latest, newest first."""
    for (place, thread), (value, origin, entry) in reversed(_latest.copy().items()):
        if thread is not None and value != events.scalar(entry.default):
            yield Assignment(setting_name(*place), _for_report(value), str(origin))


def _for_report(value: Any) -> events.Scalar:
    return str(value) if type(value) is _Description else events.scalar(value)
