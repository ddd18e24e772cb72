"""Our wrappers of the two functions that make a stance and act on it. Both can run at each call, so they are plain."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from autopatch.core.edits import Edits

_ATTEMPTS = 8

before_set_stance: list[Callable[[str], object]] = []  # each gets the name of the stance that is about to be set
# Each gets torch.compile's callback and the one that the stance has chosen, and returns the one to use.
after_choice: list[Callable[[Any, Any], Any]] = []


def new_stances(edits: Edits) -> None:
    @edits.replacing(sys.modules["torch._dynamo.decorators"], "set_stance.__init__")
    def __init__(self: Any, /, stance: str = "default", *args: Any, **kwargs: Any) -> None:
        for notice in before_set_stance:
            notice(stance)
        __init__.__wrapped__(self, stance, *args, **kwargs)


def stance_choices(edits: Edits) -> None:
    """Each compiled call passes this. So a patch shares it only once the program has set a stance that needs it."""

    eval_frame = sys.modules["torch._dynamo.eval_frame"]

    @edits.replacing(eval_frame, "_callback_from_stance")
    def callback_from_stance(callback: Any, *args: Any, **kwargs: Any) -> Any:
        attempts_left = _ATTEMPTS
        while True:
            stance = eval_frame._stance
            own = stance.__dict__ if isinstance(stance, threading.local) else None
            try:
                if own is not None:  # a thread's own stance takes a call to find, and dynamo reads it up to five times
                    own["stance"] = stance.stance
                chosen = callback_from_stance.__wrapped__(callback, *args, **kwargs)
                break
            except RuntimeError as error:
                # Dynamo compares the stance with one name after another, and raises if a thread changes it meanwhile.
                attempts_left -= 1
                if not attempts_left or not str(error).startswith("invalid torch.compile stance"):
                    raise
            finally:
                if own is not None:
                    own.pop("stance", None)
        for step in after_choice:
            chosen = step(callback, chosen)
        return chosen
