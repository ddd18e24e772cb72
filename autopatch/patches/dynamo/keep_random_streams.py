"""Patch `keep-random-streams` (opt-in): a compile does not rewind the random numbers that other threads drew.

Upstream: a compile ends by restoring torch's and Python's global generators, whoever has moved them.
Patch: skip those restores. The places where a compile is known to draw get a private continuation of each stream.
A draw anywhere else, as in a custom backend, is then not undone. That is why this patch is opt-in.
Fallback: stands aside on an untested release, and declines if the setters or those places have changed shape.
Remove when: torch restores only what the compile itself drew.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.core.shapes import expect_function
from autopatch.core.stack import outside_caller
from autopatch.core.steps import Step, pass_on

from . import frames

# These restore around all that they do. Other places restore what they have just drawn, and stay as they are.
_WHOLE_COMPILES = ("torch._dynamo.convert_frame", "torch._functorch.aot_autograd", "torch._inductor.compile_fx")
_STATES = "where this compile's own draws have left each generator"
_thread = threading.local()


def apply(convert_frame: Any, edits: Edits) -> None:
    _skip_restores(edits)
    _wrap_dynamos_draws(edits)
    frames.wrap_miss(edits, _run_compile)


def _run_compile(*args: Any, **kwargs: Any) -> Step:
    try:
        return (yield from Scope({_STATES: {}}).around())
    finally:
        # From torch 2.12, C code restores Python's stream right after this, so it seems to come from our caller.
        _thread.restores_from = _callers_place()


def _callers_place() -> Any:
    frame = outside_caller()
    return frame and (id(frame), frame.f_code, frame.f_lasti)


def _autopatch_ends_a_compile() -> bool:
    """Whether the caller of a setter is restoring the state from before a whole compile."""
    setters = "torch.random", "torch.cuda.random", "contextlib"
    frame = outside_caller(*setters)
    if frame and frame.f_code.co_name == "preserve_rng_state":
        frame = outside_caller(*setters, "torch._dynamo.utils")
    if frame is None or frame.f_globals.get("__name__") not in _WHOLE_COMPILES:
        return False
    return scope_value(_STATES, among=own_scopes()) is not None


_autopatch_set_rng_state: Any  # torch's setters get the code of the next two, so this is a global of torch's


def _set_cpu_state(new_state: Any) -> None:
    if not _autopatch_ends_a_compile():
        _autopatch_set_rng_state(new_state)  # noqa: F821


def _set_cuda_state(new_state: Any, device: Any = "cuda") -> None:
    if not _autopatch_ends_a_compile():
        _autopatch_set_rng_state(new_state, device)  # noqa: F821


def _skip_restores(edits: Edits) -> None:
    torch = sys.modules["torch"]
    for module, donor in ((torch.random, _set_cpu_state), (torch.cuda.random, _set_cuda_state)):
        setter = expect_function(module, "set_rng_state", *donor.__code__.co_varnames)
        edits.set(module, "_autopatch_set_rng_state", FunctionType(setter.__code__, setter.__globals__))
        edits.set(module, "_autopatch_ends_a_compile", _autopatch_ends_a_compile)
        unsafe.swap_code(setter, donor, edits)

    @edits.replacing(random, "setstate")
    def setstate(state: Any) -> None:
        place = vars(_thread).pop("restores_from", None)
        is_from_c = place is not None and place == _callers_place()
        if not is_from_c and not _autopatch_ends_a_compile():
            setstate.__wrapped__(state)


def _wrap_dynamos_draws(edits: Edits) -> None:
    """Wrap the places where dynamo really runs the user's code, which may draw random numbers."""
    variables = sys.modules["torch._dynamo.variables"]
    follow_helpers(edits)
    _wrap(variables.user_defined, "call_random_fn", edits, lambda args: [_PYTHON])
    _wrap(variables.functions, "invoke_and_store_as_constant", edits, lambda args: [_PYTHON, *_torchs()])
    _wrap(variables.nn_module, "initialize_lazy_module", edits, _generators_if_lazy)


def apply_to_inductor(pad_mm: Any, edits: Edits) -> None:
    """`pad_mm` times matrix products on random inputs. Inductor's other benchmarks restore the streams themselves."""
    name = "_should_pad" if hasattr(pad_mm, "_should_pad") else "_should_pad_bench"
    _wrap(pad_mm, name, edits, lambda args: _torchs())


class _PythonsGenerator:
    """Python's global generator, with the method names of a torch.Generator."""

    get_state = random.getstate
    set_state = random.random.__self__.setstate  # type: ignore[attr-defined]


_PYTHON = _PythonsGenerator()


def _torchs() -> list[Any]:
    torch = sys.modules["torch"]
    return [torch.default_generator, *torch.cuda.default_generators]


def _generators_if_lazy(args: tuple[Any, ...]) -> list[Any]:
    """Dynamo comes here for every module that is called."""
    is_lazy = any("_initialize_hook" in getattr(argument, "__dict__", ()) for argument in args)
    return [_PYTHON, *_torchs()] if is_lazy else []


def _wrap(owner: Any, name: str, edits: Edits, generators_for: Callable[[tuple[Any, ...]], list[Any]]) -> None:
    def draw_privately(*args: Any, **kwargs: Any) -> Step:
        step = pass_on()
        states = scope_value(_STATES)
        if states is not None:
            for generator in generators_for(args):
                step = _continue_stream(generator, states, step)
        return step

    edits.wrap(owner, name, draw_privately)


def _continue_stream(generator: Any, states: dict[int, Any], step: Step) -> Step:
    """Go on from this compile's last draw, or two lazy modules would get the same weights."""
    before = generator.get_state()
    try:
        generator.set_state(states.get(id(generator), before))
        return (yield from step)
    finally:
        states[id(generator)] = generator.get_state()
        generator.set_state(before)
