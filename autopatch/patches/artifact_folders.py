"""While inductor saves or loads an artifact, its cache folder is the folder that the user has named for that."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs

_in_use: list[str] = []


def contain(path: str) -> bool:
    """Whether the path lies in such a folder. No patch may send those files anywhere else."""
    return any(f"{os.path.abspath(path)}/".startswith(f"{folder}/") for folder in _in_use.copy())


def artifact_folders(cache_dir_utils: Any, edits: Edits) -> None:
    edits.wrap(cache_dir_utils, "temporary_cache_dir", _note_folder, "directory")
    user = sys.modules.get("torch._inductor.standalone_compile")
    if getattr(user, "temporary_cache_dir", None) is cache_dir_utils.temporary_cache_dir.__wrapped__:
        edits.set(user, "temporary_cache_dir", cache_dir_utils.temporary_cache_dir)  # imported before install()


@contextmanager
def _note_folder(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Iterator[None]:
    (folder,) = map(os.path.abspath, (*args, *kwargs.values()))
    _in_use.append(folder)
    try:
        with wrapped(*args, **kwargs):
            yield
    finally:
        _in_use.remove(folder)
