"""All that runs at interpreter start: wait for `import torch` or `import triton`, then load autopatch.

Every interpreter pays for this file, so it imports only what `site` has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

armed = os.environ.get("AUTOPATCH", "").strip().lower() not in ("0", "false", "no", "off")


class Trigger:
    """A finder that finds nothing itself. Libraries look torch up without importing it, so the work is the loader's."""

    searching = False  # Python holds its import lock around find_spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in ("torch", "triton") or not armed or self.searching or name in sys.modules:
            return None
        from importlib.util import find_spec

        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = Loader(spec.loader)
        return spec


class Loader:
    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "loader"), name)

    def create_module(self, spec: "Any") -> "Any":
        # Before the library is in sys.modules: a bad option leaves nothing half-loaded, and no patch starts early.
        import_autopatch().before_import()
        return self.loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        import_autopatch().after_import(module)


def import_autopatch() -> "Any":
    from importlib import import_module
    from importlib.util import find_spec

    if find_spec("autopatch") is None:  # only the sitecustomize_hook folder is on the path
        folder = os.path.dirname(os.path.abspath(__file__))
        sys.path.append(os.path.dirname(folder) if os.path.basename(folder) == "sitecustomize_hook" else folder)
    return import_module("autopatch.lifecycle")


if armed:
    sys.meta_path.insert(0, Trigger())
    if "torch" in sys.modules or "triton" in sys.modules:  # an earlier .pth file imported it
        import_autopatch().before_import()
