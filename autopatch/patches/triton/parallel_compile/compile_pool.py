"""Runs Triton's `compile` in two halves: code generation on the launching thread, and the backend's stages on a pool.

Code generation runs the user's `constexpr_function`s, and up to Triton 3.6 it edits `warnings.filters`. The stages
after it are native code and `ptxas`, and take most of the time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from autopatch.core import locks
from autopatch.core.locks import after_fork
from autopatch.patches.triton.progress import Progress

from . import background, compile_threads

_running: set[Future[Any]] = set()  # of all launches
after_fork(_running.clear)


class _Generated(BaseException):
    """Leaves Triton's `compile` once it has the IR module. Not an Exception, which it would take for an error."""


class CompilePool:
    """The compile threads of one launch. They end before the launch times anything, so the program never sees them."""

    def __init__(self, grid_size: int, progress: Progress) -> None:
        self._progress = progress
        self._size = compile_threads.for_grid(grid_size)
        self._size_in_process = compile_threads.in_process()
        self._mine: set[background.Job] = set()
        self._driver = sys.modules["triton"].runtime.driver.active
        self._device = self._driver.get_current_device()

    def submit(self, src: Any, compile_it: Callable[[], Any]) -> Future[Any] | None:
        """Return a future for the kernel. Return None if no thread can start, as after the main script has ended."""
        try:
            return self._ended(_until_generated(src, compile_it), None)  # it was in the cache folder
        except _Generated as generated:
            return self._submit_stages(src, compile_it, *generated.args)
        except Exception as error:
            return self._ended(None, error)

    def _ended(self, kernel: Any, error: Exception | None) -> Future[Any]:
        """The error's traceback holds the frame of `submit`, so that frame must not hold the future."""
        self._progress.compiled += 1
        future = Future[Any]()
        if error is None:
            future.set_result(kernel)
        else:
            future.set_exception(error)
        return future

    def _submit_stages(self, src: Any, compile_it: Callable[[], Any], module: Any, context: Any) -> Future[Any] | None:
        unused = [module]

        def hand_out_once(*args: Any) -> Any:
            if not unused:
                raise _Generated
            return unused.pop()

        def run_stages() -> Any:
            # From Triton 3.9 a stage asks for the current device's properties. A new thread begins on device 0.
            # We do not ask for its device first, because without torch that would make a context there.
            if self._device and hasattr(self._driver, "set_current_device"):
                self._driver.set_current_device(self._device)
            try:
                src.make_ir = hand_out_once
                return compile_it()
            except _Generated:
                return None  # `triton-cache-io` is starting over, but the stages have changed the module
            finally:
                del src.make_ir
                if hasattr(context, "disable_multithreading"):  # as Triton 3.5 does, or a later fork could hang
                    context.disable_multithreading()

        self._wait_for_room()
        future = background.start(run_stages)
        if future is not None:
            self._mine.add(future)
            _running.add(future)
        return future

    def _wait_for_room(self) -> None:
        """Wait if too many compiles are running. A launch that has none running never waits."""
        _running.difference_update([future for future in list(_running) if future.done()])
        self._collect()
        if len(self._mine) >= self._size or len(_running) >= self._size_in_process:
            self.wait_for_one()

    def wait_for_one(self) -> bool:
        """Wait until one of our compiles ends. Return False if none is running, or after the deadline."""
        for _ in range(int(locks.LONG_WAIT) + 1 if self._mine else 0):
            wait(self._mine, 1, FIRST_COMPLETED)
            if self._collect():
                return True
        return False

    def _collect(self) -> int:
        done = {future for future in self._mine if future.done()}
        for job in done:
            job.join()
        self._mine -= done
        _running.difference_update(done)
        self._progress.compiled += len(done)
        self._progress.speak_if_due()
        return len(done)

    def shut_down(self) -> None:
        """Wait for our compiles. If one misses the deadline, the launching thread compiles that config itself."""
        try:
            self._wait_for_all()
        except KeyboardInterrupt:  # a running compile cannot be stopped. A second Ctrl-C leaves it behind
            self._wait_for_all()
            raise

    def _wait_for_all(self) -> None:
        while self.wait_for_one():
            pass


def _until_generated(src: Any, compile_it: Callable[[], Any]) -> Any:
    make_ir = src.make_ir

    def make_ir_and_leave(*args: Any) -> Any:
        raise _Generated(make_ir(*args), args[-1])  # the last is the MLIR context, which owns the module

    try:
        src.make_ir = make_ir_and_leave
        return compile_it()
    finally:
        del src.make_ir
