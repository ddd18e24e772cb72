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

import errno
import json
import os
import sys
import time
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from autopatch.core import cache_files, fallback_folder
from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.shapes import expect
from autopatch.core.steps import Step, make_wrapper
from autopatch.patches import artifact_folders

_TRANSIENT = (errno.EBUSY, errno.ESTALE)
_PAUSES = (0.02, 0.1, 0.3, 0.6)  # seconds


def apply(triton: Any, edits: Edits) -> None:
    cache = triton.runtime.cache
    if getattr(cache, "os", None) is not os:
        raise Declined("triton.runtime.cache does not use os")
    expect(triton.knobs.cache, "dir", "dump_dir")
    edits.set(cache, "os", _os_with_quiet_clean_up())
    edits.wrap(cache, "FileCacheManager.__init__", _open_folder)
    edits.wrap(cache, "FileCacheManager.put", _put)
    edits.wrap(cache, "FileCacheManager.get_file", _file_if_whole)
    edits.wrap(cache, "FileCacheManager.get_group", _group_if_whole)
    edits.wrap(triton.compiler.compiler, "CompiledKernel.__init__", _retrying)
    edits.wrap(triton.runtime, "Autotuner.check_disk_cache", _retrying)
    edits.wrap(triton.compiler.compiler, "compile", _compile_again_if_cleared)


def _os_with_quiet_clean_up() -> Any:
    """Triton removes a staging folder after its write has finished. If that fails, the file is still whole."""

    def removedirs(path: str) -> None:
        with suppress(OSError):
            os.removedirs(path)

    module: Any = ModuleType("os")
    module.__getattr__ = partial(getattr, os)
    module.removedirs = removedirs
    return module


def _retrying(*args: Any, **kwargs: Any) -> Step:
    """Retry a call after a transient error of a network file system. It must be safe to run again from its start."""
    for pause in _PAUSES:
        try:
            return (yield)
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return (yield)


def _compile_again_if_cleared(src: Any, *args: Any, **kwargs: Any) -> Step:
    try:
        return (yield)
    except FileNotFoundError as error:
        if not str(error.filename).startswith(os.path.normpath(sys.modules["triton"].knobs.cache.dir)):
            raise
        cache_files.warn(error.filename, "gone")
    return (yield)


def _open_folder(manager: Any, /, *args: Any, **kwargs: Any) -> Step:
    try:
        yield from _retrying()
    except OSError as error:
        _move_to_fallback_folder(manager, error)


def _put(manager: Any, /, *args: Any, **kwargs: Any) -> Step:
    while True:
        try:
            return (yield from _retrying())
        except OSError as error:
            _move_to_fallback_folder(manager, error)  # this raises if the fallback folder is the one that is full


def _move_to_fallback_folder(manager: Any, error: OSError) -> None:
    """Move only this entry, so that everything else in the cache folder is still found."""
    folder, key = os.path.split(manager.cache_dir)
    dump_folder = sys.modules["triton"].knobs.cache.dump_dir
    if os.path.normpath(folder) == os.path.normpath(dump_folder) or artifact_folders.contain(folder):
        raise error  # the user has asked for those files to be there
    manager.cache_dir = os.path.join(fallback_folder.in_place_of(folder, error, "TRITON_CACHE_DIR", key), key)


def _file_if_whole(manager: Any, /, filename: str, *args: Any, **kwargs: Any) -> Step:
    path = yield from _retrying()
    if path is None or cache_files.is_damaged(path):
        path = fallback_folder.twin_of(os.path.join(manager.cache_dir, filename))
        return None if path is None or cache_files.is_damaged(path) else path
    return path


def _group_if_whole(manager: Any, /, filename: str, *args: Any, **kwargs: Any) -> Step:
    """A group is a kernel's files. Its listing names them by absolute paths."""
    own = os.path.join(manager.cache_dir, f"__grp__{filename}")
    for listing in filter(None, (own, fallback_folder.twin_of(own))):
        listed = _read_listing(listing)
        # The cache folder may have been moved since the listing was written.
        beside = {name: os.path.join(os.path.dirname(listing), name) for name in listed}
        for paths in (listed, beside):
            if paths and _are_whole(paths):
                if listing is own and paths is listed and (found := (yield from _retrying())):
                    return found
                if all(map(os.path.exists, paths.values())):
                    return paths
    return None


def _read_listing(path: str) -> dict[str, str]:
    """A listing that is missing, damaged or unreadable is a miss."""

    def read() -> Any:
        if cache_files.is_damaged(path):
            return {}
        with open(path, "rb") as file:
            return json.load(file).get("child_paths") or {}

    try:
        return dict(make_wrapper(read, [_retrying])())
    except (OSError, ValueError):
        return {}


def _are_whole(paths: dict[str, str]) -> bool:
    """Up to Triton 3.7, a kernel whose binary has gone is still a hit."""
    binaries = [path for path in paths.values() if path.endswith((".cubin", ".hsaco"))]
    return all(map(os.path.exists, binaries)) and not any(map(cache_files.is_damaged, paths.values()))
