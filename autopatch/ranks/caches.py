"""Patch `rank-caches` (AUTOPATCH_RANKS=mpmd): each rank has its own level in Triton's and inductor's cache folders.

The rank may become known, and the variables may be set, at any time. So the level is put right before each use.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from .. import AutopatchError, options
from ..edits import Edits, NotNeeded, expect_function
from . import identity

TRITON, INDUCTOR = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
# "rank,launcher's rank". It tells a rank's children, which have no process group, whose children they are.
_HANDED_DOWN = "_AUTOPATCH_CACHE_RANK"
_LEVEL = re.compile(r"[/\\]autopatch-rank-\d+(?=[/\\]|$)")


def require_rank() -> None:
    """Not at import: a launcher imports torch too, and has no rank."""
    if options.current.rank_mode == "mpmd" and _rank() is None:
        raise AutopatchError(
            "AUTOPATCH_RANKS=mpmd, but this process has no rank. Set AUTOPATCH_RANK, call init_process_group "
            "first, or start it with torchrun, srun or mpirun."
        )


def _rank() -> int | None:
    rank, launcher = identity.rank(), str(identity.launcher_rank())
    if options.current.rank is None and identity.process_group() is None:
        parents, _, parents_launcher = os.environ.get(_HANDED_DOWN, "").partition(",")
        if parents.isdecimal() and parents_launcher == launcher:
            rank = int(parents)
    return rank


def _place(variable: str, folder: str | None) -> str | None:
    rank = _rank()
    if folder and rank is not None:
        # An inherited level is this rank's own or its launcher's: replace it, never nest it.
        folder = os.environ[variable] = os.path.join(_LEVEL.sub("", folder) or os.sep, f"autopatch-rank-{rank}")
        os.environ[_HANDED_DOWN] = f"{rank},{identity.launcher_rank()}"
    return folder


def _begin(edits: Edits) -> None:
    if options.current.rank_mode != "mpmd":
        raise NotNeeded("AUTOPATCH_RANKS is not mpmd")
    edits.on_undo(_remove_levels)


def _remove_levels() -> None:
    os.environ.pop(_HANDED_DOWN, None)
    for variable in (TRITON, INDUCTOR):
        if variable in os.environ:
            os.environ[variable] = _LEVEL.sub("", os.environ[variable])


def _place_users_folders() -> None:
    for variable in (TRITON, INDUCTOR):
        _place(variable, os.environ.get(variable))


def _before(owner: Any, name: str, edits: Edits, action: Callable[[], None]) -> None:
    function = expect_function(owner, name)

    @edits.replacing(owner, name)
    def placed(*args: Any, **kwargs: Any) -> Any:
        if edits.active:
            action()
        return function(*args, **kwargs)


def apply_to_distributed(distributed: Any, edits: Edits) -> None:
    _begin(edits)
    _place_users_folders()
    if distributed.is_available():
        # The moment a rank without launcher's variables learns who it is, before it starts any child.
        c10d = distributed.distributed_c10d
        set_default = expect_function(c10d, "_update_default_pg")

        @edits.replacing(c10d, "_update_default_pg")
        def set_default_and_place(group: Any) -> None:
            set_default(group)
            if group is not None:
                os.environ[_HANDED_DOWN] = f"{_rank()},{identity.launcher_rank()}"
                _place_users_folders()


def apply_to_inductor(cache_dir_utils: Any, edits: Edits) -> None:
    _begin(edits)
    default = expect_function(cache_dir_utils, "default_cache_dir")

    def place() -> None:
        _place(INDUCTOR, os.environ.get(INDUCTOR) or default())
        _place(TRITON, os.environ.get(TRITON))

    place()
    _before(cache_dir_utils, "cache_dir", edits, place)


def apply_to_triton(triton: Any, edits: Edits) -> None:
    _begin(edits)
    knobs = triton.knobs.cache

    def place() -> None:
        folder = _place(TRITON, knobs.dir)
        if "dir" in vars(knobs):  # assigned in code, which outranks the variable
            knobs.dir = folder

    def require_and_place() -> None:
        require_rank()
        place()

    place()
    _before(triton.runtime.cache.FileCacheManager, "__init__", edits, require_and_place)
