"""Patch `tracing-flags`: "am I compiling, exporting or FX-tracing?" is answered for the thread that asks.

Upstream: those flags are process-wide, so one thread's trace makes another's warm call raise. On torch 2.13 the leaking
compile flag is what hides the leaking FX flag, so one patch covers all of them.
Patch: each flag is a scope value, which helpers share.
Fallback: declines if a reader does not read the flag that we know.
Remove when: torch 2.15 is no longer supported.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.errors import Declined, NotNeeded
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope, assign_scope_value, scope_value
from autopatch.core.shapes import expect, expect_function
from autopatch.core.steps import Step
from autopatch.patches.fx import traces

# The scopes in the process that have set a flag. Each warm call reads flags several times, and mostly this is empty.
_autopatch_scopes: set[Scope] = set()


def _autopatch_read(flag: str) -> bool:
    traces.join_by_dispatch_mode()
    return bool(scope_value(flag, False))


# torch's functions get the code of the next four, so these names are globals of torch's modules.
torch: Any
is_fx_tracing_warning: Any


def is_compiling() -> bool:
    if torch.jit.is_scripting():  # noqa: F821
        return False
    else:  # TorchScript compiles this function, and skips only an explicit else
        return _autopatch_read("_is_compiling_flag") if _autopatch_scopes else False


def is_exporting() -> bool:
    return _autopatch_read("_is_exporting_flag") if _autopatch_scopes else False


def is_fx_tracing() -> bool:
    if "is_fx_tracing_warning" in globals():
        is_fx_tracing_warning()  # noqa: F821
    return _autopatch_read("_is_fx_tracing_flag") if _autopatch_scopes else False


def is_fx_symbolic_tracing() -> bool:
    if _autopatch_scopes:
        return _autopatch_read("_is_fx_tracing_flag") and not torch.compiler.is_compiling()  # noqa: F821
    return False


def _trace_with_flag(*args: Any, **kwargs: Any) -> Step:
    """torch sets this flag with a `global` statement, which nothing can intercept."""
    scope = Scope({"_is_fx_tracing_flag": True})
    try:
        _autopatch_scopes.add(scope)
        return (yield from scope.around())
    finally:
        _autopatch_scopes.discard(scope)


def _assign(flag: str, _: Any, value: bool) -> None:
    """torch and other libraries also assign the flags from outside, and later assign the old value."""
    assign_scope_value(flag, value, _autopatch_read(flag), _autopatch_scopes)


def apply(compiler: Any, edits: Edits) -> None:
    _take_over(compiler, edits, _is_compiling_flag=is_compiling, _is_exporting_flag=is_exporting)
    if hasattr(compiler, "_compile_session_context"):  # from torch 2.13
        edits.wrap(compiler, "_compile_session_context", _session_of_this_thread)


def _session_of_this_thread(*args: Any, **kwargs: Any) -> Step:
    return _with_compiling_flag((yield))


@contextmanager
def _with_compiling_flag(session: Any) -> Iterator[None]:
    scope = Scope({"_is_compiling_flag": True})
    try:
        _autopatch_scopes.add(scope)
        scope.open()
        with session:
            yield
    finally:
        scope.close()
        _autopatch_scopes.discard(scope)


def apply_to_fx(symbolic_trace: Any, edits: Edits) -> None:
    _take_over(symbolic_trace, edits, _is_fx_tracing_flag=is_fx_tracing)
    if hasattr(symbolic_trace, "is_fx_symbolic_tracing"):
        _give_code(symbolic_trace, "_is_fx_tracing_flag", is_fx_symbolic_tracing, edits)
    traces.follow_traces(edits)
    edits.wrap(symbolic_trace, "Tracer.trace", _trace_with_flag)


def _take_over(module: Any, edits: Edits, **readers: Any) -> None:
    expect(module, *(reader.__name__ for reader in readers.values()))
    if not readers.keys() <= vars(module).keys():
        raise NotNeeded("these flags are per thread in this torch")
    follow_helpers(edits)
    edits.set(module, "_autopatch_scopes", _autopatch_scopes)
    edits.set(module, "_autopatch_read", _autopatch_read)
    edits.on_undo(lambda: vars(module).update({flag: _autopatch_read(flag) for flag in readers}))
    members: dict[str, Any] = {"__reduce__": lambda self: (import_module, (self.__name__,))}  # for cloudpickle
    for flag, reader in readers.items():
        _give_code(module, flag, reader, edits)
        members[flag] = property(partial(lambda flag, _: _autopatch_read(flag), flag), partial(_assign, flag))
    unsafe.add_properties(module, edits, **members)


def _give_code(module: Any, flag: str, reader: Any, edits: Edits) -> None:
    stock = expect_function(module, reader.__name__)
    if stock.__globals__ is not vars(module) or flag not in stock.__code__.co_names:
        raise Declined(f"{module.__name__}.{reader.__name__} does not read {flag}")
    unsafe.swap_code(stock, reader, edits)
