"""A private folder for when a cache folder is full or read-only. It is removed when the process ends."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from functools import cache
from multiprocessing.util import Finalize

from . import log

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM)


def in_place_of(folder: str, error: OSError, variable: str) -> str:
    """Return the spare folder if the error says that this folder is full or read-only. Otherwise raise the error."""
    if error.errno not in _CANNOT_WRITE:
        raise error
    try:
        spare = os.path.join(_private_folder(), variable.lower())
        os.makedirs(spare, exist_ok=True)
    except OSError as second:
        error.strerror = f"{error.strerror}, and no temporary folder can be made. Set {variable} to another folder"
        raise error from second
    if folder.startswith(spare):
        error.strerror = f"{error.strerror}. Set {variable} to a folder that has room"
        raise error
    log.warn_once(
        f"cannot write to the cache folder {folder} ({error.strerror}), so new compiles are kept only until this "
        f"process ends. Free some space, or set {variable} to another folder.",
        topic=variable,
    )
    return spare


@cache
def _private_folder() -> str:
    folder = tempfile.mkdtemp(prefix="autopatch-cache-")
    # Unlike atexit, this runs in a child of multiprocessing too, and never in a fork of the process that made it.
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=-1)
    return folder
