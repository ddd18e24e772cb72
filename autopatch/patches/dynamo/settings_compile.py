"""Patch `settings-compile`: a worker's limits go with the function, and one compile sees one set of values.

Upstream: whichever thread misses the cache first compiles the function, under its own limits.
Patch: note the limits when `torch.compile` builds its callback. Each compile applies them, and freezes the settings.
Fallback: declines if CatchErrorsWrapper has changed shape.
Remove when: `settings-store` goes.
"""

from __future__ import annotations

import copy
import sys
import weakref
from functools import partial
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.patches.config.assignments import LIMITS
from autopatch.patches.config.discovery import require_per_context_settings
from autopatch.settings.handover import run_compile
from autopatch.settings.store import Override, Overrides, current

from . import frames

# The limits of each callback that torch.compile builds. They are not stored on it, since it is saved with its module.
carried: weakref.WeakKeyDictionary[Any, Overrides] = weakref.WeakKeyDictionary()


def apply(convert_frame: Any, edits: Edits) -> None:
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    limits = [expect(convert_frame, "config._config")[key].user_override for key in LIMITS]

    def note_limits(wrapped: Any, callback: Any, args: Args, kwargs: Kwargs) -> None:
        wrapped(*args, **kwargs)
        view = current.get()
        carried[callback] = {
            limit: Override(found.value, "function", found.origin)
            for limit in limits
            if (found := limit.assignment_in(view))
        }

    edits.on_undo(carried.clear)
    edits.wrap(convert_frame, "CatchErrorsWrapper.__init__", note_limits)
    edits.set(convert_frame.CatchErrorsWrapper, "__deepcopy__", _copy_with_limits)
    frames.wrap_miss(edits, _compile_with_limits)


def apply_to_inductor(compile_fx: Any, edits: Edits) -> None:
    """Also fix the settings of a compile that does not pass through dynamo."""
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    edits.wrap(compile_fx, "_compile_fx_inner", _compile_with_limits)


def _compile_with_limits(wrapped: Any, callback: Any, args: Args, kwargs: Kwargs) -> Any:
    limits = {} if callback is None else carried.get(callback, {})
    return run_compile(limits, partial(wrapped, *args, **kwargs))


def _copy_with_limits(callback: Any, memo: dict[int, Any]) -> Any:
    duplicate = memo[id(callback)] = object.__new__(type(callback))
    vars(duplicate).update(copy.deepcopy(vars(callback), memo))
    carried[duplicate] = carried.get(callback, {})
    return duplicate
