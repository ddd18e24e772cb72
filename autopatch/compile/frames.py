"""The two functions that every frame compile passes, one before dynamo's lock and one under it.

Each function here named `for_...` belongs to a patch that has steps there.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..core.edits import Edits, expect, expect_function
from ..core.own_frames import outside_caller
from ..settings import context
from . import function_limits, global_state, limit_hits, once, random_streams, resets


def for_settings(convert_frame: Any, edits: Edits) -> None:
    function_limits.carry_with_callbacks(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_compile_once(convert_frame: Any, edits: Edits) -> None:
    once.prepare(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_resets(dynamo: Any, edits: Edits) -> None:
    resets.apply(dynamo, edits)
    _wrap(dynamo.convert_frame, edits)


def for_random_streams(convert_frame: Any, edits: Edits) -> None:
    random_streams.wrap_setters(edits)
    random_streams.watch_users_code(sys.modules["torch._dynamo.output_graph"], edits)
    _wrap(convert_frame, edits)


def for_global_state(convert_frame: Any, edits: Edits) -> None:
    global_state.watch_setters(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_report(convert_frame: Any, edits: Edits) -> None:
    limit_hits.apply(convert_frame, edits)
    _wrap(convert_frame, edits)


def _wrap(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "CatchErrorsWrapper", "ConvertFrameAssert", "ConvertFrameReturn", "has_tensor_in_frame")
    expect(convert_frame.decorators, "_nonrecursive_disable_wrapper_code")
    stock_miss = expect_function(convert_frame.CatchErrorsWrapper, "__call__", "self", "frame")
    stock_convert = expect_function(convert_frame.ConvertFrameAssert, "__call__", "self", "frame")

    @edits.replacing(convert_frame.CatchErrorsWrapper, "__call__")
    def on_miss(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as steps:
            if "keep-random-streams" in on_miss.patches:
                steps.enter_context(random_streams.noting_draws())
            if "compile-once" in on_miss.patches:
                steps.enter_context(once.compiles.noting_lookup(self))
            if "settings-compile" in on_miss.patches:
                steps.enter_context(context.compiling(function_limits.carried.get(self, {})))
            return stock_miss(self, *args, **kwargs)

    @edits.replacing(convert_frame.ConvertFrameAssert, "__call__")
    def under_lock(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if skipped := _skip_if_disabled(convert_frame, frame):
            return skipped
        if "safe-reset" in under_lock.patches:
            resets.before_compile(frame.f_code, args[2] if len(args) > 2 else kwargs["frame_state"])
        convert = partial(stock_convert, self, frame, *args, **kwargs)
        if "limit-report" in under_lock.patches:
            convert = partial(limit_hits.timed, frame.f_code, convert)
        if "keep-global-state" in under_lock.patches:
            convert = partial(global_state.keeping_others_changes, convert)
        if "compile-once" in under_lock.patches:
            return once.compiles.reuse_or(convert, frame)
        return convert()


def _skip_if_disabled(convert_frame: Any, frame: Any) -> Any:
    """Dynamo finds `disable(recursive=False)` by the first caller outside its own file, and now that is us."""
    caller = outside_caller(convert_frame.__name__)
    disabled = caller and caller.f_code is convert_frame.decorators._nonrecursive_disable_wrapper_code
    if not disabled or not convert_frame.has_tensor_in_frame(frame):
        return None
    skipped = convert_frame.ConvertFrameReturn(apply_to_code=False)
    skipped.skip_reason = "its caller disables compiling for this frame alone"
    return skipped
