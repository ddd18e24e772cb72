"""Patch `kernel-compile-once`: threads that launch one cold `@triton.jit` kernel share its compile.

Upstream: each thread that misses the kernel's cache compiles it, and they slow each other down.
Patch: the others wait for the first thread's kernel. If that compile fails, they all compile at once, as on stock.
Fallback: stands aside on an untested release, and declines if `_do_compile` has changed shape.
Remove when: Triton lets one thread compile each key.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, Hold, single_flight
from autopatch.core.scopes import here
from autopatch.core.steps import Step, pass_on
from autopatch.patches.dynamo.own_frames import never_compiled
from autopatch.patches.fx.tracing_lock import has_compile_lock

_COMPILING = Activity("compile of a Triton kernel", lambda holder: locks.SHORT_WAIT, "Both compile it, as on stock.")


def apply(triton: Any, edits: Edits) -> None:
    if not hasattr(triton.runtime.JITFunction, "_do_compile"):
        raise NotNeeded("Triton 3.4 has no method that only a miss calls")
    follow_helpers(edits)
    never_compiled(edits.wrap(triton.runtime, "JITFunction._do_compile", _compile_once))


def _compile_once(jit: Any, /, key: Any, signature: Any, device: Any, *args: Any, **kwargs: Any) -> Step:
    # A thread that holds another lock waits for no kernel, whose compiling thread may want that lock.
    if has_compile_lock() or any(isinstance(scope, Hold) and scope.values for scope in here.scopes):
        return pass_on()
    hold = Hold(_COMPILING)

    def wait_or_compile() -> Step:
        hold.acquire(single_flight((id(jit), device, key)))
        if (kernel := jit.device_caches[device][0].get(key)) is not None:
            return kernel
        if hold.has_waited:  # that thread has failed, and the waiters must not try one after another
            hold.release()
        return (yield)

    return hold.around(wait_or_compile())
