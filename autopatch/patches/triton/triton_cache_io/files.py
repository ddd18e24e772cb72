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

from autopatch.core import cache_files
from autopatch.core.edits import Args, Kwargs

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
    from autopatch.core import spare_folder

    folder, key = os.path.split(manager.cache_dir)
    if os.path.normpath(folder) == os.path.normpath(sys.modules["triton"].knobs.cache.dump_dir):
        raise error  # the user has asked for those files
    manager.cache_dir = os.path.join(spare_folder.in_place_of(folder, error, "TRITON_CACHE_DIR", key), key)


def file_if_whole(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    def look() -> Any:
        path = wrapped(*args, **kwargs)
        return None if path is None or cache_files.is_damaged(path) else path

    return retry(look)


def group_if_whole(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    (filename,) = *args, *kwargs.values()
    listing = manager.get_file(f"__grp__{filename}")

    def look() -> Any:
        with open(listing, "rb") as file:
            paths = json.load(file).get("child_paths") or {}
        for path in paths.values():
            # Up to Triton 3.7, a kernel whose binary has gone is still a hit.
            if cache_files.is_damaged(path) or (path.endswith((".cubin", ".hsaco")) and not os.path.exists(path)):
                return None
        return wrapped(filename)

    return None if listing is None else retry(look)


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
