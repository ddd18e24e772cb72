"""Who called us."""

from __future__ import annotations

import sys
from types import FrameType


def caller() -> FrameType:
    """Of the function that asks. If C code such as `atexit` or gevent called it, there is none: then its own frame."""
    try:
        return sys._getframe(2)
    except ValueError:
        return sys._getframe(1)


def outside_caller(*passed: str) -> FrameType | None:
    """The nearest frame of neither autopatch nor these modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("autopatch.", *passed)):
        frame = frame.f_back
    return frame
