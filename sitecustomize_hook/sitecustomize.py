"""Arms autopatch where .pth files are not read: put this folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder

import _autopatch_hook  # noqa: F401


def run_the_one_we_hide() -> None:
    """Python imports only the first sitecustomize on the path."""
    here = os.path.dirname(os.path.realpath(__file__))
    places = [os.path.realpath(entry) for entry in sys.path]
    later = [place for place in places[places.index(here) :] if place != here] if here in places else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


run_the_one_we_hide()
