"""Who called us."""

from __future__ import annotations

import os
import sys
from types import FrameType

_LIBRARIES = (
    "<frozen",
    os.path.dirname(os.__file__),
    os.path.join(sys.prefix, "bin"),  # of commands such as pytest
    *(path for path in map(str, sys.path) if path.endswith("-packages")),
)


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


def users_line() -> str:
    """Return the nearest line outside every installed package, or else the nearest outside torch, Triton and us."""
    nearest = frame = outside_caller("torch.", "triton.", "contextlib")
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None or str(frame.f_globals.get("__name__")).startswith("autopatch."):
        frame = nearest
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
