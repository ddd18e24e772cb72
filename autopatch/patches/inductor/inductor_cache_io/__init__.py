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

from autopatch.core import cache_files, fallback_folder
from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.core.steps import Step, with_arguments
from autopatch.patches import artifact_folders

from . import damaged_files, full_folder


def apply(codecache: Any, edits: Edits) -> None:
    expect(codecache, "_worker_compile_cpp", "GuardedCache._get_tmp_dir_for_key")
    expect(sys.modules["torch._inductor.cpu_vec_isa"], "VecISA.check_build")
    edits.wrap(codecache, "CppBuilder.get_target_file_path", damaged_files.target_if_whole)
    edits.wrap(codecache, "write", _write)
    edits.wrap(codecache, "get_lock_dir", full_folder.writable_lock_dir)
    edits.wrap(codecache, "GuardedCache.iterate_over_candidates", full_folder.graphs_of_both_folders)

    def load_or_build_again(cache_class: Any, /, main_code: str, *args: Any, **kwargs: Any) -> Step:
        request_again = partial(load_async.__wrapped__, cache_class, main_code, *args, **kwargs)
        return partial(_load_library, cache_class.cache, (yield), request_again)

    load_async = edits.wrap(codecache, "CppCodeCache.load_async", load_or_build_again)


def apply_to_folder(cache_dir_utils: Any, edits: Edits) -> None:
    edits.share(artifact_folders.artifact_folders, cache_dir_utils)
    edits.wrap(cache_dir_utils, "cache_dir", lambda: full_folder.write_or_move())


def apply_to_graphs(output_code: Any, edits: Edits) -> None:
    edits.wrap(output_code, "CompiledFxGraph.write_to_disk", _write_graph)


def apply_to_best_configs(remote_cache: Any, edits: Edits) -> None:
    edits.wrap(remote_cache, "RemoteCache._backend_get", _read_best_config)


def apply_to_cubins(heuristics: Any, edits: Edits) -> None:
    edits.wrap(heuristics, "StaticTritonCompileResult.reload_cubin_path", damaged_files.cubin_if_whole)


def _write(content: Any, *args: Any, **kwargs: Any) -> Step:
    has_own_place = os.path.isabs(kwargs.get("specified_dir", ""))  # the user has named another place for this file
    key, path = (yield) if has_own_place else (yield from full_folder.write_or_move())
    if isinstance(content, str):  # bytes may be a model's weights
        damaged_files.rewrite_if_cut_off(path, content)
    return key, path if has_own_place else full_folder.source_with_library(path)


def _write_graph(graph: Any, /, *args: Any, **kwargs: Any) -> Step:
    path = yield from full_folder.write_or_move()
    damaged_files.rewrite_if_cut_off(path, graph.source_code)
    return path


def _read_best_config(cache: Any, /, key: str) -> Step:
    if not key.endswith(".best_config"):
        return (yield)
    path = key if os.path.exists(key) else fallback_folder.twin_of(key) or key
    return None if cache_files.is_damaged(path) else (yield with_arguments(cache, path))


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
