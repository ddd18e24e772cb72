"""Removes or rewrites a file that a killed job has left half-written, before inductor uses it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from autopatch.core import cache_files
from autopatch.core.stack import outside_caller
from autopatch.core.steps import Step

# These hold the file's lock, so no other process is writing it.
_UNDER_FILE_LOCK = ("_worker_compile_cpp", "check_build")


def target_if_whole(*args: Any, **kwargs: Any) -> Step:
    path = yield
    caller = outside_caller()
    if caller is not None and caller.f_code.co_name in _UNDER_FILE_LOCK and cache_files.is_damaged(path):
        os.remove(path)
    return path


def rewrite_if_cut_off(path: str, content: str) -> None:
    """Rewrite a generated file that was cut short. One with other text stays, since people edit them to debug."""
    whole = content.encode().rstrip()
    try:
        with open(path, "rb") as file:
            found = file.read().rstrip(b"\0")
    except OSError:  # if inductor needs the file, it meets the same error
        return
    if len(found) < len(whole) and whole.startswith(found):
        cache_files.warn(path, "damaged")
        sys.modules["torch._inductor.codecache"].write_atomic(path, content, make_dirs=True)


def cubin_if_whole(result: Any, /, *args: Any, **kwargs: Any) -> Step:
    """A cached graph loads its kernels from Triton's folder, without asking Triton."""
    yield
    if cache_files.is_damaged(path := result.kernel.cubin_path):
        with suppress(FileNotFoundError):  # another process has found it too
            os.remove(path)
        yield  # this writes it again, or raises, and then the kernel is compiled
