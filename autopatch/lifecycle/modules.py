"""Tells whether a module has run to its end, and never makes a lazy one load."""

from __future__ import annotations

import sys
from types import ModuleType

from autopatch.core import versions

# Our loader notes these, since Python marks a module as finished too late for us, and a lazy one too early.
running: set[str] = set()
finished: dict[str, ModuleType] = {}


def has_run(name: str) -> bool:
    module = sys.modules.get(name)
    if module is None or name in running or type(module).__name__ == "_LazyModule":
        return False
    if name in versions.TESTED and not versions.loaded(name):
        return False  # it only shares its name with torch or Triton
    return finished.get(name) is module or not getattr(getattr(module, "__spec__", None), "_initializing", False)
