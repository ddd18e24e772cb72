"""Who called us."""

from __future__ import annotations

import sys
from types import FrameType


def caller() -> FrameType:
    """Return the frame that called the asking function. If C code such as `atexit` did, return the asker's own."""
    try:
        return sys._getframe(2)
    except ValueError:
        return sys._getframe(1)


def outside_caller(*passed: str) -> FrameType | None:
    """Return the nearest frame that belongs neither to autopatch nor to one of these modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("autopatch.", *passed)):
        frame = frame.f_back
    return frame
