"""Patch `triton-cache-io`: trouble with the cache folder does not kill a rank.

Upstream: it trusts any file that exists, so one that a dead node left empty ends every later start. EBUSY or ESTALE
from a network file system ends the launch, and so does another process that clears the folder.
Patch: a damaged entry is a miss. Retry those two errors for about a second, and a compile whose files have gone once.
Triton writes each file atomically, so we never remove one.
Fallback: declines if FileCacheManager has changed shape.
Remove when: Triton validates its entries and retries.
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import wrapt

from autopatch.core import cache_files
from autopatch.core.edits import Declined, Edits, expect_function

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
    _wrap_opening(cache.FileCacheManager, edits)
    _wrap_in_retry(cache.FileCacheManager, "put", edits)
    _wrap_lookups(cache.FileCacheManager, edits)
    _wrap_in_retry(triton.compiler.compiler.CompiledKernel, "__init__", edits)
    _wrap_compile(triton, edits)
    expect_function(triton.runtime.Autotuner, "check_disk_cache")  # autotuner.py retries that


def for_rank_caches(triton: Any, edits: Edits) -> None:
    from autopatch.patches.distributed import rank_caches

    rank_caches.apply_to_triton(triton, edits)
    _wrap_opening(triton.runtime.cache.FileCacheManager, edits)


def _wrap_opening(manager_class: type, edits: Edits) -> None:
    stock = expect_function(manager_class, "__init__", "self")

    @edits.replacing(manager_class, "__init__")
    def open_folder(*args: Any, **kwargs: Any) -> Any:
        if "rank-caches" in open_folder.patches:
            from autopatch.patches.distributed import rank_caches

            rank_caches.before_triton_opens()
        call = partial(stock, *args, **kwargs)
        return retry(call) if "triton-cache-io" in open_folder.patches else call()


def _wrap_lookups(manager_class: type, edits: Edits) -> None:
    stock_file = expect_function(manager_class, "get_file", "self", "filename")
    stock_group = expect_function(manager_class, "get_group", "self", "filename")

    def file_if_whole(manager: Any, filename: str) -> Any:
        path = stock_file(manager, filename)
        return None if path is None or cache_files.is_damaged(path) else path

    def group_if_whole(manager: Any, filename: str) -> Any:
        listing = file_if_whole(manager, f"__grp__{filename}")
        if listing is None:
            return None
        with open(listing, "rb") as file:
            paths = json.load(file).get("child_paths") or {}
        for path in paths.values():
            # Up to Triton 3.7, a kernel whose binary has gone is still a hit.
            if cache_files.is_damaged(path) or (path.endswith((".cubin", ".hsaco")) and not os.path.exists(path)):
                return None
        return stock_group(manager, filename)

    edits.replacing(manager_class, "get_file")(lambda self, filename: retry(partial(file_if_whole, self, filename)))
    edits.replacing(manager_class, "get_group")(lambda self, filename: retry(partial(group_if_whole, self, filename)))


def _wrap_compile(triton: Any, edits: Edits) -> None:
    stock = expect_function(triton.compiler.compiler, "compile", "src")

    @edits.replacing(triton.compiler.compiler, "compile")
    def compile_again_if_cleared(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except FileNotFoundError as error:
            if not str(error.filename).startswith(os.path.normpath(triton.knobs.cache.dir)):
                raise
            cache_files.warn(error.filename, "gone")
        return stock(*args, **kwargs)

    for module in (triton.compiler, triton):
        if module.compile is stock:
            edits.set(module, "compile", compile_again_if_cleared)


def _wrap_in_retry(owner: type, name: str, edits: Edits) -> None:
    stock = expect_function(owner, name, "self")
    edits.replacing(owner, name)(lambda *args, **kwargs: retry(partial(stock, *args, **kwargs)))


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
