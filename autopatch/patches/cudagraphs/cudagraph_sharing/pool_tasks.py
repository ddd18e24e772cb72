"""Moves the outputs of a `ThreadPoolExecutor` task before its future resolves. Only a task that calls a graph pays."""

import sys
from concurrent.futures import Future
from types import FrameType
from typing import Any

from . import outputs, threads


def watch() -> None:
    """If this thread is running a pool task, arrange to hear of that task's end."""
    threads.here.may_be_in_new_task = False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "run" and frame.f_globals.get("__name__") == "concurrent.futures.thread":
            work_item = frame.f_locals.get("self")
            if hasattr(work_item, "future"):
                work_item.future = _TaskEnd(work_item.future)  # type: ignore[union-attr]
                return
        frame = frame.f_back


class _TaskEnd:
    """Stands in for the future in the pool's record of a running task. The pool calls one of these two methods."""

    def __init__(self, future: Future[Any]) -> None:
        self._futures = [future]  # we let go of it at the end, since an error's traceback leads back to us

    def set_result(self, result: Any) -> None:
        try:
            containers = threads.current().state[threads.CONTAINERS]
            for container in list(containers.values()):
                if container.tree_manager is not None:
                    outputs.end_task(container.tree_manager, result)
        except Exception as error:  # a device error, which whoever waits for the future must get
            self.set_exception(error)
        else:
            threads.here.may_be_in_new_task = True
            self._futures.pop().set_result(result)

    def set_exception(self, error: BaseException) -> None:
        threads.here.may_be_in_new_task = True
        self._futures.pop().set_exception(error)
