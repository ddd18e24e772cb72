"""Patch `inductor-cache-io`: a damaged or vanished file in inductor's cache folder is a miss.

Upstream: it trusts any file that exists. A library that a killed job left half-written then ends every later start with
"file too short" or SIGBUS.
Patch: check a file just where inductor asks whether it exists. Build once more if the folder is cleared meanwhile.
If the folder is full or read-only, go on in a temporary one.
Fallback: declines if one of those functions has changed shape.
Remove when: inductor validates what it loads.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from autopatch.core import cache_files
from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.stack import outside_caller

_CODECACHE = "torch._inductor.codecache"
_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# These hold the file's lock, so no other process is writing it.
_UNDER_FILE_LOCK = ("_worker_compile_cpp", "check_build")


def apply(codecache: Any, edits: Edits) -> None:
    expect(codecache, "_worker_compile_cpp")
    expect(sys.modules["torch._inductor.cpu_vec_isa"], "VecISA.check_build")
    edits.wrap(codecache, "CppBuilder.get_target_file_path", _target_if_whole)
    edits.wrap(codecache, "write", _write_whole, "content")
    edits.wrap(codecache, "write", _or_in_spare_folder)
    edits.wrap(codecache, "get_lock_dir", _or_in_spare_folder)
    edits.wrap(codecache, "CppCodeCache.load_async", _load_again_if_cleared, "main_code")


def apply_to_folder(cache_dir_utils: Any, edits: Edits) -> None:
    edits.wrap(cache_dir_utils, "cache_dir", _or_in_spare_folder)


def _or_in_spare_folder(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Inductor reads the variable at each use, so all that it writes from then on goes to the spare folder."""
    try:
        return wrapped(*args, **kwargs)
    except OSError as error:
        from autopatch.core import spare_folder

        folder = os.environ.get(_VARIABLE, "")
        if not folder or os.path.isabs(kwargs.get("specified_dir", "")):
            raise  # the user has named another place for this file
        os.environ[_VARIABLE] = spare_folder.in_place_of(folder, error, _VARIABLE)
    return wrapped(*args, **kwargs)


def _target_if_whole(wrapped: Any, builder: Any, args: Args, kwargs: Kwargs) -> Any:
    path = wrapped(*args, **kwargs)
    caller = outside_caller()
    if caller is not None and caller.f_code.co_name in _UNDER_FILE_LOCK and cache_files.is_damaged(path):
        os.remove(path)
    return path


def _write_whole(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    key, path = wrapped(*args, **kwargs)
    content = args[0] if args else kwargs["content"]
    if isinstance(content, str):  # bytes may be a model's weights
        _rewrite_if_cut_off(path, content)
    return key, path


def _load_again_if_cleared(wrapped: Any, cache_class: Any, args: Args, kwargs: Kwargs) -> Any:
    request = partial(wrapped, *args, **kwargs)
    return partial(_load_library, cache_class.cache, request(), request)


def _load_library(loaders: dict[str, Any], load: Any, request: Any) -> Any:
    codecache = sys.modules[_CODECACHE]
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


def apply_to_graphs(output_code: Any, edits: Edits) -> None:
    edits.wrap(output_code, "CompiledFxGraph.write_to_disk", _write_graph_whole)


def _write_graph_whole(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    path = wrapped(*args, **kwargs)
    _rewrite_if_cut_off(path, graph.source_code)
    return path


def _rewrite_if_cut_off(path: str, content: str) -> None:
    """Rewrite a generated file that was cut short. One with other text stays, since people edit them to debug."""
    whole = content.encode().rstrip()
    with suppress(FileNotFoundError), open(path, "rb") as file:
        found = file.read().rstrip(b"\0")
        if len(found) >= len(whole) or not whole.startswith(found):
            return
        cache_files.warn(path, "damaged")
    sys.modules[_CODECACHE].write_atomic(path, content, make_dirs=True)


def apply_to_best_configs(remote_cache: Any, edits: Edits) -> None:
    edits.wrap(remote_cache, "RemoteCache._backend_get", _config_if_whole, "key")


def _config_if_whole(wrapped: Any, cache: Any, args: Args, kwargs: Kwargs) -> Any:
    (key,) = *args, *kwargs.values()
    return None if key.endswith(".best_config") and cache_files.is_damaged(key) else wrapped(key)


def apply_to_cubins(heuristics: Any, edits: Edits) -> None:
    edits.wrap(heuristics, "StaticTritonCompileResult.reload_cubin_path", _cubin_if_whole)


def _cubin_if_whole(wrapped: Any, result: Any, args: Args, kwargs: Kwargs) -> None:
    """A cached graph loads its kernels from Triton's folder, without asking Triton."""
    wrapped(*args, **kwargs)
    if cache_files.is_damaged(path := result.kernel.cubin_path):
        with suppress(FileNotFoundError):  # another process has found it too
            os.remove(path)
        wrapped(*args, **kwargs)  # writes it again, or raises, and then the kernel is compiled
