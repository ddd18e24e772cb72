"""Moves inductor to a temporary folder after a write has failed, and finds what either folder has."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any

from autopatch.core import cache_files, fallback_folder
from autopatch.core.steps import Step, pass_on, with_arguments
from autopatch.patches import artifact_folders

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def write_or_move(step: Callable[[], Step] = pass_on) -> Step:
    while True:
        folder = os.environ.get(_VARIABLE)  # another thread may change it during the write
        try:
            return (yield from step())
        except OSError as error:
            _move(error, folder)  # this raises if the temporary folder is the one that is full


def _move(error: OSError, folder: str | None = None) -> None:
    """Inductor reads the variable at each use, so all that it writes from now on goes to the temporary folder."""
    folder = folder or os.environ.get(_VARIABLE)  # inductor's first use sets the variable
    if not folder or artifact_folders.contain(folder):
        raise error
    os.environ[_VARIABLE] = fallback_folder.in_place_of(folder, error, _VARIABLE)


def writable_lock_dir(*args: Any, **kwargs: Any) -> Step:
    """Inductor takes a file lock even to load a library that is built already. We cannot wrap that write."""

    def make_and_try() -> Step:
        folder = yield
        if not os.access(folder, os.W_OK) and not artifact_folders.contain(folder):
            tempfile.NamedTemporaryFile(dir=folder).close()
        return folder

    return write_or_move(make_and_try)


def move_if_linker_could_not_write(output: str, source: str) -> bool:
    """A compiler's output may also name such an error for a file of its own, which is no reason to move."""
    if artifact_folders.contain(source):
        return False
    library = _library_of(source)
    lines = [line for line in output.splitlines() if library in line or "final link failed" in line]
    for code in fallback_folder.CANNOT_WRITE:
        if any(os.strerror(code) in line for line in lines):
            _move(OSError(code, os.strerror(code)))
            return True
    return False


def source_with_library(source: str) -> str:
    """Inductor looks for a library beside its source. So return the other folder's source if only that is built."""
    if not source.endswith(".cpp") or os.path.exists(_library_of(source)) or artifact_folders.contain(source):
        return source
    library = fallback_folder.twin_of(_library_of(source))
    if library is None or cache_files.is_damaged(library):
        return source
    return fallback_folder.twin_of(source) or source


def _library_of(source: str) -> str:
    return source.removesuffix(".cpp") + ".so"


def graphs_of_both_folders(cache_class: Any, /, local: bool, remote_cache: Any, key: str) -> Step:
    """This serves both inductor's graph cache and AOTAutograd's. Each returns an iterator over its entries."""
    entries = yield
    if folder := local and fallback_folder.twin_of(cache_class._get_tmp_dir_for_key(key)):
        in_twin = type(cache_class.__name__, (cache_class,), {"_get_tmp_dir_for_key": staticmethod(lambda _: folder)})
        return itertools.chain(entries, (yield with_arguments(in_twin, True, None, key)))
    return entries
