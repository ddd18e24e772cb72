"""Patch `settings-compile`: a worker's limits go with the function, and one compile sees one set of values.

Upstream: whichever thread misses the cache first compiles the function, under its own limits.
Patch: note the limits when `torch.compile` builds its callback. frames.py applies them, and freezes the settings.
Fallback: declines if CatchErrorsWrapper has changed shape.
Remove when: `settings-store` goes.
"""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.patches.config.assignments import LIMITS
from autopatch.patches.config.discovery import require_per_context_settings
from autopatch.settings.store import Override, Overrides, current

# By the callback that torch.compile builds. Not on it, since a compiled module is saved with its callback.
carried: weakref.WeakKeyDictionary[Any, Overrides] = weakref.WeakKeyDictionary()


def carry_with_callbacks(convert_frame: Any, edits: Edits) -> None:
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    expect(convert_frame, "CatchErrorsWrapper", "config")
    callback = convert_frame.CatchErrorsWrapper
    init = expect_function(callback, "__init__", "self")
    limits = [convert_frame.config._config[key].user_override for key in LIMITS]
    edits.on_undo(carried.clear)

    @edits.replacing(callback, "__init__")
    def init_with_limits(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        view = current.get()
        carried[self] = {
            limit: Override(found.value, "function", found.origin)
            for limit in limits
            if (found := limit.assignment_in(view))
        }

    edits.set(callback, "__deepcopy__", _copy_with_limits)


def _copy_with_limits(callback: Any, memo: dict[int, Any]) -> Any:
    duplicate = memo[id(callback)] = object.__new__(type(callback))
    vars(duplicate).update(copy.deepcopy(vars(callback), memo))
    carried[duplicate] = carried.get(callback, {})
    return duplicate
