"""Patch `settings-children`: a spawned child begins with the scalars that its starter assigned.

Upstream: a child that multiprocessing spawns imports torch afresh, with every setting at its default.
Patch: the values go with the data that multiprocessing sends ahead of the child's main module, and end in torch's slot
for defaults from the environment. So they rank below all that the child assigns, whenever it does.
Fallback: declines if `get_preparation_data` or `prepare` has changed shape.
Remove when: torch passes its settings to spawned processes.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any, NamedTuple

from autopatch.core.edits import Edits, expect_function
from autopatch.core.options import setting_name

from .assignments import SCALARS, variables, written
from .cache_keys import forget_cached_keys
from .discovery import for_every_config, loaded_configs

MAILBOX = "_autopatch_settings"  # an attribute of `multiprocessing` in the child
CONTAINERS = (list, set, dict)


class Note(NamedTuple):
    """What the parent says of one setting."""

    origin: str | None  # of its assignment, if a scalar travels
    value: Any
    baseline: Any  # what the setting's default came from. Where the child's differs, a variable was set for the child
    stays: bool  # the parent read something else


notes: dict[tuple[str, str], Note] = {}  # from our parent, by module and key
torchs_variables: dict[str, dict[str, str]] = {}  # torch's, as each config module found them


def apply(config_module: Any, edits: Edits) -> None:
    def visit(module: Any) -> None:
        torchs_variables[module.__name__] = {
            name: text for name, text in os.environ.items() if name.startswith("TORCH")
        }
        for key, entry in module._config.items():
            if type(entry.default) in CONTAINERS and entry.alias is None:  # changed with no assignment
                written.setdefault((module.__name__, key), None)
        _fill(module, edits)

    for cleanup in (notes.clear, forget_cached_keys):
        edits.on_undo(cleanup)
    _receive()
    for_every_config(config_module, edits, visit)


def wrap_start(spawn: Any, edits: Edits) -> None:
    """For multiprocessing's module of that name, and loky's."""
    gather = expect_function(spawn, "get_preparation_data")
    prepare = expect_function(spawn, "prepare")

    @edits.replacing(spawn, "get_preparation_data")
    def gather_settings(*args: Any, **kwargs: Any) -> Any:
        data = gather(*args, **kwargs)
        from . import for_child

        for_child.add_to(data)
        return data

    @edits.replacing(spawn, "prepare")
    def receive_and_prepare(*args: Any, **kwargs: Any) -> Any:
        _receive()  # a fork server has imported torch before it knew of this child
        if notes:
            for module in loaded_configs():
                _fill(module, edits)
            forget_cached_keys()
        return prepare(*args, **kwargs)


def _receive() -> None:
    mail = getattr(sys.modules.get("multiprocessing"), MAILBOX, {})
    notes.update((place, Note(*note)) for place, note in mail.items())


def _fill(module: Any, edits: Edits) -> None:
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
    """Most of torch's variables are read by plain code, so one that repeats the default shows only by its name."""
    entry = module._config[key]
    ending = "_" + key.rpartition(".")[2].upper()
    named = sorted(item for item in torchs_variables.get(module.__name__, {}).items() if item[0].endswith(ending))
    defaults = entry.default, entry.env_value_default
    return [repr(value) if type(value) in SCALARS else type(value).__name__ for value in defaults], named
