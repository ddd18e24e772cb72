"""The FX traces that are under way, and which threads take part in each.

Threads started and pool tasks submitted inside a trace are known as its helpers. A thread that gets work in another
way, as through a queue, joins when it is seen with the trace's proxies, modules or dispatch mode.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.scopes import Scope, Scopes, here, scope_value, still_open

ended = 0  # how many traces have
_under_way: set[Trace] = set()


class Trace(Scope):
    def __init__(self, tracer: Any) -> None:
        super().__init__({Trace: self, self: True})
        self.tracer = tracer
        self.enclosing: Scopes = here.scopes
        self.is_make_fx = hasattr(tracer, "tensor_tracker")  # it hands out tensors, not proxies

    def join(self) -> None:
        """Until the trace ends."""
        here.scopes = (*still_open(here.scopes), self, *self.enclosing)

    def traces_call(self, arguments: Any) -> bool | None:
        """For a thread that has not joined. None if the arguments do not tell."""
        torch = sys.modules["torch"]
        leaves = list(_leaves(arguments, depth=4))
        if any(issubclass(type(leaf), torch.fx.Proxy) and vars(leaf).get("tracer") is self.tracer for leaf in leaves):
            return True
        if any(issubclass(type(leaf), torch.Tensor) for leaf in leaves):
            return False
        return None

    def owns(self, module: Any) -> bool:
        return any(module is known for known in list(getattr(self.tracer, "submodule_paths", None) or ()))


def run(tracer: Any, function: Callable[[], Any]) -> Any:
    global ended
    trace = Trace(tracer)
    try:
        _under_way.add(trace)
        return trace.run(function)
    finally:
        ended += 1
        trace.tracer = None
        _under_way.discard(trace)


def join_by_dispatch_mode() -> None:
    """Autograd's threads get make_fx's mode from the thread that started the backward pass."""
    if not _under_way:
        return
    native = sys.modules["torch"]._C
    tracer = getattr(native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY), "tracer", None)
    for trace in list(_under_way):
        if tracer is not None and trace.tracer is tracer and trace not in here.scopes:
            trace.join()


def confine_patches(symbolic_trace: Any, edits: Edits) -> None:
    """A trace replaces Module.__call__ and Module.__getattr__. Other threads get the methods that were there."""
    expect(symbolic_trace, "_Patcher")
    patch_method = expect_function(symbolic_trace._Patcher, "patch_method", "self", "cls", "name", "new_fn")

    @edits.replacing(symbolic_trace._Patcher, "patch_method")
    def patch_for_this_trace(self: Any, cls: type, name: str, new_fn: Any, *args: Any, **kwargs: Any) -> Any:
        if trace := scope_value(Trace):
            new_fn = _confined(trace, new_fn, getattr(cls, name), is_call=name == "__call__")
        return patch_method(self, cls, name, new_fn, *args, **kwargs)


def _confined(trace: Trace, traced: Any, untraced: Any, *, is_call: bool) -> Any:
    @functools.wraps(traced)
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        takes_part = scope_value(trace)
        if takes_part is None and trace.is_make_fx:
            join_by_dispatch_mode()
            takes_part = scope_value(trace)
        elif takes_part is None and trace.values:
            takes_part = trace.traces_call((args, kwargs)) if is_call else None
            if takes_part is False:  # an eager call, so all that it does is eager, with the traced model too
                return Scope({trace: False}).run(untraced, module, *args, **kwargs)
            # With nothing else to go by, a use of the traced model is traced, as on stock.
            takes_part = takes_part or trace.owns(module)
            if takes_part and is_call:
                trace.join()
        return (traced if takes_part else untraced)(module, *args, **kwargs)

    return method


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    kind = type(value)  # isinstance could run a stranger's code
    if issubclass(kind, dict):
        items = dict.values(value)
    elif hasattr(kind, "__dataclass_fields__"):
        items = getattr(value, "__dict__", {}).values()
    elif issubclass(kind, list | tuple):
        items = value
    else:
        yield value
        return
    for item in list(islice(items, 32)) if depth else ():
        yield from _leaves(item, depth - 1)
