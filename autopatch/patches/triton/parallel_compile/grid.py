"""Asks a JITFunction for each config of a grid ahead of time, and hands it the results when it wants them."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from autopatch.core import events, options, versions
from autopatch.core.locks import SHORT_WAIT, Activity, run_locked, single_flight
from autopatch.core.steps import Args, Kwargs
from autopatch.patches.triton import describe, stock_parts, timing
from autopatch.patches.triton.progress import Progress

from . import background, compile_threads
from .compile_pool import CompilePool

# With any of these, someone watches the compiler or has code of their own in it, and sees what stock shows.
_KNOBS = {
    "runtime": ("jit_cache_hook", "add_stages_inspection_hook"),
    "compilation": ("listener", "dump_ir", "override", "use_ir_loc", "enable_asan"),
    "cache": ("manager_class",),
    "nvidia": ("dump_nvptx", "dump_ptxas_log"),
    "amd": ("dump_amdgcn",),
}
_VARIABLES = (
    "MLIR_ENABLE_DUMP",
    "MLIR_DUMP_PATH",
    "MLIR_ENABLE_TIMING",
    "MLIR_ENABLE_DIAGNOSTICS",
    "LLVM_IR_ENABLE_DUMP",
    "LLVM_ENABLE_TIMING",
    "TRITON_ENABLE_LLVM_DEBUG",
    "TRITON_REPRODUCER_PATH",
)
_STARTING = Activity("start of Triton", lambda holder: SHORT_WAIT, "Both build its driver, as on stock.")


def _triton() -> Any:
    return sys.modules["triton"]  # an import could wait for the thread that is importing it


class _Submitted(Exception):
    """Leaves the JITFunction's `run` before it caches a kernel or calls a hook."""


class GridCompile:
    """The compiles of one cold launch or warm-up."""

    def __init__(self, tuner: Any, args: Args, kwargs: Kwargs, launch: Any) -> None:
        self.tuner = tuner
        self.launch = launch  # None in a warm-up
        self.jit = stock_parts.jit_function(tuner)
        self.current_config: Any = None  # the one being timed
        self._args = args
        self._kwargs = kwargs
        self._ahead: list[Any] = []  # the configs that we have yet to ask for
        self._futures: dict[Any, Future[Any] | None] = {}
        self._request_errors: dict[int, Exception] = {}  # by id of the config
        self._pool: CompilePool | None = None  # while we are asking ahead
        self._why_serial = ""

    def plan(self, configs: Any) -> None:
        self._why_serial = why_serial(self.tuner)
        if self.jit is None:
            events.note_serial(describe.name(self.tuner), self._why_serial)
        self._ahead = [] if self._why_serial else list(configs)
        if any(hasattr(argument, "block_shape") for argument in (*self._args, *self._kwargs.values())):
            # A hook may give a tensor descriptor the block shape that is to be compiled.
            self._ahead = [config for config in self._ahead if not self._has_hook(config)]
            self._why_serial = self._why_serial or "a hook may change a tensor descriptor"

    def compile(self, stock: Callable[..., Any], src: Any, **keywords: Any) -> Any:
        """Stand in for the JITFunction's `compile`.

        No variable here may hold a future or an error. Its traceback holds this frame, and that cycle would keep the
        launch's tensors alive.
        """
        compile_it = partial(stock, src, **keywords)
        variables = _triton().compiler.compiler.get_cache_invalidating_env_vars()
        key = src.hash(), repr(keywords), repr(sorted(variables.items()))
        if self._pool is not None:
            if key not in self._futures:
                self._futures[key] = self._pool.submit(src, compile_it)
            raise _Submitted
        if id(self.current_config) in self._request_errors:
            raise self._request_errors.pop(id(self.current_config))
        if self._ahead:  # only now is it known that this tuner launches what it times
            self._off_the_device(self.compile_ahead)
        if _is_done(self._futures.get(key)) and (kernel := self._futures.pop(key).result()):  # type: ignore[union-attr]
            return kernel
        if self._why_serial:
            events.note_serial(describe.name(self.tuner), self._why_serial)
        return self._off_the_device(compile_it)

    def _off_the_device(self, compile_it: Callable[[], Any]) -> Any:
        return compile_it() if self.launch is None else self.launch.device_hold.step_aside(compile_it)

    def compile_ahead(self) -> None:
        configs = compile_threads.in_compile_order(self._ahead)
        self._ahead = []
        if not configs:
            return
        # If hashing fails, Triton leaves a placeholder as the hash. Nothing may be compiled under that.
        self.jit.cache_key  # noqa: B018
        timing.run_compiles(partial(self._compile_on_pool, configs))

    def _compile_on_pool(self, configs: list[Any]) -> None:
        progress = Progress(describe.name(self.tuner)) if self.launch is None else self.launch.progress
        progress.grid_size = progress.grid_size or len(configs)
        pool = CompilePool(len(configs), progress)
        try:
            self._pool = pool
            for config in configs:
                if not self._ask_for(config):
                    break
            if self.launch is not None:
                self._build_launcher(pool)
            if len(self._futures) > 1 and compile_threads.for_grid(len(configs)) == 1:
                events.note_serial(describe.name(self.tuner), "this rank's share of the CPUs or of the grid is one")
        finally:
            self._pool = None
            pool.shut_down()

    def _ask_for(self, config: Any) -> bool:
        """Begin this config's compile. Return False if the launch is at fault, so that all would fail."""
        try:
            if self.launch is None:
                self.tuner.fn.warmup(*self._args, **self._kwargs, **config.all_kwargs())
            else:
                self.tuner.fn.run(*self._args, **self._kwargs | {"warmup": True} | config.all_kwargs())
        except _Submitted:
            pass
        except Exception as error:
            if self.launch is None:
                raise
            stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            is_from_jit = self.jit.run.__code__ in stack
            # A heuristic may fail only because the config's hook has not run yet. The timing runs both.
            if is_from_jit or not self._has_hook(config):
                self._request_errors[id(config)] = error
            return not is_from_jit
        return True

    def _build_launcher(self, pool: CompilePool) -> None:
        """Up to Triton 3.6, the grid's launcher is C code. Build it while the last configs compile."""
        futures = list(filter(None, self._futures.values()))
        if not any(future.done() for future in futures):
            pool.wait_for_one()
        for future in futures:
            if future.done() and future.exception() is None and (kernel := future.result()) is not None:
                _triton().runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
                return

    def _has_hook(self, config: Any) -> bool:
        return bool(config.pre_hook or self.tuner.user_defined_pre_hook)

    def forget(self) -> None:
        """Drop the futures and errors, whose tracebacks would keep the launch's tensors alive."""
        self._futures.clear()
        self._request_errors.clear()


