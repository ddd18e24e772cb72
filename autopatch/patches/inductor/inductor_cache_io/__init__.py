"""Patch `inductor-cache-io`: a damaged file in inductor's cache folder is a miss, and a full folder fails no compile.

Upstream: it trusts any file that exists. A library that a killed job left half-written then ends every later start with
"file too short" or SIGBUS. A write that fails ends the compile.
Patch: check a file just where inductor asks whether it exists (damaged_files.py). After a write has failed, go on in a
temporary folder, and look for entries in both (full_folder.py). Build once more if the folder is cleared meanwhile.
Fallback: declines if one of those functions has changed shape.
Remove when: inductor validates what it loads.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

from autopatch.core import cache_files, spare_folder
from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.patches import artifact_folders

from . import damaged_files, full_folder


def apply(codecache: Any, edits: Edits) -> None:
    expect(codecache, "_worker_compile_cpp", "GuardedCache._get_tmp_dir_for_key")
    expect(sys.modules["torch._inductor.cpu_vec_isa"], "VecISA.check_build")
    edits.wrap(codecache, "CppBuilder.get_target_file_path", damaged_files.target_if_whole)
    edits.wrap(codecache, "write", _write, "content")
    edits.wrap(codecache, "get_lock_dir", full_folder.writable_lock_dir)
    edits.wrap(codecache, "CppCodeCache.load_async", _load_or_build_again, "main_code")
    edits.wrap(codecache, "GuardedCache.iterate_over_candidates", full_folder.graphs_of_both_folders, "local")


def apply_to_folder(cache_dir_utils: Any, edits: Edits) -> None:
    edits.share(artifact_folders.artifact_folders, cache_dir_utils)
    edits.wrap(cache_dir_utils, "cache_dir", _make_folder)


def apply_to_graphs(output_code: Any, edits: Edits) -> None:
    edits.wrap(output_code, "CompiledFxGraph.write_to_disk", _write_graph)


def apply_to_best_configs(remote_cache: Any, edits: Edits) -> None:
    edits.wrap(remote_cache, "RemoteCache._backend_get", _read_best_config, "key")


def apply_to_cubins(heuristics: Any, edits: Edits) -> None:
    edits.wrap(heuristics, "StaticTritonCompileResult.reload_cubin_path", damaged_files.cubin_if_whole)


def _make_folder(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    return full_folder.write_or_move(partial(wrapped, *args, **kwargs))


def _write(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    write = partial(wrapped, *args, **kwargs)
    has_own_place = os.path.isabs(kwargs.get("specified_dir", ""))  # the user has named another place for this file
    key, path = write() if has_own_place else full_folder.write_or_move(write)
    content = args[0] if args else kwargs["content"]
    if isinstance(content, str):  # bytes may be a model's weights
        damaged_files.rewrite_if_cut_off(path, content)
    return key, path if has_own_place else full_folder.source_with_library(path)


def _write_graph(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    path = full_folder.write_or_move(partial(wrapped, *args, **kwargs))
    damaged_files.rewrite_if_cut_off(path, graph.source_code)
    return path


def _read_best_config(wrapped: Any, cache: Any, args: Args, kwargs: Kwargs) -> Any:
    (key,) = *args, *kwargs.values()
    if not key.endswith(".best_config"):
        return wrapped(key)
    path = key if os.path.exists(key) else spare_folder.twin_of(key) or key
    return None if cache_files.is_damaged(path) else wrapped(path)


def _load_or_build_again(wrapped: Any, cache_class: Any, args: Args, kwargs: Kwargs) -> Any:
    request = partial(wrapped, *args, **kwargs)
    return partial(_load_library, cache_class.cache, request(), request)


def _load_library(loaders: dict[str, Any], loader: Any, request: Any) -> Any:
    codecache = sys.modules["torch._inductor.codecache"]
    try:
        return loader()
    except Exception as error:
        key = next((key for key, other in list(loaders.items()) if other is loader), None)
        if key is None:
            raise
        source = codecache.get_path(key, "main.cpp")[2]
        if not os.path.exists(source):  # the folder was cleared, or another build has moved on to the temporary one
            cache_files.warn(source, "gone")
            codecache._precompile_header.cache_clear()  # it may have been in that folder too
        elif not full_folder.move_if_linker_could_not_write(str(error), source):
            raise
        loaders.pop(key, None)
    return request()()
