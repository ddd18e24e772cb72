"""Runs one function on a thread of its own, as the caller would have run it."""

from __future__ import annotations

import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from autopatch.core.locks import SHORT_WAIT, Lock

_FOR_UNLIMITED_STACK = 2**30  # bytes of address space. Only the pages that are used take memory
_lock = Lock()


class Job(Future[Any]):
    thread: threading.Thread

    def join(self) -> None:
        """Wait for the thread to end, so that the program does not see it any more."""
        self.thread.join(SHORT_WAIT)


def start(function: Callable[[], Any]) -> Job | None:
    """Return None if no thread can start, as when the interpreter is shutting down."""
    job = Job()
    # It is a daemon thread, unlike a pool's. A process that is exiting does not wait for a kernel that nobody wants.
    job.thread = threading.Thread(
        target=copy_context().run, args=(_run, [job], function), name="autopatch-compile", daemon=True
    )
    try:
        _start_with_large_stack(job.thread)
    except RuntimeError:
        return None
    return job


def _run(jobs: list[Job], function: Callable[[], Any]) -> None:
    """An error's traceback holds this frame. So the frame must let go of the job, or they would form a cycle."""
    try:
        result = function()
    except BaseException as error:
        jobs.pop().set_exception(error)
    else:
        jobs.pop().set_result(result)


@_lock.guard
def _start_with_large_stack(thread: threading.Thread) -> None:
    """LLVM recurses deeply. Under `ulimit -s unlimited`, a new thread would get a stack of only 2 MB."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    wanted = _FOR_UNLIMITED_STACK if limit == resource.RLIM_INFINITY else min(limit, _FOR_UNLIMITED_STACK)
    programs_own = threading.stack_size(wanted)
    try:
        threading.stack_size(max(wanted, programs_own))
        thread.start()
    finally:
        threading.stack_size(programs_own)
