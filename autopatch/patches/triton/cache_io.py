"""Patch `triton-cache-io`: a passing error of a network file system does not kill a rank.

Upstream: EBUSY or ESTALE from the cache folder ends the launch, even in the clean-up after a finished write.
Patch: retry those two for about a second, and ignore a failed clean-up.
Fallback: declines if FileCacheManager has changed shape.
Remove when: Triton retries them.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import wrapt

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
    for name in ("put", "get_file", "get_group"):
        _wrap_in_retry(cache.FileCacheManager, name, edits)
    _wrap_in_retry(triton.compiler.compiler.CompiledKernel, "__init__", edits)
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
