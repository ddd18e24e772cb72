"""Arms autopatch where .pth files are not read: put this folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder


def run(name: str, folders: list[str]) -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(module)


here = os.path.dirname(os.path.realpath(__file__))
if "_autopatch_hook" not in sys.modules:
    run("_autopatch_hook", [here, os.path.dirname(here)])  # a wheel has it in the folder above

# Python imports only the first sitecustomize on the path, so run the one that this one hides.
places = [os.path.realpath(entry) for entry in sys.path]
if here in places:
    run("sitecustomize", [place for place in places[places.index(here) :] if place != here])
