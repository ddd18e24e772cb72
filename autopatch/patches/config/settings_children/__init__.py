"""Patch `settings-children`: a spawned child begins with the scalars that its starter assigned.

Upstream: a child that multiprocessing spawns imports torch afresh, with every setting at its default.
Patch: the values go with the data that multiprocessing sends ahead of the child's main module, and end in torch's slot
for defaults from the environment. So they rank below all that the child assigns, whenever it does.
Fallback: declines if `get_preparation_data` or `prepare` has changed shape.
Remove when: torch passes its settings to spawned processes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.steps import Step
from autopatch.patches.config.discovery import for_every_config, forget_cached_keys, loaded_configs
from autopatch.patches.config.watching import assignments_outside_the_store

from . import child, parent


def apply(config_module: Any, edits: Edits) -> None:
    edits.on_undo(child.notes.clear)
    edits.on_undo(forget_cached_keys)
    edits.share(assignments_outside_the_store, config_module)
    child.receive()
    for_every_config(config_module, edits, partial(child.adopt, edits=edits))


def wrap_spawn(spawn: Any, edits: Edits) -> None:
    """Wrap the `spawn` module of multiprocessing, or that of loky."""

    def receive_and_prepare(*args: Any, **kwargs: Any) -> Step:
        child.receive()  # a fork server has imported torch before it knew of this child
        if child.notes:
            for module in loaded_configs():
                child.fill(module, edits)
            forget_cached_keys()
        return (yield)

    edits.wrap(spawn, "get_preparation_data", _add_settings)
    edits.wrap(spawn, "prepare", receive_and_prepare)


def _add_settings(*args: Any, **kwargs: Any) -> Step:
    data = yield
    parent.add_to(data)
    return data
