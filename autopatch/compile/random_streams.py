"""Patch `keep-random-streams`: a compile that drew no random numbers does not rewind what other threads drew."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from ..core import problems, tricks
from ..core.edits import Edits, expect_function
from ..core.own_frames import outside_caller
from ..core.work import fact, own_works
from ..settings.threads import follow_helpers
from .draws import PYTHON, TORCH, Draws

# These restore around all that they do. Other places restore what they have just drawn, and stay as they are.
_RESTORERS = ("torch._dynamo.convert_frame", "torch._functorch.aot_autograd", "torch._inductor.compile_fx")
# Where dynamo runs the user's code for real.
_PLACES = {
    "torch._dynamo.variables.user_defined": "call_random_fn",
    "torch._dynamo.variables.nn_module": "initialize_lazy_module",
    "torch._dynamo.variables.functions": "invoke_and_store_as_constant",
}
_thread = threading.local()


@contextmanager
def noting_draws() -> Iterator[None]:
    if threading.active_count() == 1:
        yield
        return
    draws = Draws()
    with draws:
        try:
            yield
        finally:  # from torch 2.12, C code restores Python's stream right after this, from our caller's place
            _thread.next_restore = _place(outside_caller("contextlib")), _must_restore(draws, PYTHON)


def _place(frame: Any) -> Any:
    return frame and (id(frame), frame.f_code, frame.f_lasti)


def _must_restore(draws: Draws, stream: str) -> bool:
    must = draws.may_have_drawn(stream)
    if must and stream in draws.others:
        problems.warn_once(
            f"a compile and another thread both drew from {stream} global random stream. torch rewinds it, so that "
            "thread will get some numbers again. Give it a torch.Generator or random.Random of its own.",
            topic=Draws,
        )
    return must


def _autopatch_restores(stream: str = TORCH) -> bool:
    frame = outside_caller("torch.random", "torch.cuda.random", "contextlib")
    if frame and frame.f_code.co_name == "preserve_rng_state":
        frame = outside_caller("torch.random", "torch.cuda.random", "contextlib", "torch._dynamo.utils")
    if frame is None or frame.f_globals.get("__name__") not in _RESTORERS:
        return True
    draws = fact(Draws, among=own_works())
    return draws is None or _must_restore(draws, stream)


_autopatch_set_rng_state: Any  # torch's setters get the code of these two, which so run with torch's globals


def _set_cpu_state(new_state: Any) -> None:
    if _autopatch_restores():
        _autopatch_set_rng_state(new_state)  # noqa: F821


def _set_cuda_state(new_state: Any, device: Any = "cuda") -> None:
    if _autopatch_restores():
        _autopatch_set_rng_state(new_state, device)  # noqa: F821


def wrap_setters(edits: Edits) -> None:
    torch = sys.modules["torch"]
    follow_helpers(edits)
    for module, donor in ((torch.random, _set_cpu_state), (torch.cuda.random, _set_cuda_state)):
        setter = expect_function(module, "set_rng_state", *donor.__code__.co_varnames)
        edits.set(module, "_autopatch_set_rng_state", FunctionType(setter.__code__, setter.__globals__))
        edits.set(module, "_autopatch_restores", _autopatch_restores)
        tricks.swap_code(setter, donor, edits)
    stock = expect_function(random, "setstate")

    @edits.replacing(random, "setstate")
    def setstate(state: Any) -> None:
        place, must = vars(_thread).pop("next_restore", (None, True))
        if must if place and place == _place(outside_caller()) else _autopatch_restores(PYTHON):
            stock(state)

    setstate.__module__, setstate.__qualname__ = "random", "setstate"  # pickle finds it by these


def watch_users_code(output_graph: Any, edits: Edits) -> None:
    for module, name in _PLACES.items():
        _watch(sys.modules[module], name, edits)
    _watch(output_graph.OutputGraph, "call_user_compiler", edits)


def _watch(owner: Any, name: str, edits: Edits) -> None:
    stock = expect_function(owner, name)

    @edits.replacing(owner, name)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if (draws := fact(Draws)) is None:
            return stock(*args, **kwargs)
        # A lazy module is taken to draw: in some releases it does so where we have stopped watching.
        is_lazy = name == "initialize_lazy_module" and any(
            "_initialize_hook" in getattr(a, "__dict__", ()) for a in args
        )
        with draws.watching():
            try:
                return stock(*args, **kwargs)
            finally:
                if is_lazy:
                    draws.note(TORCH, ours=True)
