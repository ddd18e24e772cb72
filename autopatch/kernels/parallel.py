"""Patch `parallel-compile`: a cold kernel's grid compiles on several threads, before anything is timed.

The caller asks Triton for each config, which hands the compile to whatever is in the place of its AsyncCompileMode.
So heuristics and caches stay on the caller's thread, and the others only compile.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

from ..core import options, ranks
from ..core.cpus import usable_cpus
from ..core.locks import after_fork
from . import timing

MOST_THREADS = 16
# With any of these, someone watches the compiler, and sees what stock shows.
_KNOBS = {
    "runtime": ("jit_cache_hook", "jit_post_compile_hook", "add_stages_inspection_hook"),
    "compilation": ("listener", "dump_ir", "override", "use_ir_loc"),
    "autotuning": ("listener",),
    "nvidia": ("dump_nvptx", "dump_ptxas_log"),
    "amd": ("dump_amdgcn",),
}
_VARIABLES = (
    *("MLIR_ENABLE_DUMP", "MLIR_DUMP_PATH", "MLIR_ENABLE_TIMING", "MLIR_ENABLE_DIAGNOSTICS"),
    *("LLVM_IR_ENABLE_DUMP", "LLVM_ENABLE_TIMING", "TRITON_ENABLE_LLVM_DEBUG", "TRITON_REPRODUCER_PATH"),
)

_helpers: set[threading.Thread] = set()  # of all launches
after_fork(_helpers.clear)


def _triton() -> Any:
    return sys.modules["triton"]  # an import could wait for the thread that is importing it


class _Noted(Exception):
    """Leaves Triton's `run` before it can cache an unfinished kernel."""


class _Compiles:
    """Stands where Triton's AsyncCompileMode would."""

    def __init__(self, aside: Callable[[], Any]) -> None:
        self.wanted: dict[Any, tuple[Callable[[], Any], list[Callable[[Any], None]]]] | None = {}
        self.failed: dict[Any, Exception] = {}
        self._aside, self._thread = aside, threading.get_ident()

    def submit(self, key: Any, compile: Callable[[], Any], keep: Callable[[Any], None], *_: object) -> Any:
        if self.wanted is not None:
            self.wanted.setdefault(key, (compile, []))[1].append(keep)
            raise _Noted
        if key in self.failed:
            raise self.failed.pop(key)
        with self._aside() if self._thread == threading.get_ident() else nullcontext():
            keep(kernel := compile())
        return kernel


@contextmanager
def compiled(
    tuner: Any, configs: Any, arguments: tuple[Any, ...], request: Callable[..., Any], aside: Any
) -> Iterator[None]:
    """Inside this, each config is compiled or raises what its compile did, or else compiles in `with aside()`.

    `aside` is None if nothing will be launched.
    """
    slot = getattr(getattr(_triton().runtime, "_async_compile", None), "active_mode", None)  # from Triton 3.5
    jit = _jit_function(tuner)
    if jit is None or (slot and slot.get()):
        yield
        return
    compiles, ahead = _Compiles(aside or nullcontext), []
    if options.current.compile_threads != 1 and not _is_watched(jit):
        # A hook runs only before a launch, and may give a tensor descriptor the block shape that is to be compiled.
        may_change = any(hasattr(argument, "block_shape") for argument in arguments)
        ahead = [c for c in configs if not (may_change and (c.pre_hook or tuner.user_defined_pre_hook))]
    token = slot and slot.set(compiles)
    try:
        for config in _from_this_ranks_share(ahead):
            with suppress(Exception):  # the timing will meet any error again, in its place
                request(**config.all_kwargs())
        wanted, compiles.wanted = compiles.wanted or {}, None
        if wanted:
            with timing.compiling():
                _compile_all(wanted, compiles.failed, len(ahead), will_launch=aside is not None)
        if slot and len(ahead) == len(configs) and not compiles.failed and configs:
            token = slot.reset(token)  # nothing is left, and a hook may want the place for a mode of its own
        yield
    finally:
        compiles.failed.clear()  # their tracebacks hold the arguments
        if token:
            slot.reset(token)  # type: ignore[union-attr]


