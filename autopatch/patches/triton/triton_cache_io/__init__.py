"""Patch `triton-cache-io`: trouble with the cache folder does not kill a rank.

Upstream: it trusts any file that exists, so one that a dead node left empty ends every later start. EBUSY or ESTALE
from a network file system ends the launch, and so does another process that clears the folder.
Patch: a damaged entry is a miss. Retry those two errors for about a second, and a compile whose files have gone once.
If the folder is full or read-only, go on in a temporary one, and look for entries in both.
Triton writes each file atomically, so we never remove one.
Fallback: declines if FileCacheManager has changed shape.
Remove when: Triton validates its entries and retries.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import wrapt

from autopatch.core import cache_files
from autopatch.core.edits import Edits, later
from autopatch.core.errors import Declined

_FILES = "triton.triton_cache_io.files"


class _OsWithQuietCleanUp(wrapt.ObjectProxy):  # type: ignore[misc]
    """`os` for Triton's cache module, which removes a staging folder after the write has finished."""

    def removedirs(self, path: str) -> None:
        with suppress(OSError):
            os.removedirs(path)


def apply(triton: Any, edits: Edits) -> None:
    cache = triton.runtime.cache
    if getattr(cache, "os", None) is not os:
        raise Declined("triton.runtime.cache does not use os")
    edits.set(cache, "os", _OsWithQuietCleanUp(os))
    edits.wrap(cache, "FileCacheManager.__init__", later(_FILES, "open_folder"))
    edits.wrap(cache, "FileCacheManager.put", later(_FILES, "put"))
    edits.wrap(cache, "FileCacheManager.get_file", later(_FILES, "file_if_whole"), "filename")
    edits.wrap(cache, "FileCacheManager.get_group", later(_FILES, "group_if_whole"), "filename")
    edits.wrap(triton.compiler.compiler, "CompiledKernel.__init__", later(_FILES, "retrying"))
    edits.wrap(triton.runtime, "Autotuner.check_disk_cache", later(_FILES, "retrying"))
    _wrap_compile(triton, edits)


def _wrap_compile(triton: Any, edits: Edits) -> None:
    @edits.replacing(triton.compiler.compiler, "compile", "src")
    def compile_again_if_cleared(*args: Any, **kwargs: Any) -> Any:
        stock = compile_again_if_cleared.__wrapped__
        try:
            return stock(*args, **kwargs)
        except FileNotFoundError as error:
            if not edits.is_on or not str(error.filename).startswith(os.path.normpath(triton.knobs.cache.dir)):
                raise
            cache_files.warn(error.filename, "gone")
        return stock(*args, **kwargs)

    for module in (triton.compiler, triton):
        if module.compile is compile_again_if_cleared.__wrapped__:
            edits.set(module, "compile", compile_again_if_cleared)
