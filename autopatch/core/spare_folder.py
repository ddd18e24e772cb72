"""A private folder for when a cache folder is full or read-only. It is removed when the process ends."""

from __future__ import annotations

import errno
import os
import shutil
import subprocess
import tempfile
from functools import cache
from multiprocessing.util import Finalize

from . import locks, log

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


def in_place_of(folder: str, error: OSError, variable: str, entry: str = "") -> str:
    """Return the spare folder if the error says that this folder is full or read-only. Otherwise raise the error."""
    if error.errno not in _CANNOT_WRITE:
        raise error
    try:
        spare = os.path.join(_private_folder(), variable.lower())
        os.makedirs(os.path.join(spare, entry), exist_ok=True)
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


def error_in(output: str) -> OSError | None:
    """Find in a compiler's output that it could not write a file."""
    return next((OSError(code, os.strerror(code)) for code in _CANNOT_WRITE if os.strerror(code) in output), None)


@cache
def _private_folder() -> str:
    folder = tempfile.mkdtemp(prefix="autopatch-cache-")
    # Unlike atexit, this runs in a child of multiprocessing too, and never in a fork of the process that made it.
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=-1)
    _remove_when_killed(folder)
    return folder


def _remove_when_killed(folder: str) -> None:
    """A signal skips Python's clean-up. So a shell waits on a pipe that closes when we and our forks have ended."""
    reading, _ = os.pipe()
    command = ["/bin/sh", "-c", 'exec 3<&0; (read -r line <&3; rm -rf -- "$0") >/dev/null 2>&1 &', folder]
    subprocess.run(command, stdin=reading, start_new_session=True, timeout=locks.SHORT_WAIT, check=True)
    os.close(reading)
