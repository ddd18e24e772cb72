"""Patch `rank-caches`: under AUTOPATCH_RANKS=mpmd, each rank has its own cache folders.

Upstream: ranks share Triton's and inductor's folders, where the last to write a tuning result wins.
Patch: add a level for the rank. The rank may become known, and the variables may be set, at any time, so the level is
put right before each use.
Fallback: declines if `cache_dir` or `get_triton_dir` has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from autopatch.core import ranks
from autopatch.core.edits import Edits
from autopatch.core.shapes import expect_function
from autopatch.core.steps import Step
from autopatch.patches import artifact_folders

TRITON = "TRITON_CACHE_DIR"
INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_LEVEL = re.compile(r"[/\\]autopatch-rank-\d+(?=[/\\]|$)")


def _with_level(folder: str) -> str:
    if artifact_folders.contain(folder):
        return folder
    # torch.compiler.precompile makes a private folder, and raises if Triton does not use exactly that one.
    if (rank := ranks.own_or_parents_rank()) is None or os.path.basename(folder).startswith("torch_precompile_"):
        return folder
    os.environ[ranks.HANDED_DOWN] = f"{rank},{ranks.launcher_rank()}"
    # An inherited level is this rank's own or its launcher's: replace it, never nest it.
    folder, found = _LEVEL.subn(lambda level: f"{level[0][0]}autopatch-rank-{rank}", folder)
    return folder if found else os.path.join(folder, f"autopatch-rank-{rank}")


def _place_variables() -> None:
    """An unset TRITON_CACHE_DIR stays unset: inductor then keeps its Triton kernels in its own folder."""
    for variable in (TRITON, INDUCTOR):
        if folder := os.environ.get(variable):
            os.environ[variable] = _with_level(folder)


def _begin(edits: Edits) -> None:
    edits.on_undo(_remove_levels)
    _place_variables()


def _remove_levels() -> None:
    os.environ.pop(ranks.HANDED_DOWN, None)
    for variable in (TRITON, INDUCTOR):
        if variable in os.environ:
            os.environ[variable] = _LEVEL.sub("", os.environ[variable])


def apply(distributed: Any, edits: Edits) -> None:
    _begin(edits)
    if distributed.is_available():
        edits.wrap(distributed.distributed_c10d, "_update_default_pg", _learn_rank)


def _learn_rank(*args: Any, **kwargs: Any) -> Step:
    """This is where a rank without a launcher's variables learns who it is, before it starts any child."""
    yield
    if ranks.process_group():
        os.environ[ranks.HANDED_DOWN] = f"{ranks.rank()},{ranks.launcher_rank()}"
        _place_variables()


def apply_to_inductor(cache_dir_utils: Any, edits: Edits) -> None:
    _begin(edits)
    edits.share(artifact_folders.artifact_folders, cache_dir_utils)
    default = expect_function(cache_dir_utils, "default_cache_dir")

    def place() -> None:
        os.environ[INDUCTOR] = os.environ.get(INDUCTOR) or default()
        _place_variables()

    def place_and_answer(*args: Any, **kwargs: Any) -> Step:
        place()
        return (yield)

    edits.wrap(cache_dir_utils, "cache_dir", place_and_answer)
    place()  # for modules that took `cache_dir` before install()


def apply_to_triton(triton: Any, edits: Edits) -> None:
    _begin(edits)
    edits.wrap(type(triton.knobs.cache), "get_triton_dir", _default_folder)
    edits.wrap(triton.runtime.cache, "FileCacheManager.__init__", _open_own_folder)


def _default_folder(knobs: Any, /, dirname: str, *args: Any, **kwargs: Any) -> Step:
    folder = yield
    return _with_level(folder) if dirname == "cache" else folder


def _open_own_folder(*args: Any, **kwargs: Any) -> Step:
    ranks.require_rank_for_mpmd()
    _place_variables()
    if "dir" in vars(knobs := sys.modules["triton"].knobs.cache):  # assigned in code, which outranks the variable
        knobs.dir = _with_level(knobs.dir)
    return (yield)
