"""Patch `settings-compile`: one compile sees one set of values.

Upstream: no other thread can change what a compile reads. With `settings-store`, the main thread can.
Patch: each compile reads a copy of the shared values, which is made as it begins.
Fallback: declines if dynamo's `_compile` has changed shape.
Remove when: `settings-store` goes.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core.edits import Edits
from autopatch.patches.config.discovery import require_per_context_settings
from autopatch.settings.handover import with_fixed_values

from . import frames


def apply(convert_frame: Any, edits: Edits) -> None:
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    frames.wrap_compile(edits, with_fixed_values)


def apply_to_inductor(compile_fx: Any, edits: Edits) -> None:
    """Also fix the settings of a compile that does not pass through dynamo."""
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    edits.wrap(compile_fx, "_compile_fx_inner", with_fixed_values)
