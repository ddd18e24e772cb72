"""Makes a parent's values the defaults of a child's settings, unless a variable differs for the child."""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.setting_names import setting_name
from autopatch.patches.config.assignments import SCALARS, variables

from .child import notes, torchs_variables


def fill(module: Any, edits: Edits) -> None:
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
