"""Patch `inductor-cache-io`: a damaged or vanished file in inductor's cache folder is a miss.

Upstream: it trusts any file that exists. A library that a killed job left half-written then ends every later start with
"file too short" or SIGBUS.
Patch: check a file just where inductor asks whether it exists. Build once more if the folder is cleared meanwhile.
Fallback: declines if one of those functions has changed shape.
Remove when: inductor validates what it loads.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any

from autopatch.core import cache_files
from autopatch.core.edits import Edits, expect_function
from autopatch.core.stack import outside_caller

# These hold the file's lock, so no other process is writing it.
_UNDER_FILE_LOCK = ("_worker_compile_cpp", "check_build")


def for_libraries(cpp_builder: Any, edits: Edits) -> None:
    stock = expect_function(cpp_builder.CppBuilder, "get_target_file_path", "self")

    @edits.replacing(cpp_builder.CppBuilder, "get_target_file_path")
    def target(self: Any) -> Any:
        path = stock(self)
        caller = outside_caller()
        if caller is not None and caller.f_code.co_name in _UNDER_FILE_LOCK and cache_files.is_damaged(path):
            os.remove(path)
        return path


def for_sources(codecache: Any, edits: Edits) -> None:
    expect_function(codecache, "_worker_compile_cpp")
    stock_write = expect_function(codecache, "write", "content")
    stock_load = expect_function(codecache.CppCodeCache, "load_async", "main_code").__func__

    @edits.replacing(codecache, "write")
    def write(content: Any, *args: Any, **kwargs: Any) -> Any:
        key, path = stock_write(content, *args, **kwargs)
        if isinstance(content, str):  # bytes may be a model's weights
            _rewrite_if_cut_off(codecache, path, content)
        return key, path

    def load_async(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        request = partial(stock_load, cls, *args, **kwargs)
        return partial(_load_library, codecache, cls.cache, request(), request)

    edits.set(codecache.CppCodeCache, "load_async", classmethod(load_async))


def _load_library(codecache: Any, loaders: dict[str, Any], load: Any, request: Any) -> Any:
    try:
        return load()
    except Exception:
        keys = [key for key, loader in list(loaders.items()) if loader is load]
        source = codecache.get_path(keys[0], "main.cpp")[2] if keys else None
        if source is None or os.path.exists(source):
            raise
    cache_files.warn(source, "gone")
    loaders.pop(keys[0], None)
    codecache._precompile_header.cache_clear()  # it may have been in that folder too
    return request()()


def for_cached_graphs(output_code: Any, edits: Edits) -> None:
    stock = expect_function(output_code.CompiledFxGraph, "write_to_disk", "self")

    @edits.replacing(output_code.CompiledFxGraph, "write_to_disk")
    def write_to_disk(self: Any) -> Any:
        from torch._inductor import codecache

        path = stock(self)
        _rewrite_if_cut_off(codecache, path, self.source_code)
        return path


def _rewrite_if_cut_off(codecache: Any, path: str, content: str) -> None:
    """A file with other text stays: people edit generated code to debug it."""
    whole = content.encode().rstrip()
    with suppress(FileNotFoundError), open(path, "rb") as file:
        found = file.read().rstrip(b"\0")
        if len(found) >= len(whole) or not whole.startswith(found):
            return
        cache_files.warn(path, "damaged")
    codecache.write_atomic(path, content, make_dirs=True)


def for_best_configs(remote_cache: Any, edits: Edits) -> None:
    stock = expect_function(remote_cache.RemoteCache, "_backend_get", "self", "key")

    @edits.replacing(remote_cache.RemoteCache, "_backend_get")
    def get(self: Any, key: str) -> Any:
        return None if key.endswith(".best_config") and cache_files.is_damaged(key) else stock(self, key)


def for_cubins(heuristics: Any, edits: Edits) -> None:
    """A cached graph loads its kernels from Triton's folder, without asking Triton."""
    stock = expect_function(heuristics.StaticTritonCompileResult, "reload_cubin_path", "self")

    @edits.replacing(heuristics.StaticTritonCompileResult, "reload_cubin_path")
    def reload_cubin_path(self: Any) -> None:
        stock(self)
        if cache_files.is_damaged(path := self.kernel.cubin_path):
            with suppress(FileNotFoundError):  # another process has found it too
                os.remove(path)
            stock(self)  # writes it again, or raises, and then the kernel is compiled
