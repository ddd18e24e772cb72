"""Who called us."""

from __future__ import annotations

import sys
from types import FrameType


def outside_caller(*passed: str) -> FrameType | None:
    """The nearest frame of neither autopatch nor these modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("autopatch.", *passed)):
        frame = frame.f_back
    return frame
