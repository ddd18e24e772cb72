"""What the user asked for: the values of the AUTOPATCH_* variables."""

from __future__ import annotations

import os
from typing import NamedTuple

from .log import warn_once

BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
STDERR = "stderr"


class ConfigItem(NamedTuple):
    """One `name=text` of AUTOPATCH_CONFIG. Only the key's own module knows what type the text should have."""

    name: str
    text: str


class Options(NamedTuple):
    """Each field but `enabled` comes from AUTOPATCH_<FIELD>."""

    enabled: bool = True
    recompile_limit: int | None = None
    accumulated_recompile_limit: int | None = None
    fail_on_recompile_limit_hit: bool | None = None
    config: tuple[ConfigItem, ...] = ()
    share: str = "main"
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    untested: str = "skip"
    strict: bool = False
    autotune_wait: float = 60.0
    compile_threads: int | None = None
    pins: tuple[str, ...] = ()
    record: str | None = None
    unpinned: str = "tune"
    ranks: str | None = None
    rank: int | None = None
    world_size: int | None = None
    store: str | None = None
    log: str = "warning"
    report: str | None = None  # STDERR or a file

    @property
    def rank_mode(self) -> str:
        return self.ranks or ("spmd" if self.store else "off")


NOT_READ = Options()
current = NOT_READ


def variable_for(field: str) -> str:
    return "AUTOPATCH" if field == "enabled" else f"AUTOPATCH_{field.upper()}"


def tidy(text: str) -> str:
    """Drop the spaces and quotes that env files and service units leave around a value."""
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if quoted else text


VARIABLES = tuple(map(variable_for, Options._fields))
as_read: dict[str, str] = {}  # the variables that were set when `current` was parsed


def note_variables() -> None:
    as_read.clear()
    as_read.update(_variables_now())


def _variables_now() -> dict[str, str]:
    return {name: value for name in VARIABLES[1:] if (value := tidy(os.environ.get(name, "")))}


def changed_variables() -> dict[str, str]:
    """Return the variables that were set after we read them, as by `load_dotenv()` or in a notebook."""
    if current is NOT_READ or not current.enabled:
        return {}
    return {name: value for name, value in _variables_now().items() if value != as_read.get(name)}


def warn_of_late_variables() -> None:
    for name, value in changed_variables().items():
        warn_once(
            f"{name}={value} came too late for this process: the variables are read when torch or Triton is first "
            "imported. Set it before that. Child processes do get it.",
            topic=("late", name),
        )
