"""All that runs at interpreter start: wait for `import torch` or `import triton`, then load autopatch.

Every interpreter pays for this file, so it imports only what `site` has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

armed = os.environ.get("AUTOPATCH", "").strip().lower() not in ("0", "false", "no", "off")
watched = {"torch", "triton"}  # install() adds the patches' targets


class Trigger:
    """A finder that finds nothing itself. Libraries look torch up without importing it, so the work is the loader's."""

    searching = False  # Python holds its import lock around find_spec

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in watched or self.searching or name in sys.modules:
            return None
        self.searching = True
        try:
            # Not importlib.util.find_spec: it waits for the parent package, and with that lock held all imports hang.
            others: Any = list(sys.meta_path)
            for other in others:
                if hasattr(other, "find_spec") and (spec := other.find_spec(name, path, target)):
                    spec.loader = Loader(spec.loader) if hasattr(spec.loader, "exec_module") else spec.loader
                    return spec
        finally:
            self.searching = False


class Loader:
    def __init__(self, loader: "Any") -> None:
        self.loader: Any = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "loader"), name)

    def create_module(self, spec: "Any") -> "Any":
        if armed:  # before the library is in sys.modules, so a bad option leaves nothing half-loaded
            import_autopatch().install()
        return self.loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        import_autopatch().after_import(module)


def import_autopatch() -> "Any":
    from importlib import import_module
    from importlib.util import find_spec

    if "autopatch" not in sys.modules and not find_spec("autopatch"):  # only this file's folder is on the path
        folder = os.path.dirname(os.path.abspath(__file__))
        sys.path.append(os.path.dirname(folder) if os.path.basename(folder) == "sitecustomize_hook" else folder)
    return import_module("autopatch.lifecycle.switch")


finder: "Any" = Trigger()
if armed and __name__ == "_autopatch_hook":  # under its other name, install() has loaded it
    sys.meta_path.insert(0, finder)
    if "torch" in sys.modules or "triton" in sys.modules:  # an earlier .pth file imported it
        import_autopatch().install()
