"""What to do once inductor's cache folder has turned out to be full, read-only or cleared."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from autopatch.core import cache_files, spare_folder

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def use_spare_folder(error: OSError, folder: str | None) -> None:
    """Inductor reads the variable at each use, so all that it writes from then on goes to the spare folder."""
    folder = folder or os.environ.get(_VARIABLE)  # its first use sets the variable
    if not folder:
        raise error
    os.environ[_VARIABLE] = spare_folder.in_place_of(folder, error, _VARIABLE)


def spare_lock_dir(folder: str) -> str:
    """Only the locks move, so that everything in the cache folder is still found."""
    error = OSError(errno.EACCES, "it is read-only")
    return os.path.join(spare_folder.in_place_of(os.path.dirname(folder), error, _VARIABLE, "locks"), "locks")


def prepare_second_build(message: str, loaders: dict[str, Any], loader: Any) -> bool:
    """Return False unless the cache folder has caused this error of a C++ build."""
    codecache = sys.modules["torch._inductor.codecache"]
    key = next((key for key, other in list(loaders.items()) if other is loader), None)
    if key is None:
        return False
    source = codecache.get_path(key, "main.cpp")[2]
    if not os.path.exists(source):  # the folder was cleared, or another build has moved on to the spare folder
        cache_files.warn(source, "gone")
        codecache._precompile_header.cache_clear()  # it may have been in that folder too
    elif error := spare_folder.error_in(message):
        use_spare_folder(error, None)
    else:
        return False
    loaders.pop(key, None)
    return True
