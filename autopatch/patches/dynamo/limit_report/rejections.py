"""Notes a call that the `fail_on_recompile` stance rejects."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.patches.dynamo import entries, frames, stance_hooks

_MESSAGE = "Detected recompile when torch.compile stance is 'fail_on_recompile'"


# When a callback raises, dynamo's C code never frees it. So later calls use that one again, by its backend's id.
_have_raised: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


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
        try:
            return reject(frame, *args, **kwargs)
        except RuntimeError as error:
            if str(error).startswith(_MESSAGE):
                _have_raised[id(self._callback)] = self
                failures = str(error).partition("guard failure(s):")[2].split("\n    - ")[1:]  # one for each entry
                cause = events.first_guard(failures[0] if failures else "", frame.f_code)
                name = events.function_name(frame.f_code)
                events.add("compile", name, 0.0, cause, "rejected", reason="the stance is fail_on_recompile")
            raise
