"""Notes a call that the `fail_on_recompile` stance rejects. It loads only if the program sets that stance."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Edits
from autopatch.patches.dynamo import entries, frames

_MESSAGE = "Detected recompile when torch.compile stance is 'fail_on_recompile'"


# When a callback raises, dynamo's C code never frees it. So later calls use that one again, by its backend's id.
_have_raised: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def rejected_calls(eval_frame: Any, edits: Edits) -> None:
    @edits.replacing(eval_frame, "_callback_from_stance", "callback")
    def callback_from_stance(callback: Any) -> Any:
        chosen = callback_from_stance.__wrapped__(callback)
        if not (chosen and edits.is_on and eval_frame._stance.stance == "fail_on_recompile") or chosen is callback:
            return chosen
        return _have_raised.get(id(callback)) or _NotingCallback(chosen, callback)


class _NotingCallback:
    def __init__(self, reject: Callable[..., Any], callback: Any) -> None:
        self._reject = reject
        self._callback = callback
        for link in entries.BACKEND_LINKS:  # dynamo's lookup finds the backend through this attribute
            if hasattr(reject, link):
                setattr(self, link, getattr(reject, link))

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return frames.as_called_by(sys._getframe(1), self._reject)(frame, *args, **kwargs)
        except RuntimeError as error:
            if str(error).startswith(_MESSAGE):
                _have_raised[id(self._callback)] = self
                failures = str(error).partition("guard failure(s):")[2].split("\n    - ")[1:]  # one for each entry
                cause = events.first_guard(failures[0] if failures else "", frame.f_code)
                name = events.function_name(frame.f_code)
                events.add("compile", name, 0.0, cause, "rejected", reason="the stance is fail_on_recompile")
            raise
