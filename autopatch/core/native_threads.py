"""Threads of our own that never end, or that the program must not see."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable


def start_native_thread(function: Callable[[], object]) -> None:
    """Not a `threading.Thread`: programs count and join those. Not a greenlet either, which needs its starter's hub."""
    start = _thread.start_new_thread
    if monkey := sys.modules.get("gevent.monkey"):
        start = monkey.get_original("_thread", "start_new_thread")
    start(function, ())
