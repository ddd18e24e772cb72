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
from autopatch.core.edits import Args, Edits, Kwargs, expect, load
from autopatch.core.stack import outside_caller

_CODECACHE = "torch._inductor.codecache"
_RECOVERY = "inductor.inductor_cache_io.recovery"
# These hold the file's lock, so no other process is writing it.
_UNDER_FILE_LOCK = ("_worker_compile_cpp", "check_build")


def apply(codecache: Any, edits: Edits) -> None:
    expect(codecache, "_worker_compile_cpp")
    expect(sys.modules["torch._inductor.cpu_vec_isa"], "VecISA.check_build")
    edits.wrap(codecache, "CppBuilder.get_target_file_path", _target_if_whole)
    edits.wrap(codecache, "write", _write_whole, "content")
    edits.wrap(codecache, "write", _or_in_spare_folder)
    edits.wrap(codecache, "get_lock_dir", _or_in_spare_folder)
    edits.wrap(codecache, "get_lock_dir", _writable_lock_dir)
    edits.wrap(codecache, "CppCodeCache.load_async", _load_or_build_again, "main_code")


def apply_to_folder(cache_dir_utils: Any, edits: Edits) -> None:
    edits.wrap(cache_dir_utils, "cache_dir", _or_in_spare_folder)


def _or_in_spare_folder(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # another thread may change it during the call
    try:
        return wrapped(*args, **kwargs)
    except OSError as error:
        if os.path.isabs(kwargs.get("specified_dir", "")):
            raise  # the user has named another place for this file
        load(_RECOVERY).use_spare_folder(error, folder)  # this raises if the spare folder is full too
    return _or_in_spare_folder(wrapped, instance, args, kwargs)


def _writable_lock_dir(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Inductor takes a file lock even to load a library that is built already."""
    folder = wrapped(*args, **kwargs)
    return folder if os.access(folder, os.W_OK) else load(_RECOVERY).spare_lock_dir(folder)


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


def _load_or_build_again(wrapped: Any, cache_class: Any, args: Args, kwargs: Kwargs) -> Any:
    request = partial(wrapped, *args, **kwargs)
    return partial(_load_library, cache_class.cache, request(), request)


def _load_library(loaders: dict[str, Any], loader: Any, request: Any) -> Any:
    try:
        return loader()
    except Exception as error:
        if not load(_RECOVERY).prepare_second_build(str(error), loaders, loader):
            raise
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
    try:
        with open(path, "rb") as file:
            found = file.read().rstrip(b"\0")
    except OSError:  # if inductor needs the file, it meets the same error
        return
    if len(found) < len(whole) and whole.startswith(found):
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
