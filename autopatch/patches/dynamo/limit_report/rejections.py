"""Notes a call that the `fail_on_recompile` stance rejects."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from autopatch.core import events, recording
from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.patches.dynamo import entries, frames, stance_hooks

from . import uncompiled
from .compiles import Compile
from .failed_guards import Variant

_MESSAGE = "Detected recompile when torch.compile stance is 'fail_on_recompile'"


# When a callback raises, dynamo's C code never frees it. So later calls use that one again, by its backend's id.
_have_raised: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_causes: dict[int, tuple[str, str, dict[str, Any]]] = {}  # by the hash of dynamo's message, which may have user data


def rejected_calls(edits: Edits) -> None:
    eval_frame = sys.modules["torch._dynamo.eval_frame"]
    expect(eval_frame, "_stance.stance")

    def note_rejections(callback: Any, chosen: Any) -> Any:
        if not chosen or chosen is callback or eval_frame._stance.stance != "fail_on_recompile":
            return chosen
        return _have_raised.get(id(callback)) or _NotingCallback(chosen, callback)

    edits.share(stance_hooks.stance_choices)
    edits.add(stance_hooks.after_choice, note_rejections)


class _NotingCallback:
    def __init__(self, reject: Callable[..., Any], callback: Any) -> None:
        self._reject = reject
        self._callback = callback
        for link in entries.BACKEND_LINKS:  # dynamo's lookup finds the backend through this attribute
            if hasattr(reject, link):
                setattr(self, link, getattr(reject, link))

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        reject = frames.as_disabled(self._reject) if frames.is_disabling(sys._getframe(1)) else self._reject
        if uncompiled.has_hit_a_limit:
            uncompiled.take_back(frame.f_code)
        try:
            return reject(frame, *args, **kwargs)
        except RuntimeError as error:
            if str(error).startswith(_MESSAGE):
                _have_raised[id(self._callback)] = self
                _note(frame, str(error))
            raise


@recording.guard
def _note(frame: Any, message: str) -> None:
    """A server may reject many calls for one reason, so we look for its cause only once."""
    key = hash(message)
    if (known := _causes.get(key)) is None:
        rejected = Compile(frame.f_code, frame.f_locals)
        reasons = message.partition("guard failure(s):")[2].split("\n    - ")[1:]  # one for each entry
        for entry, reason in zip(entries.of(frame.f_code), reasons, strict=False):
            rejected.variants.append(Variant(entry.guard_manager, frame.f_locals, reason))
        rejected.find_cause()
        rejected.scope.close()
        if len(_causes) >= events.MOST_ENTRIES:
            _causes.clear()
        known = _causes[key] = rejected.function.name, rejected.cause, rejected.details
    name, cause, details = known
    events.add("compile", name, 0.0, cause, "rejected", reason="the stance is fail_on_recompile", **details)
