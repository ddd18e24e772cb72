"""What a child does with its parent's settings."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any, NamedTuple

from autopatch.core.edits import Edits
from autopatch.core.setting_names import setting_name
from autopatch.patches.config.assignments import SCALARS, variables
from autopatch.patches.config.discovery import is_never_shared

MAILBOX = "_autopatch_settings"  # an attribute of `multiprocessing` in the child


class Note(NamedTuple):
    """What the parent says of one setting."""

    origin: str | None  # where the parent assigned it. None if no value travels
    value: Any
    baseline: Any  # what the default came from. If the child's differs, a variable was set for the child
    stays: bool  # the parent has another value, which cannot travel


notes: dict[tuple[str, str], Note] = {}  # from our parent, by module and key
torchs_variables: dict[str, dict[str, str]] = {}  # torch's variables at each config module's import


def adopt(module: Any, edits: Edits) -> None:
    if not is_never_shared(module):
        torchs_variables[module.__name__] = {
            name: text for name, text in os.environ.items() if name.startswith("TORCH")
        }
        fill(module, edits)


def receive() -> None:
    mail = getattr(sys.modules.get("multiprocessing"), MAILBOX, {})
    notes.update((place, Note(*note)) for place, note in mail.items())


def fill(module: Any, edits: Edits) -> None:
    """Make the parent's values the defaults of the child's settings, unless a variable differs for the child."""
    for (name, key), note in list(notes.items()):
        if name == module.__name__ and note.origin:
            if key in module._config and note.baseline == baseline_of(module, key):
                entry = module._config[key]
                edits.on_undo(partial(setattr, entry, "env_value_default", entry.env_value_default))
                entry.env_value_default = note.value
                variables.pop(setting_name(name, key), None)
            else:
                del notes[name, key]


def baseline_of(module: Any, key: str) -> Any:
    """Describe where a default came from. A variable of torch's that equals the default shows only by its name."""
    entry = module._config[key]
    ending = "_" + key.rpartition(".")[2].upper()
    named = sorted(item for item in torchs_variables.get(module.__name__, {}).items() if item[0].endswith(ending))
    defaults = entry.default, entry.env_value_default
    return [repr(value) if type(value) in SCALARS else type(value).__name__ for value in defaults], named
