"""Patch `triton-cache-io`: a passing error of a network file system does not kill a rank."""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress
from typing import Any

from ..edits import Declined, Edits, expect_function

_PASSING = (errno.EBUSY, errno.ESTALE)
_PAUSES = (0.02, 0.1, 0.3, 0.6)


class _OsWithQuietCleanUp:
    """`os` for Triton's cache module, which removes a staging folder after the write has finished."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def removedirs(self, path: str) -> None:
        with suppress(OSError):
            os.removedirs(path)


def apply(triton: Any, edits: Edits) -> None:
    cache = triton.runtime.cache
    if getattr(cache, "os", None) is not os:
        raise Declined("triton.runtime.cache does not use os")
    edits.set(cache, "os", _OsWithQuietCleanUp())
    # Each of these can safely be run again from its start.
    for name in ("__init__", "put", "get_file", "get_group"):
        _retry(cache.FileCacheManager, name, edits)
    _retry(triton.compiler.compiler.CompiledKernel, "__init__", edits)
    _retry(triton.runtime.autotuner.Autotuner, "check_disk_cache", edits)


def _retry(owner: type, name: str, edits: Edits) -> None:
    method = expect_function(owner, name, "self")

    @edits.replacing(owner, name)
    def retried(*args: Any, **kwargs: Any) -> Any:
        for pause in _PAUSES:
            try:
                return method(*args, **kwargs)
            except OSError as error:
                if error.errno not in _PASSING:
                    raise
            time.sleep(pause)
        return method(*args, **kwargs)
