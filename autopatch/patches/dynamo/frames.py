"""The three functions through which dynamo compiles a frame. Patches add their steps to them through this file.

1. A *miss* is any call that no cache entry serves. It comes before dynamo's `compile_lock`.
2. A *conversion* comes under that lock, and skips a frame that has no tensor or is disabled.
3. A *compile* traces the frame, unless it has used up its recompile limit.

Some programs repeat the first two at every call. So a step belongs to the last one that can serve it.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from types import FrameType
from typing import Any

from autopatch.core import stack
from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.core.steps import Step, StepFunction, with_arguments

CONVERT_FRAME = "torch._dynamo.convert_frame"
DEFAULT_REGION = -1  # of a function that is not compiled with `isolate_recompiles`
_OUR_FOLDER = os.path.dirname(os.path.dirname(stack.__file__)) + os.sep
_OUR_FRAMES = 3  # one for each of those functions


class Miss:
    __slots__ = ("began", "callback", "may_restart", "region")

    def __init__(self, callback: Any, region: int) -> None:
        self.callback = callback  # the one that torch.compile has made
        self.region = region  # we note it now, since up to torch 2.14 another thread's call can change it
        self.began = time.perf_counter()
        self.may_restart = False  # whether a step of the miss is ready to begin it again


class _Thread(threading.local):
    miss: Miss | None = None


here = _Thread()


def native() -> Any:
    return sys.modules["torch"]._C._dynamo.eval_frame


def wrap_miss(edits: Edits, step: StepFunction) -> None:
    _wrap(edits, "CatchErrorsWrapper.__call__", step)


def wrap_conversion(edits: Edits, step: StepFunction) -> None:
    _wrap(edits, "ConvertFrameAssert.__call__", step)


def wrap_compile(edits: Edits, step: StepFunction) -> None:
    _wrap(edits, "_compile", step)


def _wrap(edits: Edits, path: str, step: StepFunction) -> None:
    edits.share(frame_compiles, sys.modules[CONVERT_FRAME])
    edits.wrap(sys.modules[CONVERT_FRAME], path, step)


def frame_compiles(convert_frame: Any, edits: Edits) -> None:
    """Dynamo reads the Python stack here, so we also keep our frames out of its sight."""
    decorators = convert_frame.decorators
    expect(decorators, "_nonrecursive_disable_wrapper_code", "get_nonrecursive_disable_wrapper")
    get_region = getattr(native(), "get_eval_frame_isolate_recompiles_id", lambda: DEFAULT_REGION)

    def note_miss(callback: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
        if is_disabling(stack.outside_caller(CONVERT_FRAME)):  # dynamo skips that frame, so no step has work to do
            return handle_miss.__wrapped__(callback, frame, *args, **kwargs)
        outer = here.miss
        try:
            here.miss = Miss(callback, get_region())
            return (yield)
        finally:
            here.miss = outer

    def show_caller(converter: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
        if is_disabling(stack.outside_caller(CONVERT_FRAME)):
            return as_disabled(convert.__wrapped__)(converter, frame, *args, **kwargs)
        return (yield)

    handle_miss = edits.wrap(convert_frame, "CatchErrorsWrapper.__call__", note_miss, stays_outermost=True)
    convert = edits.wrap(convert_frame, "ConvertFrameAssert.__call__", show_caller, stays_outermost=True)
    edits.wrap(convert_frame, "_compile", _skip_our_frames)
    edits.wrap(convert_frame.exc, "filter_stack", _drop_our_frames)


def is_disabling(caller: FrameType | None) -> bool:
    """Dynamo recognises a function under `disable(recursive=False)` by the frame that has called it."""
    decorators = sys.modules[CONVERT_FRAME].decorators
    return caller is not None and caller.f_code is decorators._nonrecursive_disable_wrapper_code


def as_disabled(function: Any) -> Any:
    """Our frame hides that caller from dynamo's function, so we call it through such a frame again."""
    return sys.modules[CONVERT_FRAME].decorators.get_nonrecursive_disable_wrapper(function)


def _skip_our_frames(*args: Any, **kwargs: Any) -> Step:
    """`skip` says how many frames to leave out of the stack that dynamo records for a compile."""
    if "skip" in kwargs:
        kwargs["skip"] += _OUR_FRAMES
    return (yield with_arguments(*args, **kwargs))


def _drop_our_frames(stack: Any, *args: Any, **kwargs: Any) -> Step:
    frames = yield
    frames[:] = [frame for frame in frames if not frame.filename.startswith(_OUR_FOLDER)]
    return frames
