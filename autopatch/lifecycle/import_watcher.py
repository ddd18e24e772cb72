"""Tells the registry when a patch's target module has run to its end.

The finder must not call `importlib.util.find_spec`, which waits for the parent package under Python's import lock. If
another thread is importing that package, every import in the process then hangs.
"""

from __future__ import annotations

import sys
from typing import Any

from . import modules, registry
from .catalog import PATCHES

_WATCHED = {"torch", "triton", *(name for patch in PATCHES for stage in patch.stages for name in stage.modules)}


class _Finder:
    is_searching = False  # Python holds its import lock around find_spec

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WATCHED or self.is_searching or name in sys.modules:
            return None
        try:
            self.is_searching = True
            spec = _ask_other_finders(name, path, target)
        finally:
            self.is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


def _ask_other_finders(name: str, path: Any, target: Any) -> Any:
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
            return spec
    return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        exec_watched_module(self._loader, module)


def exec_watched_module(loader: Any, module: Any) -> None:
    """Run the module with its real loader, and then apply the patches that were waiting for it."""
    module.__loader__ = loader
    module.__spec__.loader = loader
    name = module.__spec__.name
    try:
        modules.running.add(name)
        loader.exec_module(module)
    finally:
        modules.running.discard(name)
    modules.finished[name] = module
    registry.advance()


_finder = _Finder()


def start() -> None:
    """The finder stays for good: removing it could make another thread's import skip a finder."""
    if sys.meta_path[0] is not _finder:  # in front, we see a module after other libraries' hooks have changed it
        sys.meta_path.insert(0, _finder)
