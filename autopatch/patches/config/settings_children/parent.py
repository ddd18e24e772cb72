"""What a parent says of its settings, as it spawns a child."""

from __future__ import annotations

import os
import sys
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from autopatch.core import log
from autopatch.patches.config.assignments import SCALARS, Place
from autopatch.patches.config.discovery import loaded_configs
from autopatch.patches.config.notes import latest_shared
from autopatch.settings.store import Setting, shared
from autopatch.settings.views import current

from .child import MAILBOX, Note, baseline_of, notes, torchs_variables

# How a process runs its own helpers, and files that two processes would both write.
_PER_PROCESS = {
    "compile_threads", "worker_start_method", "cpp.threads", "log_file_name", "worker_log_path",
    "torchinductor_worker_logpath", "profile_bandwidth_output", "aot_inductor.output_path", "trace.debug_dir",
}  # fmt: skip


class _Call:
    """Unpickling this makes a call. That needs only the standard library, so the child may lack autopatch."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.call = function, args

    def __reduce__(self) -> Any:
        return self.call


def add_to(preparation_data: dict[str, Any]) -> None:
    try:
        if not _starts_torchs_worker() and (mail := _for_child()):
            preparation_data["autopatch"] = _Call(setattr, _Call(import_module, "multiprocessing"), MAILBOX, mail)
    except Exception as error:  # comparing a user's containers runs their code
        log.warn_once(f"settings do not reach a spawned process: {type(error).__name__}: {error}")


def _starts_torchs_worker() -> bool:
    frame: Any = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith("torch._inductor."):
        frame = frame.f_back
    return frame is not None


def _for_child() -> dict[Place, tuple[Any, ...]]:
    mail = {place: tuple(note) for place, note in notes.items()}
    for module in loaded_configs():
        for key, entry in module._config.items() if module.__name__ in torchs_variables else ():
            if entry.alias is None and key not in _PER_PROCESS:
                note = _note_on(module, key)
                if note.origin or note.stays:
                    mail[module.__name__, key] = tuple(note)
    return mail


def _note_on(module: Any, key: str) -> Note:
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    entry = module._config[key]
    note = notes.get((module.__name__, key), Note(None, None, None, False))
    default = entry.default if entry.env_value_default is unset else entry.env_value_default
    override = entry.user_override
    value, origin = _assigned(override) if isinstance(override, Setting) else latest_shared((module.__name__, key))
    # torch's other public setters change more than a setting, and the rest would stay behind.
    travels = origin and type(value) in SCALARS and getattr(origin, "setter", None) in (None, "load_config")
    if travels and (value != default or note.origin):
        baseline = note.baseline or baseline_of(module, key)
        note = Note(f"{origin} in process {os.getpid()}", value, baseline, False)
    if isinstance(override, Setting):
        read = override.read()  # not `get`, after which a task's assignment would stay with that task
    else:
        read = override.get() if isinstance(override, ContextVar) else override
    stays = read is not unset and _differs(read, note.value if note.origin else default)
    return note._replace(stays=True) if stays else note


def _differs(value: Any, other: Any) -> bool:
    return bool(value != other) if type(value) in (*SCALARS, list, set, dict) else value is not other


def _assigned(setting: Setting) -> tuple[Any, object]:
    """The value that this thread has from an assignment, beneath any block, and its origin."""
    found = setting.assignment_in(current.get()) or shared.get(setting)
    if found is None or found.kind == "default":
        return None, None
    return setting.meaning(found.value), found.origin
