"""The wrappers of Triton's reads and writes in its cache folder."""

from __future__ import annotations

import errno
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import cache_files, spare_folder
from autopatch.core.edits import Args, Kwargs
from autopatch.patches import artifact_folders

_PASSING = (errno.EBUSY, errno.ESTALE)
_PAUSES = (0.02, 0.1, 0.3, 0.6)


def retrying(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    return retry(partial(wrapped, *args, **kwargs))


def open_folder(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> None:
    try:
        retry(partial(wrapped, *args, **kwargs))
    except OSError as error:
        _move_to_spare_folder(manager, error)


def put(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        return retry(partial(wrapped, *args, **kwargs))
    except OSError as error:
        _move_to_spare_folder(manager, error)  # this raises if the spare folder is the one that is full
    return put(wrapped, manager, args, kwargs)


def _move_to_spare_folder(manager: Any, error: OSError) -> None:
    """Move only this entry, so that everything else in the cache folder is still found."""
    folder, key = os.path.split(manager.cache_dir)
    dump_folder = sys.modules["triton"].knobs.cache.dump_dir
    if os.path.normpath(folder) == os.path.normpath(dump_folder) or artifact_folders.contain(folder):
        raise error  # the user has asked for those files to be there
    manager.cache_dir = os.path.join(spare_folder.in_place_of(folder, error, "TRITON_CACHE_DIR", key), key)


def file_if_whole(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    def look() -> Any:
        path = wrapped(filename)
        if path is None or cache_files.is_damaged(path):
            path = spare_folder.twin_of(os.path.join(manager.cache_dir, filename))
            return None if path is None or cache_files.is_damaged(path) else path
        return path

    (filename,) = *args, *kwargs.values()
    return retry(look)


def group_if_whole(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """A group is a kernel's files. Its listing names them by absolute paths."""
    (filename,) = *args, *kwargs.values()
    own = os.path.join(manager.cache_dir, f"__grp__{filename}")
    for listing in filter(None, (own, spare_folder.twin_of(own))):
        listed = _read_listing(listing)
        # The cache folder may have been moved since the listing was written.
        beside = {name: os.path.join(os.path.dirname(listing), name) for name in listed}
        for paths in (listed, beside):
            if paths and _are_whole(paths):
                if listing is own and paths is listed and (found := retry(partial(wrapped, filename))):
                    return found
                if all(map(os.path.exists, paths.values())):
                    return paths
    return None


def _read_listing(path: str) -> dict[str, str]:
    """A listing that is missing, damaged or unreadable is a miss."""

    def read() -> Any:
        if cache_files.is_damaged(path):
            return {}
        with open(path, "rb") as file:
            return json.load(file).get("child_paths") or {}

    try:
        return dict(retry(read))
    except (OSError, ValueError):
        return {}


def _are_whole(paths: dict[str, str]) -> bool:
    """Up to Triton 3.7, a kernel whose binary has gone is still a hit."""
    binaries = [path for path in paths.values() if path.endswith((".cubin", ".hsaco"))]
    return all(map(os.path.exists, binaries)) and not any(map(cache_files.is_damaged, paths.values()))


def retry(call: Callable[[], Any]) -> Any:
    """Retry a call after a passing error of a network file system. It must be safe to run again from its start."""
    for pause in _PAUSES:
        try:
            return call()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(pause)
    return call()
