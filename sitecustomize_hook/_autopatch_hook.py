"""All that runs at interpreter start: wait for `import torch` or `import triton`, then load autopatch.

Every interpreter pays for this file, so it imports only what `site` has already loaded.
PYTEST_DONT_REWRITE: pytest would warn that it was imported too early for that.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

first_pid = os.getpid()
is_forked_worker = False  # a supervisor that has not imported torch, such as gunicorn, has forked this process
armed = os.environ.get("AUTOPATCH", "").strip().lower() not in ("0", "false", "no", "off")


class Trigger:
    """Wraps the loader of torch or Triton. It does no more, since libraries look torch up without importing it."""

    searching = False  # Python holds its import lock around find_spec

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("torch", "triton") or not armed or self.searching or name in sys.modules:
            return None
        try:
            self.searching = True
            # Not importlib.util.find_spec: it may not be imported yet, and nothing may be imported under that lock.
            specs = (one.find_spec(name, path, target) for one in sys.meta_path[:] if hasattr(one, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = Loader(spec.loader)  # type: ignore[assignment]
        return spec


class Loader:
    def __init__(self, loader: "Any") -> None:
        self.loader: Any = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "loader"), name)

    def create_module(self, spec: "Any") -> "Any":
        load_autopatch()  # before the library is in sys.modules, so a bad option leaves nothing half-loaded
        return self.loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        if switch := load_autopatch():
            switch.exec_watched_module(self.loader, module)
        else:
            module.__loader__ = module.__spec__.loader = self.loader
            self.loader.exec_module(module)


def load_autopatch() -> "Any":
    """Import and install autopatch. Return None if the program has a module of its own by that name."""
    global armed, is_forked_worker
    from importlib import import_module
    from importlib.util import find_spec

    if "autopatch" not in sys.modules and not find_spec("autopatch"):  # only this file's folder is on the path
        folder = os.path.dirname(os.path.abspath(__file__))
        sys.path.append(os.path.dirname(folder) if os.path.basename(folder) == "sitecustomize_hook" else folder)
    spec = getattr(sys.modules["autopatch"], "__spec__", None) if "autopatch" in sys.modules else find_spec("autopatch")
    folders = getattr(spec, "submodule_search_locations", None) or ()
    if not any(os.path.isfile(os.path.join(place, "lifecycle", "switch.py")) for place in folders):
        if armed:
            hidden_by = getattr(spec, "origin", None) or "a module of that name"
            import_module("logging").getLogger("autopatch").warning("autopatch: off, because %s hides it", hidden_by)
        armed = False
        return None
    if armed:
        is_forked_worker = os.getpid() != first_pid
    switch = import_module("autopatch.lifecycle.switch")
    switch.install_for_hook()
    armed = False
    return switch


if armed:
    sys.meta_path.insert(0, Trigger())
    if "torch" in sys.modules or "triton" in sys.modules:  # an earlier .pth file imported it
        load_autopatch()
