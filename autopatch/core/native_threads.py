"""Threads of our own that never end, or that the program must not see."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable


def start_native_thread(function: Callable[[], object]) -> None:
    """Start a bare thread. Programs count and join each `threading.Thread`, and a greenlet would need gevent's hub."""
    start = _thread.start_new_thread
    if monkey := sys.modules.get("gevent.monkey"):
        start = monkey.get_original("_thread", "start_new_thread")
    start(function, ())
