"""For `settings-children`: what a parent says of its settings, as it spawns a child."""

from __future__ import annotations

import os
import sys
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from autopatch.core import log
from autopatch.settings.store import Setting, current, shared

from .assignments import SCALARS, written
from .children import CONTAINERS, MAILBOX, Note, baseline_of, notes, torchs_variables

# How a process runs its own helpers, and files that two processes would both write.
_PER_PROCESS = {
    "compile_threads", "worker_start_method", "cpp.threads", "log_file_name", "worker_log_path",
    "torchinductor_worker_logpath", "profile_bandwidth_output", "aot_inductor.output_path", "trace.debug_dir",
}  # fmt: skip


class _Call:
    """Is unpickled as a call, which needs only the standard library."""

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


def _for_child() -> dict[tuple[str, str], tuple[Any, ...]]:
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    mail = {place: tuple(note) for place, note in notes.items()}
    view = current.get()
    patched = {setting.place: None for setting in (*view.own, *view.inherited) if hasattr(setting, "place")}
    for (name, key), latest in (patched | written.copy()).items():
        module: Any = sys.modules.get(name)
        if key in _PER_PROCESS or name not in torchs_variables or module is None:
            continue
        entry = module._config[key]
        note = notes.get((name, key), Note(None, None, None, False))
        default = entry.default if entry.env_value_default is unset else entry.env_value_default
        override = entry.user_override
        value, origin = _assigned(override, latest)
        if origin and type(value) in SCALARS and (value != default or note.origin):
            baseline = note.baseline or baseline_of(module, key)
            note = Note(f"{origin} in process {os.getpid()}", value, baseline, False)
        read = override.get() if isinstance(override, ContextVar) else override
        if read is not unset and _differs(read, note.value if note.origin else default):
            note = note._replace(stays=True)
        if note.origin or note.stays:
            mail[name, key] = tuple(note)
    return mail


def _differs(value: Any, other: Any) -> bool:
    return bool(value != other) if type(value) in (*SCALARS, *CONTAINERS) else value is not other


def _assigned(override: Any, latest: Any) -> tuple[Any, object]:
    """The value that this thread has from an assignment, beneath any block, and its origin."""
    if latest and isinstance(override, Setting):
        found = override.assignment_in(current.get()) or shared.get(override)
        if found is None or found.kind != "assigned":
            return None, None
        return override.meaning(found.value), found.origin
    return latest or (None, None)
