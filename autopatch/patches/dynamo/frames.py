"""The two functions that every frame compile passes: one before dynamo's `compile_lock`, and one under it.

Dynamo reads the Python stack there. So a patch wraps them through this file, which keeps our frames out of its sight.
"""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from autopatch.core import stack
from autopatch.core.edits import Args, Edits, Kwargs, Wrapper, expect

CONVERT_FRAME = "torch._dynamo.convert_frame"
_OUR_FOLDER = os.path.dirname(os.path.dirname(stack.__file__)) + os.sep
_SKIPPED_BY_DYNAMO = 4  # frames that `log_dynamo_start` leaves out by itself, its own included


def wrap_miss(edits: Edits, wrapper: Wrapper) -> None:
    """Wrap a cache miss, outside `compile_lock`. The wrapper gets torch.compile's callback, and then the frame."""
    edits.share(stacks, sys.modules[CONVERT_FRAME])
    edits.wrap(sys.modules[CONVERT_FRAME], "CatchErrorsWrapper.__call__", wrapper, "frame")


def wrap_conversion(edits: Edits, wrapper: Wrapper) -> None:
    """Wrap a frame's compile, under `compile_lock`. The wrapper gets the frame, even one that dynamo then skips."""
    edits.share(stacks, sys.modules[CONVERT_FRAME])
    edits.wrap(sys.modules[CONVERT_FRAME], "ConvertFrameAssert.__call__", wrapper, "frame")


def stacks(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame.decorators, "_nonrecursive_disable_wrapper_code", "get_nonrecursive_disable_wrapper")
    edits.wrap(convert_frame, "ConvertFrameAssert.__call__", _show_caller, "frame")
    edits.wrap(convert_frame.exc, "filter_stack", _drop_our_frames, "stack")
    if hasattr(convert_frame, "log_dynamo_start"):  # from torch 2.9
        edits.wrap(convert_frame, "log_dynamo_start", _skip_our_frames, "code", "skip")


def as_called_by(caller: FrameType | None, function: Any) -> Any:
    """Dynamo recognises `disable(recursive=False)` by its caller's frame, so we must show it that frame again."""
    decorators = sys.modules[CONVERT_FRAME].decorators
    is_disabling = caller is not None and caller.f_code is decorators._nonrecursive_disable_wrapper_code
    return decorators.get_nonrecursive_disable_wrapper(function) if is_disabling else function


def _show_caller(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    return as_called_by(stack.outside_caller(CONVERT_FRAME), wrapped)(*args, **kwargs)


def _drop_our_frames(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    frames = wrapped(*args, **kwargs)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(_OUR_FOLDER)]
    return frames


def _skip_our_frames(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    user = stack.outside_caller(CONVERT_FRAME)
    frame: FrameType | None = sys._getframe()
    count = 1
    while frame is not None and frame is not user:
        frame = frame.f_back
        count += 1
    return wrapped(args[0], count - _SKIPPED_BY_DYNAMO)
