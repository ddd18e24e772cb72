"""What a child does with its parent's settings."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from autopatch.core.edits import Edits, load
from autopatch.patches.config.discovery import is_kept_apart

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
    if not is_kept_apart(module):
        torchs_variables[module.__name__] = {
            name: text for name, text in os.environ.items() if name.startswith("TORCH")
        }
        if notes:
            load("config.settings_children.defaults").fill(module, edits)


def receive() -> None:
    mail = getattr(sys.modules.get("multiprocessing"), MAILBOX, {})
    notes.update((place, Note(*note)) for place, note in mail.items())
