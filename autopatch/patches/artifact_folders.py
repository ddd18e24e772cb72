"""While inductor saves or loads an artifact, its cache folder is the folder that the user has named for that."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.steps import Step

_in_use: list[str] = []


def contain(path: str) -> bool:
    """Whether the path lies in such a folder. No patch may send those files anywhere else."""
    return any(f"{os.path.abspath(path)}/".startswith(f"{folder}/") for folder in _in_use.copy())


def artifact_folders(cache_dir_utils: Any, edits: Edits) -> None:
    edits.wrap(cache_dir_utils, "temporary_cache_dir", _note_folder)


def _note_folder(directory: str, *args: Any, **kwargs: Any) -> Step:
    return _while_in_use(os.path.abspath(directory), (yield))


@contextmanager
def _while_in_use(folder: str, block: Any) -> Iterator[None]:
    _in_use.append(folder)
    try:
        with block:
            yield
    finally:
        _in_use.remove(folder)