def _compile_all(wanted: dict[Any, Any], failed: dict[Any, Exception], grid_size: int, *, will_launch: bool) -> None:
    driver, queue, mine = _triton().runtime.driver.active, deque(wanted.items()), list[threading.Thread]()
    device, target = driver.get_current_device(), driver.get_current_target()
    expected = _triton().runtime.errors.PTXASError, _triton().compiler.errors.CompileTimeAssertionFailure
    needs_launcher = iter([will_launch])

    def compile_one() -> None:
        with suppress(Exception):  # the queue is empty, or the timing compiles this one again and raises as stock does
            key, (compile, keepers) = queue.popleft()
            try:
                kernel = compile()
            except expected as error:
                failed[key] = error
                return
            for keep in keepers:
                keep(kernel)
            if next(needs_launcher, False):  # up to Triton 3.6 this compiles C code, which serves the whole grid
                driver.launcher_cls(kernel.src, kernel.metadata)

    def help_out() -> None:
        with suppress(Exception):
            if driver.get_current_device() != device:  # code generation asks for this thread's
                driver.set_current_device(device)
            while queue and driver.get_current_target() == target:
                compile_one()

    pool_size = _pool_size()
    # More would compile what the next rank is compiling.
    most = min(pool_size, -(-grid_size // _ranks_sharing())) - 1
    try:
        while queue:
            _helpers.difference_update([thread for thread in list(_helpers) if not thread.is_alive()])
            with suppress(RuntimeError):  # no thread can start
                while len(mine) < min(most, len(wanted) - 1) and len(_helpers) < pool_size - 1 and len(queue) > 1:
                    (thread := threading.Thread(target=help_out, name="autopatch-compile")).start()
                    mine.append(thread)
                    _helpers.add(thread)
            compile_one()
    finally:
        queue.clear()  # after Ctrl-C
        for thread in mine:
            thread.join()
        _helpers.difference_update(mine)


@cache
def _start_triton() -> None:
    """Before its first compile Triton builds its driver and hashes itself, for half a second each. Do both at once."""
    with suppress(Exception), ThreadPoolExecutor(1) as pool:  # the launch will meet any error again
        pool.submit(_triton().runtime.cache.triton_key)
        _triton().runtime.driver.active.get_current_device()


def _pool_size() -> int:
    return options.current.compile_threads or max(1, min(usable_cpus() // ranks.on_host(), MOST_THREADS))


def _ranks_sharing() -> int:
    return 1 if options.current.rank_mode == "mpmd" or ranks.rank() is None else ranks.on_host()


def _from_this_ranks_share(configs: list[Any]) -> list[Any]:
    """Ranks start at different places, so that each finds most of the grid in the cache folder."""
    sharing = _ranks_sharing()
    start = (ranks.rank() or 0) % sharing * len(configs) // sharing
    return configs[start:] + configs[:start]


def _is_watched(jit: Any) -> bool:
    knobs = (getattr(getattr(_triton().knobs, group), name, None) for group, names in _KNOBS.items() for name in names)
    return (
        bool(jit.pre_run_hooks) or any(knobs) or any(os.environ.get(name, "") not in ("", "0") for name in _VARIABLES)
    )


def _jit_function(tuner: Any) -> Any:
    """None where something lies between that might launch although it is asked only to compile."""
    runtime, inner = _triton().runtime, tuner.fn
    while type(inner) is runtime.Heuristics:
        inner = inner.fn
    return inner if getattr(getattr(inner, "run", None), "__func__", None) is runtime.JITFunction.run else None


def device_of(tuner: Any, *, in_parallel: bool) -> Any:
    """A kernel that needs no driver counts as on the first."""
    if _jit_function(tuner) is None:
        return 0
    if in_parallel and _pool_size() > 1:
        _start_triton()
    return _triton().runtime.driver.active.get_current_device()
