"""The FX traces that are under way, and which of them a thread takes part in."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from threading import get_ident
from types import FrameType
from typing import Any

from ..core.work import TRACE, Work, Works, here

_under_way: dict[Work, tuple[Any, Works]] = {}  # each trace's tracer, and all the work that it is part of
ended = 0


@contextmanager
def tracing(tracer: Any) -> Iterator[None]:
    global ended
    with Work({TRACE: (token := object()), token: True}) as trace:
        _under_way[trace] = tracer, here.works
        try:
            yield
        finally:
            del _under_way[trace]
            ended += 1


def works() -> Works:
    """This thread's work, and that of a trace whose proxies it holds: they can reach any thread, as through a queue."""
    for trace, (tracer, theirs) in reversed(_under_way.copy().items()):
        if trace.thread != get_ident() and trace not in here.works and _holds_proxies(tracer):
            return here.works + theirs
    return here.works


def _holds_proxies(tracer: Any) -> bool:
    torch = sys.modules["torch"]
    if hasattr(tracer, "tensor_tracker"):  # make_fx hands out none, but autograd's threads get its mode
        return getattr(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY), "tracer", None) is tracer

    def holds(value: Any, depth: int) -> bool:
        kind = type(value)  # isinstance could run a stranger's code
        if issubclass(kind, torch.fx.Proxy):
            return vars(value).get("tracer") is tracer
        if issubclass(kind, dict):
            value = dict.values(value)
        elif hasattr(kind, "__dataclass_fields__"):
            value = getattr(value, "__dict__", {}).values()
        elif not issubclass(kind, list | tuple):
            return False
        return depth > 0 and any(holds(item, depth - 1) for item in list(islice(value, 32)))

    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_function = frame.f_code.co_flags & 1 and frame.f_globals is not globals()  # a module's names are everyone's
        if is_function and any(holds(value, 3) for value in list(frame.f_locals.values())):
            return True
        frame = frame.f_back
    return False
