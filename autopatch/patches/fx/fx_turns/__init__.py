"""Patch `fx-turns`: an FX trace does not disturb other threads.

Upstream: a trace patches `nn.Module.__call__` for the whole process, and traces that overlap leave it patched.
Patch: traces and compiles run one at a time. Other threads' modules keep their own methods (modules.py), and their
compiled functions stay warm (warm_calls.py).
Fallback: stands aside on an untested release. After a deadline, traces and compiles overlap as on stock.
Remove when: FX's patches are per thread.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs, expect, expect_function
from autopatch.core.locks import Hold
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.patches.dynamo import entries, frames
from autopatch.patches.fx import traces, tracing_lock

from . import modules


def apply(symbolic_trace: Any, edits: Edits) -> None:
    traces.follow_traces(edits)
    edits.wrap(symbolic_trace, "_Patcher.patch_method", modules.confine, "cls", "name", "new_fn")
    edits.wrap(symbolic_trace, "Tracer.trace", _trace_alone)


def _trace_alone(wrapped: Any, tracer: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        return tracing_lock.run(tracing_lock.TRACE, partial(wrapped, *args, **kwargs))
    finally:
        entries.lent.clear()  # a call that missed because of this trace may miss again in the next


def apply_to_export_entries(export_trace: Any, edits: Edits) -> None:
    """Around its trace, an export switches cuDNN and oneDNN off for the process, and then restores them."""
    edits.wrap(export_trace, "_export", _trace_alone)
    edits.wrap(export_trace, "_export_for_training", _trace_alone)


def apply_to_decompositions(exported_program: Any, edits: Edits) -> None:
    edits.wrap(exported_program, "ExportedProgram.run_decompositions", _trace_alone)


def apply_to_exports(proxy_tensor: Any, edits: Edits) -> None:
    """An export's pre-dispatch modes are one stack for the process. They are on it before and after `Tracer.trace`."""
    torch = sys.modules["torch"]
    edits.wrap(proxy_tensor, "_MakefxTracer._trace_inner", _export_alone)
    edits.wrap(torch._ops, "_len_torch_dispatch_stack_pre_dispatch", _count_own_modes)
    if hasattr(torch.fx.traceback, "_get_current_annotation"):  # from torch 2.16
        expect(torch.fx.traceback, "current_meta")
        edits.set(torch.fx.traceback, "_autopatch_is_strangers", _autopatch_is_strangers)
        unsafe.swap_code(torch.fx.traceback._get_current_annotation, _get_current_annotation, edits)


def _export_alone(wrapped: Any, tracer: Any, args: Args, kwargs: Kwargs) -> Any:
    call = partial(wrapped, *args, **kwargs)
    return tracing_lock.run(tracing_lock.TRACE, call) if tracer.pre_dispatch else call()


def _count_own_modes(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """At each miss, dynamo pops as many modes as this returns. It must not pop those of another thread's export."""
    if not wrapped():
        return 0
    native = sys.modules["torch"]._C
    uses_them = native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
    return 0 if tracing_lock.is_held_by_stranger() and not uses_them else wrapped()


def _autopatch_is_strangers() -> bool:
    traces.join_by_dispatch_mode()
    return tracing_lock.is_held_by_stranger()


current_meta: dict[str, Any]


def _get_current_annotation() -> dict[str, Any] | None:
    """torch's function gets this code. Each warm call guards on it, and an export annotates for the whole process."""
    custom = current_meta.get("custom")  # noqa: F821
    return dict(custom) if custom and not _autopatch_is_strangers() else None


class _TraceUnderWay(BaseException):
    """Takes a compile back out of dynamo's lock. It is no Exception, which dynamo would take for a failure."""


def apply_to_compiles(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "FRAME_COMPILE_COUNTER")
    expect_function(convert_frame, "compile_lock._is_owned")
    edits.share(entries.cache_entries, convert_frame)
    edits.wrap(convert_frame, "_compile", _compile_alone, "code")
    frames.wrap_miss(edits, partial(_wait_outside_dynamos_lock, edits))
    frames.wrap_miss(edits, entries.run_with_lookup)


def _wait_outside_dynamos_lock(edits: Edits, wrapped: Any, callback: Any, args: Args, kwargs: Kwargs) -> Any:
    """Only `_compile` needs the tracing lock. Most misses end before it, with a frame that dynamo skips."""
    traces.join_by_dispatch_mode()
    if tracing_lock.is_held_by_stranger():
        from . import warm_calls

        if result := warm_calls.find(args[0], edits):
            return result
    try:
        return Scope({_TraceUnderWay: not tracing_lock.has_compile_lock()}).run(wrapped, *args, **kwargs)
    except _TraceUnderWay:
        pass
    return tracing_lock.run(tracing_lock.COMPILE, partial(wrapped, *args, **kwargs))


def _compile_alone(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    hold = Hold(tracing_lock.COMPILE)

    def acquire_and_compile() -> Any:
        if not hold.acquire(tracing_lock.lock) and scope_value(_TraceUnderWay, among=own_scopes()):
            # Dynamo has numbered this attempt, and the number counts against the accumulated limit.
            sys.modules[frames.CONVERT_FRAME].FRAME_COMPILE_COUNTER[kwargs["compile_id"].frame_id] -= 1
            raise _TraceUnderWay
        return wrapped(*args, **kwargs)

    return hold.run(acquire_and_compile)
