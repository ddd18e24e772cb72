"""Notes on who assigned which setting, for `explain`, the report and our warnings."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from threading import get_ident
from typing import Any, NamedTuple

from autopatch.core import events, log
from autopatch.core.event_types import Scalar, scalar
from autopatch.core.setting_names import setting_name
from autopatch.settings.store import Setting
from autopatch.settings.views import current

from . import assignments
from .assignments import LIMITS, SCALARS, Origin, Place, variables

# Each thread's latest (value, origin, entry), oldest first. The store has a worker's only in that worker's context.
# The thread is None if all see the value, which is noted only for settings that are not in the store.
_latest: dict[tuple[Place, int | None], tuple[Any, Origin, Any]] = {}


class Assignment(NamedTuple):
    name: str
    value: Scalar
    origin: str


def note(place: Place, entry: Any, value: Any, origin: Origin, *, is_shared: bool) -> None:
    """Remember an assignment. Only a description of a non-scalar value is kept, so that the value can be freed."""
    if not is_shared:
        assignments.workers_have_assigned = True
    key = place, None if is_shared else get_ident()
    _latest.pop(key, None)
    _latest[key] = value if type(value) in SCALARS else _Description(reprlib.repr(value)), origin, entry
    if len(_latest) > events.MOST_ENTRIES:
        _drop_older_half_of_private()


class _Description(str):
    """The text that stands for a value which is not a scalar."""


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
    """Tell the report of each value that a worker, such as a model's loader, assigned and this compile does not see."""
    for (place, thread), (value, origin, entry) in _latest.copy().items():
        setting = entry.user_override
        if thread is None or not isinstance(setting, Setting) or value == entry.default:
            continue
        found = setting.find(current.get())
        read = scalar(setting.meaning(setting.read()))
        if read != value and (found is None or found.block is None) and setting not in current.get().own:
            name = setting_name(*place)
            assigned = {"name": name, "value": _for_report(value), "origin": str(origin)}
            events.unseen_settings[name] = assigned | {"thread": events.thread_name(), "read": read}


def private_assignments() -> Iterator[Assignment]:
    """Yield each worker thread's latest assignment of each setting, newest first."""
    for (place, thread), (value, origin, entry) in reversed(_latest.copy().items()):
        if thread is not None and value != scalar(entry.default):
            yield Assignment(setting_name(*place), _for_report(value), str(origin))


def _for_report(value: Any) -> Scalar:
    return str(value) if type(value) is _Description else scalar(value)