def _is_done(future: Future[Any] | None) -> bool:
    return future is not None and future.done()


def why_serial(tuner: Any) -> str:
    """Return the reason, or an empty string if the grid can compile in parallel."""
    triton = _triton()
    jit = stock_parts.jit_function(tuner)
    if options.current.compile_threads == 1:
        return "AUTOPATCH_COMPILE_THREADS=1"
    if not hasattr(triton.runtime, "_async_compile"):
        return "Triton 3.4 cannot compile on several threads"
    if jit is None:
        return "a wrapper other than triton.heuristics lies around the kernel"
    if versions.AMD_COMPILES_RACE.holds() and triton.runtime.driver.active.get_current_target().backend == "hip":
        return "before Triton 3.9, compiles for AMD GPUs on several threads can give other binaries"
    if triton.runtime._async_compile.active_mode.get() is not None:
        return "your AsyncCompileMode does the compiling"
    if not stock_parts.has_stock(tuner, "_bench"):
        return "the tuner's own _bench may skip configs"
    if jit.pre_run_hooks:
        return "the kernel has a pre-run hook"
    if not stock_parts.is_tritons_own(vars(jit).get("compile", triton.compiler.compile), "triton.compiler.compiler"):
        return "a library has replaced Triton's compile"
    for group, names in _KNOBS.items():
        for name in names:
            if getattr(getattr(triton.knobs, group), name, None):
                return f"triton.knobs.{group}.{name} is set"
    for name in _VARIABLES:
        if os.environ.get(name, "") not in ("", "0"):
            return f"{name} is set"
    return ""


def start_triton() -> None:
    """Before its first compile, Triton builds its driver and hashes itself. Do both at once, for all threads."""
    run_locked(single_flight(_start), _STARTING, _start)


@cache
def _start() -> None:
    runtime = _triton().runtime
    if hasattr(runtime.cache, "triton_key") and compile_threads.in_process() > 1:  # that name is from Triton 3.5
        hashing = background.start(runtime.cache.triton_key)
        try:
            runtime.driver.active.get_current_device()
        finally:
            if hashing is not None:
                hashing.join()  # if the hashing fails, Triton meets the same error when it needs the hash
