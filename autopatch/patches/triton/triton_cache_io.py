"""Patch `triton-cache-io`: trouble with the cache folder does not kill a rank.

Upstream: it trusts any file that exists, so one that a dead node left empty ends every later start. EBUSY or ESTALE
from a network file system ends the launch, and so does another process that clears the folder.
Patch: a damaged entry is a miss. Retry those two errors for about a second, and a compile whose files have gone once.
If the folder is full or read-only, go on in a temporary one.
Triton writes each file atomically, so we never remove one.
Fallback: declines if FileCacheManager has changed shape.
Remove when: Triton validates its entries and retries.
"""

from __future__ import annotations

import errno
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import wrapt

from autopatch.core import cache_files
from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.errors import Declined

_PASSING = (errno.EBUSY, errno.ESTALE)
_PAUSES = (0.02, 0.1, 0.3, 0.6)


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
    edits.wrap(cache, "FileCacheManager.__init__", _open)
    edits.wrap(cache, "FileCacheManager.put", _put)
    edits.wrap(cache, "FileCacheManager.get_file", _file_if_whole, "filename")
    edits.wrap(cache, "FileCacheManager.get_group", _group_if_whole, "filename")
    edits.wrap(triton.compiler.compiler, "CompiledKernel.__init__", _retry)
    edits.wrap(triton.runtime, "Autotuner.check_disk_cache", _retry)
    _wrap_compile(triton, edits)


def _retry(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    return retry(partial(wrapped, *args, **kwargs))


def _open(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> None:
    try:
        retry(partial(wrapped, *args, **kwargs))
    except OSError as error:
        _move_to_spare_folder(manager, error)


def _put(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        return retry(partial(wrapped, *args, **kwargs))
    except OSError as error:
        _move_to_spare_folder(manager, error)
    return wrapped(*args, **kwargs)


def _move_to_spare_folder(manager: Any, error: OSError) -> None:
    """Only this entry moves, so all that the folder has already is still found."""
    from autopatch.core import spare_folder

    folder, key = os.path.split(manager.cache_dir)
    if os.path.normpath(folder) == os.path.normpath(sys.modules["triton"].knobs.cache.dump_dir):
        raise error  # the user has asked for those files
    manager.cache_dir = os.path.join(spare_folder.in_place_of(folder, error, "TRITON_CACHE_DIR"), key)
    os.makedirs(manager.cache_dir, exist_ok=True)


def _file_if_whole(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    def look() -> Any:
        path = wrapped(*args, **kwargs)
        return None if path is None or cache_files.is_damaged(path) else path

    return retry(look)


def _group_if_whole(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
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


def retry(call: Callable[[], Any]) -> Any:
    """For calls that can safely be run again from their start."""
    for pause in _PAUSES:
        try:
            return call()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(pause)
    return call()
