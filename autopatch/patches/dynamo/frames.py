"""The two functions that every frame compile passes, one before dynamo's `compile_lock` and one under it.

Each function here named `for_...` belongs to a patch that has steps there.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.stack import outside_caller
from autopatch.patches.fx import tracing_lock
from autopatch.settings import handover

from . import compile_events, compile_once, function_limits, global_state, resets


def for_settings(convert_frame: Any, edits: Edits) -> None:
    function_limits.carry_with_callbacks(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_compile_once(convert_frame: Any, edits: Edits) -> None:
    compile_once.prepare(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_resets(dynamo: Any, edits: Edits) -> None:
    resets.apply(dynamo, edits)
    _wrap(dynamo.convert_frame, edits)


def for_random_streams(convert_frame: Any, edits: Edits) -> None:
    from . import random_streams

    random_streams.skip_restores(edits)
    random_streams.wrap_dynamos_draws(edits)
    _wrap(convert_frame, edits)


def for_global_state(convert_frame: Any, edits: Edits) -> None:
    global_state.watch_setters(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_report(convert_frame: Any, edits: Edits) -> None:
    compile_events.apply(convert_frame, edits)
    _wrap(convert_frame, edits)


def for_tracing_lock(convert_frame: Any, edits: Edits) -> None:
    stock = expect_function(convert_frame, "_disable_current_modes")
    count_modes = expect_function(convert_frame.torch._ops, "_len_torch_dispatch_stack_pre_dispatch")

    @edits.replacing(convert_frame, "_disable_current_modes")
    def disable_modes() -> Any:
        """Dynamo pops the pre-dispatch modes, which are one stack for the process. Let an export finish with them."""
        if count_modes():
            tracing_lock.run(tracing_lock.COMPILE, lambda: None)
        return stock()

    _wrap(convert_frame, edits)


def _wrap(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "CatchErrorsWrapper", "ConvertFrameAssert", "ConvertFrameReturn", "has_tensor_in_frame")
    expect(convert_frame.decorators, "_nonrecursive_disable_wrapper_code")
    stock_miss = expect_function(convert_frame.CatchErrorsWrapper, "__call__", "self", "frame")
    stock_convert = expect_function(convert_frame.ConvertFrameAssert, "__call__", "self", "frame")

    # In both wrappers, the steps go from the innermost to the outermost.
    @edits.replacing(convert_frame.CatchErrorsWrapper, "__call__")
    def on_miss(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(stock_miss, self, frame, *args, **kwargs)
        if "safe-reset" in on_miss.patches:
            call = partial(resets.noting_marks, frame.f_code, compile_once.compiles.current_region(), call)
        if "fx-turns" in on_miss.patches:
            call = partial(tracing_lock.wanting_compile_lock, call)
        if "settings-compile" in on_miss.patches:
            call = partial(handover.run_compile, function_limits.carried.get(self, {}), call)
        if "compile-once" in on_miss.patches:
            call = partial(compile_once.compiles.lookup_scope(self).run, call)
        if "limit-report" in on_miss.patches:
            call = partial(compile_events.run_miss, frame, call)
        if "keep-random-streams" in on_miss.patches:
            from . import random_streams

            call = partial(random_streams.run_compile, call)
        return call()

    @edits.replacing(convert_frame.ConvertFrameAssert, "__call__")
    def under_lock(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        has_tensors = convert_frame.has_tensor_in_frame(frame)  # dynamo skips a frame that has none
        if has_tensors and _is_disabled_by_caller(convert_frame):
            skipped = convert_frame.ConvertFrameReturn(apply_to_code=False)
            skipped.skip_reason = "its caller disables compiling for this frame alone"
            return skipped
        if "safe-reset" in under_lock.patches:
            resets.before_compile(frame.f_code, args[2] if len(args) > 2 else kwargs["frame_state"])
        call = partial(stock_convert, self, frame, *args, **kwargs)
        if "limit-report" in under_lock.patches:
            call = partial(compile_events.run_compile, self, frame, call)
        if "keep-global-state" in under_lock.patches:
            call = partial(global_state.keeping_others_changes, call)
        if "compile-once" in under_lock.patches:
            call = partial(compile_once.compiles.reuse_or, call, frame)
        if "fx-turns" in under_lock.patches and has_tensors:
            call = partial(tracing_lock.run, tracing_lock.COMPILE, call)
        return call()


def _is_disabled_by_caller(convert_frame: Any) -> bool:
    """Dynamo finds `disable(recursive=False)` by the first caller outside its own file, and now that is us."""
    caller = outside_caller(convert_frame.__name__)
    return caller is not None and caller.f_code is convert_frame.decorators._nonrecursive_disable_wrapper_code
