"""Every place where we bend Python's rules, each with the reason that nothing plainer works."""

from __future__ import annotations

import gc
import sys
from contextvars import Context, ContextVar
from typing import Any

from . import versions
from .edits import Edits


def add_reference(native: object) -> None:
    """Keep an object alive for good: C++ may drop a reference that it never took, or its destructor may do harm."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def pay_for_stash(state: object) -> None:
    """In some releases torch's stash takes no reference, but drops one when its thread ends. That corrupts memory."""
    if versions.STASH_DROPS_A_REFERENCE.holds():
        add_reference(state)


def stash(name: str, state: object) -> None:
    """Put an object in torch's thread-locals, where autograd's threads find it. Avoid it on a thread that may end.

    C++ drops it after the thread's end, and makes a thread state for that without the GIL. That aborts a process that
    is exiting. On Python 3.10, a child that is forked at that moment hangs in `os.fork`.
    """
    pay_for_stash(state)
    sys.modules["torch"]._C._stash_obj_in_tls(name, state)


def can_unstash() -> bool:
    return hasattr(sys.modules["torch"]._C, "_remove_obj_from_tls")  # from torch 2.13


def unstash(name: str) -> None:
    if can_unstash():
        sys.modules["torch"]._C._remove_obj_from_tls(name)


def swap_code(function: Any, donor: Any, edits: Edits) -> None:
    """Change a function in place. Dynamo knows it by identity and modules import it by name, so a wrapper is missed."""
    stock = function.__code__
    function.__code__ = donor.__code__
    edits.changed.append((sys.modules[function.__module__], function.__name__))
    edits.on_undo(lambda: setattr(function, "__code__", stock))


def add_properties(instance: Any, edits: Edits, **members: Any) -> None:
    """Give one object a subclass with properties. That is the only way to see upstream assign its attributes."""
    stock = type(instance)
    instance.__class__ = type(stock.__name__, (stock,), members)
    edits.changed += [(instance, name) for name in members if not name.startswith("__")]
    edits.on_undo(lambda: setattr(instance, "__class__", stock))


_make_token = ContextVar[None]("autopatch.token").set


def running_context() -> Context:
    """Python offers only copies of the running context. But a token refers first of all to the context that made it."""
    return gc.get_referents(_make_token(None))[0]  # type: ignore[no-any-return]


class PassesForContextVar:
    """From torch 2.14 dynamo traces a setting's read and can guard only on a ContextVar, which has no subclasses."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return ContextVar
