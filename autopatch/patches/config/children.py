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
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from autopatch.core import log
from autopatch.core.edits import Edits, expect_function
from autopatch.core.options import setting_name
from autopatch.settings.store import Setting, current, shared

from .assignments import SCALARS, variables, written
from .cache_keys import forget_cached_keys
from .discovery import for_every_config, loaded_configs

_MAILBOX = "_autopatch_settings"  # an attribute of `multiprocessing` in the child
_CONTAINERS = (list, set, dict)
# How a process runs its own helpers, and files that two processes would both write.
_PER_PROCESS = {
    "compile_threads", "worker_start_method", "cpp.threads", "log_file_name", "worker_log_path",
    "torchinductor_worker_logpath", "profile_bandwidth_output", "aot_inductor.output_path", "trace.debug_dir",
}  # fmt: skip


class Note(NamedTuple):
    """What the parent says of one setting."""

    origin: str | None  # of its assignment, if a scalar travels
    value: Any
    baseline: Any  # what the setting's default came from. Where the child's differs, a variable was set for the child
    stays: bool  # the parent read something else


notes: dict[tuple[str, str], Note] = {}  # from our parent, by module and key
_variables: dict[str, dict[str, str]] = {}  # torch's, as each config module found them


class _Call:
    """Is unpickled as a call, which needs only the standard library."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.call = function, args

    def __reduce__(self) -> Any:
        return self.call


def apply(config_module: Any, edits: Edits) -> None:
    def visit(module: Any) -> None:
        _variables[module.__name__] = {name: text for name, text in os.environ.items() if name.startswith("TORCH")}
        for key, entry in module._config.items():
            if type(entry.default) in _CONTAINERS and entry.alias is None:  # changed with no assignment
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
        try:
            if not _starts_torchs_worker() and (mail := _for_child()):
                data["autopatch"] = _Call(setattr, _Call(import_module, "multiprocessing"), _MAILBOX, mail)
        except Exception as error:  # comparing a user's containers runs their code
            log.warn_once(f"settings do not reach a spawned process: {type(error).__name__}: {error}")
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
    mail = getattr(sys.modules.get("multiprocessing"), _MAILBOX, {})
    notes.update((place, Note(*note)) for place, note in mail.items())


def _fill(module: Any, edits: Edits) -> None:
    for (name, key), note in list(notes.items()):
        if name == module.__name__ and note.origin:
            if key in module._config and note.baseline == _baseline(module, key):
                entry = module._config[key]
                edits.on_undo(partial(setattr, entry, "env_value_default", entry.env_value_default))
                entry.env_value_default = note.value
                variables.pop(setting_name(name, key), None)
            else:
                del notes[name, key]


def _baseline(module: Any, key: str) -> Any:
    """Most of torch's variables are read by plain code, so one that repeats the default shows only by its name."""
    entry = module._config[key]
    ending = "_" + key.rpartition(".")[2].upper()
    named = sorted(item for item in _variables.get(module.__name__, {}).items() if item[0].endswith(ending))
    defaults = entry.default, entry.env_value_default
    return [repr(value) if type(value) in SCALARS else type(value).__name__ for value in defaults], named


def _starts_torchs_worker() -> bool:
    frame: Any = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith("torch._inductor."):
        frame = frame.f_back
    return frame is not None


def _for_child() -> dict[tuple[str, str], tuple[Any, ...]]:
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    mail = {place: tuple(note) for place, note in notes.items()}
    view = current.get()
    patched = {setting.place: None for setting in (*view.own, *view.inherited) if hasattr(setting, "place")}
    for (name, key), latest in (patched | written.copy()).items():
        module: Any = sys.modules.get(name)
        if key in _PER_PROCESS or name not in _variables or module is None:
            continue
        entry = module._config[key]
        note = notes.get((name, key), Note(None, None, None, False))
        default = entry.default if entry.env_value_default is unset else entry.env_value_default
        value, origin = _assigned(override := entry.user_override, latest)
        if origin and type(value) in SCALARS and (value != default or note.origin):
            baseline = note.baseline or _baseline(module, key)
            note = Note(f"{origin} in process {os.getpid()}", value, baseline, False)
        read = override.get() if isinstance(override, ContextVar) else override
        if read is not unset and _differs(read, note.value if note.origin else default):
            note = note._replace(stays=True)
        if note.origin or note.stays:
            mail[name, key] = tuple(note)
    return mail


def _differs(value: Any, other: Any) -> bool:
    return bool(value != other) if type(value) in (*SCALARS, *_CONTAINERS) else value is not other


def _assigned(override: Any, latest: Any) -> tuple[Any, object]:
    """The value that this thread has from an assignment, beneath any block, and its origin."""
    if latest and isinstance(override, Setting):
        found = override.assignment_in(current.get()) or shared.get(override)
        if found is None or found.kind != "assigned":
            return None, None
        return override.meaning(found.value), found.origin
    return latest or (None, None)
