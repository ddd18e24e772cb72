"""A lasting folder for each user, for when a cache folder is full or read-only.

It repeats each cache folder's whole path. So caches that the user keeps apart stay apart, and every process can tell
from a file's path where its twin in the other folder would be.
"""

from __future__ import annotations

import errno
import os
import stat
import tempfile

from . import log

CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


def in_place_of(folder: str, error: OSError, variable: str, entry: str = "") -> str:
    """Return this folder's twin if the error says that it is full or read-only. Otherwise raise the error."""
    if error.errno not in CANNOT_WRITE:
        raise error
    try:
        root = _root()
        os.makedirs(root, mode=0o700, exist_ok=True)
        if not _is_private(root):
            raise PermissionError(errno.EACCES, f"another user owns {root}, or can write to it")
        fallback = _prefix() + os.path.abspath(folder).removeprefix(os.sep)
        if not _is_fallback(folder):
            os.makedirs(os.path.join(fallback, entry), exist_ok=True)
    except OSError as second:
        error.strerror = (
            f"{error.strerror}, and no temporary folder can be used ({second.strerror}). "
            f"Set {variable} to another folder"
        )
        raise error from second
    if _is_fallback(folder):
        error.strerror = f"{error.strerror}. Set {variable} to a folder that has room"
        raise error
    log.warn_once(
        f"cannot write to the cache folder {folder} ({error.strerror}), so new compiles go to {root}. "
        f"Free some space, or set {variable} to another folder.",
        topic=variable,
    )
    return fallback


def twin_of(path: str) -> str | None:
    """Return the same file or folder in the other one of the two folders, if it exists there."""
    path = os.path.abspath(path)
    try:
        twin = os.sep + path.removeprefix(_prefix()) if _is_fallback(path) else _prefix() + path.removeprefix(os.sep)
        return twin if os.path.exists(twin) and _is_private(_root()) else None
    except OSError:  # there is no temporary folder
        return None


def _root() -> str:
    return os.path.join(tempfile.gettempdir(), f"autopatch-cache-{os.geteuid()}")


def _prefix() -> str:
    """The twin of /data/cache is ROOT/for-data/cache, so neither path contains the other."""
    return os.path.join(_root(), "for-")


def _is_fallback(path: str) -> bool:
    return os.path.abspath(path).startswith(_prefix())


def _is_private(root: str) -> bool:
    """We load code from there, so nobody else may be able to change it. A link could lead anywhere."""
    found = os.lstat(root)
    others_can_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not others_can_write
