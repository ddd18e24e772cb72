"""Patch `fork-guard`: a child that was forked during another thread's compile gets an error, and does not hang.

Upstream: the child has dynamo's lock, or that of a half-imported module, held by a thread that it lacks.
Patch: in the child, taking such a lock raises. Compiling there is not safe, since the compiler's state is half changed.
Warm calls work as before.
Fallback: declines if Python's locks for imports have changed shape.
Remove when: torch handles a fork during a compile.
"""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any, NoReturn

from autopatch.core.edits import Edits
from autopatch.core.errors import AutopatchError
from autopatch.core.locks import after_fork
from autopatch.core.shapes import expect


def apply(torch: Any, edits: Edits) -> None:
    module_locks = expect(sys.modules["importlib._bootstrap"], "_module_locks")

    def in_child() -> None:
        if edits.is_on:
            _guard_compiles()
            _guard_imports(module_locks)

    after_fork(in_child)


def _guard_compiles() -> None:
    convert_frame: Any = sys.modules.get("torch._dynamo.convert_frame")
    lock = getattr(convert_frame, "compile_lock", None)
    if lock is None or type(lock) is _LostLock:
        return
    if lock.acquire(False):
        lock.release()
    else:
        convert_frame.compile_lock = _LostLock()


def _guard_imports(module_locks: dict[str, Any]) -> None:
    """A thread's first compile imports much of torch. Half an import of torch cannot be mended, but one of ours can."""
    locks = [lock for reference in list(module_locks.values()) if (lock := reference())]
    lost = [lock for lock in locks if lock.owner not in (None, get_ident())]
    in_torch = {lock.owner for lock in lost if lock.name.partition(".")[0] in ("torch", "triton")}
    for lock in lost:
        if lock.owner in in_torch:
            lock.acquire = _refuse
        elif lock.name.startswith("autopatch."):
            del module_locks[lock.name]
            sys.modules.pop(lock.name, None)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise AutopatchError(
        "this process cannot compile, because it was forked while another thread was compiling or importing torch. "
        "Let the warm-up end before the fork, for example by joining its thread, or warm up in each child."
    )


class _LostLock:
    acquire = __enter__ = __exit__ = _refuse

    def _is_owned(self) -> bool:
        return False
