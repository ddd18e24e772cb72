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

    origin: str | None  # of its assignment, if a scalar travels
    value: Any
    baseline: Any  # what the setting's default came from. Where the child's differs, a variable was set for the child
    stays: bool  # the parent read something else


notes: dict[tuple[str, str], Note] = {}  # from our parent, by module and key
torchs_variables: dict[str, dict[str, str]] = {}  # torch's, as each config module found them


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
