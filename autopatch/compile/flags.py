"""Patch `tracing-flags`: "am I compiling, exporting or FX-tracing?" is answered for the thread that asks.

One patch for all of them: on torch 2.13 the leaking compile flag is what hides the leaking FX flag.
Dynamo knows the reader functions by identity, so they keep it, and get the code of those below.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from ..edits import Declined, Edits, NotNeeded, expect, expect_function


class _Flags(threading.local):
    _is_compiling_flag = False
    _is_exporting_flag = False
    _is_fx_tracing_flag = False


_autopatch_flags = _Flags()

# The readers below run with torch's globals, where these names exist.
torch: Any
is_fx_tracing_warning: Any
_autopatch_has_exported: bool


def is_compiling() -> bool:
    if torch.jit.is_scripting():  # noqa: F821
        return False
    else:  # TorchScript compiles this function, and skips only an explicit else
        return _autopatch_flags._is_compiling_flag


def is_exporting() -> bool:
    # Each warm call asks several times, and a global is quicker to read than a thread-local.
    return _autopatch_has_exported and _autopatch_flags._is_exporting_flag  # noqa: F821


def is_fx_tracing() -> bool:
    if "is_fx_tracing_warning" in globals():
        is_fx_tracing_warning()  # noqa: F821
    return _autopatch_flags._is_fx_tracing_flag


def is_fx_symbolic_tracing() -> bool:
    return _autopatch_flags._is_fx_tracing_flag and not torch.compiler.is_compiling()  # noqa: F821


def apply_to_compiler(compiler: Any, edits: Edits) -> None:
    expect(compiler, "is_compiling")
    if "_is_compiling_flag" not in vars(compiler):
        raise NotNeeded("these flags are per thread in this torch")
    compiler._autopatch_has_exported = False
    edits.on_undo(lambda: vars(compiler).pop("_autopatch_has_exported"))
    _make_per_thread(compiler, edits, _is_compiling_flag=is_compiling, _is_exporting_flag=is_exporting)
    if hasattr(compiler, "_compile_session_context"):  # from torch 2.13
        session = compiler._compile_session_context

        @edits.replacing(compiler, "_compile_session_context")
        @contextmanager
        def session_of_this_thread() -> Iterator[None]:
            with session(), _raised("_is_compiling_flag"):
                yield


def apply_to_fx(symbolic_trace: Any, edits: Edits) -> None:
    expect(symbolic_trace, "is_fx_tracing", "Tracer")
    if "_is_fx_tracing_flag" not in vars(symbolic_trace):
        raise NotNeeded("these flags are per thread in this torch")
    trace = expect_function(symbolic_trace.Tracer, "trace", "self")
    _make_per_thread(symbolic_trace, edits, _is_fx_tracing_flag=is_fx_tracing)
    if hasattr(symbolic_trace, "is_fx_symbolic_tracing"):
        _give_code(symbolic_trace, "_is_fx_tracing_flag", is_fx_symbolic_tracing, edits)

    @edits.replacing(symbolic_trace.Tracer, "trace")
    def trace_on_this_thread(*args: Any, **kwargs: Any) -> Any:
        with _raised("_is_fx_tracing_flag"):
            return trace(*args, **kwargs)


@contextmanager
def _raised(flag: str) -> Iterator[None]:
    """For the places where torch sets a flag with a `global` statement, which nothing can intercept."""
    before = getattr(_autopatch_flags, flag)
    setattr(_autopatch_flags, flag, True)
    try:
        yield
    finally:
        setattr(_autopatch_flags, flag, before)


def _make_per_thread(module: Any, edits: Edits, **readers: Any) -> None:
    edits.set(module, "_autopatch_flags", _autopatch_flags)
    for flag, reader in readers.items():
        _give_code(module, flag, reader, edits)
    # torch and other libraries also assign the flags from outside, as attributes of the module.
    members: dict[str, Any] = {flag: _per_thread_attribute(flag) for flag in readers}
    members["__reduce__"] = lambda self: (import_module, (self.__name__,))  # cloudpickle knows only plain modules
    stock_class, module.__class__ = type(module), type("module", (type(module),), members)

    def restore(module: ModuleType = module) -> None:
        module.__class__ = stock_class
        vars(module).update({flag: getattr(_autopatch_flags, flag) for flag in readers})

    edits.on_undo(restore)


def _per_thread_attribute(flag: str) -> property:
    def write(module: Any, value: bool) -> None:
        if value and flag == "_is_exporting_flag":
            module._autopatch_has_exported = True
        setattr(_autopatch_flags, flag, value)

    return property(lambda _: getattr(_autopatch_flags, flag), write)


def _give_code(module: Any, flag: str, reader: Any, edits: Edits) -> None:
    stock = expect_function(module, reader.__name__)
    stock_code = stock.__code__
    if stock.__globals__ is not vars(module) or flag not in stock_code.co_names:
        raise Declined(f"{module.__name__}.{reader.__name__} does not read {flag}")
    stock.__code__ = reader.__code__
    edits.on_undo(lambda: setattr(stock, "__code__", stock_code))
