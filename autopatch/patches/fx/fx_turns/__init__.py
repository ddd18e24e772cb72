"""Patch `fx-turns`: an FX trace does not disturb other threads.

Upstream: a trace patches `nn.Module.__call__` for the whole process, and traces that overlap leave it patched.
Patch: traces and compiles run one at a time. Other threads' modules keep their own methods (modules.py), and their
compiled functions stay warm (warm_calls.py).
Fallback: stands aside on an untested release. After a deadline, traces and compiles overlap as on stock.
Remove when: FX's patches are per thread.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.locks import Hold
from autopatch.core.shapes import expect, expect_function
from autopatch.core.steps import Step, pass_on
from autopatch.patches.dynamo import duplicate_entries, entries, frames
from autopatch.patches.fx import traces, tracing_lock

from . import modules, warm_calls


def apply(symbolic_trace: Any, edits: Edits) -> None:
    traces.follow_traces(edits)
    edits.wrap(symbolic_trace, "_Patcher.patch_method", modules.confine)
    edits.wrap(symbolic_trace, "Tracer.trace", _trace_alone)


def _trace_alone(*args: Any, **kwargs: Any) -> Step:
    try:
        return (yield from tracing_lock.held(tracing_lock.TRACE))
    finally:
        entries.reused.clear()  # a call that missed because of this trace may miss again in the next


def apply_to_exports(export_trace: Any, edits: Edits) -> None:
    """Around its trace, an export switches cuDNN and oneDNN off for the process, and then restores them."""
    edits.wrap(export_trace, "_export", _trace_alone)
    edits.wrap(export_trace, "_export_for_training", _trace_alone)


def apply_to_decompositions(exported_program: Any, edits: Edits) -> None:
    edits.wrap(exported_program, "ExportedProgram.run_decompositions", _trace_alone)


def apply_to_make_fx(proxy_tensor: Any, edits: Edits) -> None:
    """Pre-dispatch modes are one stack for the process. They are on it before and after `Tracer.trace`."""
    torch = sys.modules["torch"]
    edits.wrap(proxy_tensor, "_MakefxTracer._trace_inner", _trace_alone_if_pre_dispatch)

    @edits.replacing(torch._ops, "_len_torch_dispatch_stack_pre_dispatch")
    def count_own_modes(*args: Any, **kwargs: Any) -> Any:
        """At each miss, dynamo pops as many modes as this returns. It must not pop those of another thread's export."""
        if not count_own_modes.__wrapped__(*args, **kwargs):
            return 0
        uses_them = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        if tracing_lock.is_held_by_another_thread() and not uses_them:
            return 0
        return count_own_modes.__wrapped__(*args, **kwargs)  # the export may have ended since we first asked

    if hasattr(torch.fx.traceback, "_get_current_annotation"):  # from torch 2.16
        expect(torch.fx.traceback, "current_meta")
        edits.set(torch.fx.traceback, "_autopatch_is_another_threads", _autopatch_is_another_threads)
        unsafe.swap_code(torch.fx.traceback._get_current_annotation, _get_current_annotation, edits)


def _trace_alone_if_pre_dispatch(tracer: Any, /, *args: Any, **kwargs: Any) -> Step:
    return tracing_lock.held(tracing_lock.TRACE) if tracer.pre_dispatch else pass_on()


def _autopatch_is_another_threads() -> bool:
    traces.join_by_dispatch_mode()
    return tracing_lock.is_held_by_another_thread()


current_meta: dict[str, Any]


def _get_current_annotation() -> dict[str, Any] | None:
    """torch's function gets this code. Each warm call guards on it, and an export annotates for the whole process."""
    custom = current_meta.get("custom")  # noqa: F821
    return dict(custom) if custom and not _autopatch_is_another_threads() else None


class _TraceUnderWay(BaseException):
    """Takes a compile back out of dynamo's lock. It is no Exception, which dynamo would take for a failure."""


def apply_to_compiles(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "FRAME_COMPILE_COUNTER")
    expect_function(convert_frame, "compile_lock._is_owned")
    edits.share(entries.cache_entries, convert_frame)
    duplicate = duplicate_entries.prepare(edits)

    def wait_outside_dynamos_lock(callback: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
        """Only a compile needs the tracing lock. Most misses end before that, with a frame that dynamo skips."""
        if _autopatch_is_another_threads() and (result := warm_calls.find(frame, duplicate)):
            return result
        miss: Any = frames.here.miss
        try:
            miss.may_restart = not tracing_lock.has_compile_lock()
            return (yield)
        except _TraceUnderWay:
            miss.may_restart = False
        return (yield from tracing_lock.held(tracing_lock.COMPILE))

    frames.wrap_miss(edits, wait_outside_dynamos_lock)
    edits.wrap(convert_frame, "_compile", _compile_alone, stays_outermost=True)  # so no step sees a withdrawn attempt


def _compile_alone(code: Any, *args: Any, **kwargs: Any) -> Step:
    hold = Hold(tracing_lock.COMPILE)

    def acquire_and_compile() -> Step:
        miss = frames.here.miss
        if not hold.acquire(tracing_lock.lock) and miss is not None and miss.may_restart:
            # Dynamo has numbered this attempt, and the number counts against the accumulated limit.
            sys.modules[frames.CONVERT_FRAME].FRAME_COMPILE_COUNTER[kwargs["compile_id"].frame_id] -= 1
            raise _TraceUnderWay
        return (yield)

    return hold.around(acquire_and_compile())
