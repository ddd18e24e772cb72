"""Runs the steps that patches have added to an upstream function, from one frame.

A step is a generator function with the upstream function's leading parameters. Its `yield` runs the remaining steps
and upstream's function, and then gives their result or raises their error:

    def _write_whole(graph, /, *args, **kwargs):
        path = yield
        check(path)
        return path

A step may yield `with_arguments(...)` to change the call, yield again to repeat it, or return without yielding to
answer it. A generator that has yielded is not on the stack. So the user's tracebacks, and dynamo, see one frame of
ours however many patches take part.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Step = Generator[Any, Any, Any]  # it yields None, or what `with_arguments` returns
StepFunction = Callable[..., Step]


def with_arguments(*args: Any, **kwargs: Any) -> tuple[Args, Kwargs]:
    return args, kwargs


def pass_on() -> Step:
    return (yield)


def answer(result: Any) -> Step:
    """Return a step that answers the call at once."""
    yield from ()
    return result


def with_ending(step: Step | None, at_end: Callable[[Any, BaseException | None], object]) -> Step:
    """Run a step, or else the wrapped call. Then show its result or its error to `at_end`."""
    try:
        result = (yield) if step is None else (yield from step)
    except GeneratorExit:
        raise
    except BaseException as error:
        at_end(None, error)
        raise
    at_end(result, None)
    return result


def make_wrapper(upstream: Callable[..., Any], steps: Sequence[StepFunction]) -> Callable[..., Any]:
    """The first step is the outermost. The sequence may change later, and an empty one only passes calls on."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = _Call(tuple(steps), args, kwargs)
        try:
            call.resume(is_descending=True)
            while not call.has_ended:
                try:
                    result = upstream(*call.args, **call.kwargs)
                except BaseException as error:
                    if call.resume(error=error):
                        raise
                else:
                    call.resume(result)
            return call.result
        finally:
            while call.waiting:  # Ctrl-C has landed between two steps
                call.waiting.pop()[0].close()

    return wrapper


class _Call:
    __slots__ = ("args", "has_ended", "kwargs", "result", "steps", "waiting")

    def __init__(self, steps: tuple[StepFunction, ...], args: Args, kwargs: Kwargs) -> None:
        self.steps = steps
        self.args = args
        self.kwargs = kwargs
        self.waiting: list[tuple[Step, Args, Kwargs]] = []  # the steps that have begun, each with its arguments
        self.has_ended = False
        self.result: Any = None

    def resume(self, result: Any = None, error: BaseException | None = None, is_descending: bool = False) -> bool:
        """Run steps until upstream's function is due, or all have ended. Return True if its error has passed them."""
        upstreams_error = error
        upstreams_traceback = None if error is None else error.__traceback__
        try:
            while self.waiting or is_descending:
                if is_descending:
                    if len(self.waiting) == len(self.steps):
                        return False
                    try:
                        step = self.steps[len(self.waiting)](*self.args, **self.kwargs)
                    except BaseException as raised:
                        if not (isinstance(raised, TypeError) and raised.__traceback__.tb_next is None):  # type: ignore[union-attr]
                            error = raised
                            is_descending = False
                            continue
                        step = pass_on()  # the arguments do not fit, and upstream's function will say so
                    self.waiting.append((step, self.args, self.kwargs))
                step, args, kwargs = self.waiting[-1]
                try:
                    request = step.send(result) if error is None else step.throw(error)
                except StopIteration as stop:
                    result = stop.value
                    error = None
                except BaseException as raised:
                    # Python turns a StopIteration that leaves a generator into a RuntimeError.
                    if not (isinstance(error, StopIteration) and raised.__cause__ is error):
                        error = raised
                else:
                    self.args, self.kwargs = request or (args, kwargs)
                    result = error = None
                    is_descending = True
                    continue
                self.waiting.pop()
                is_descending = False
            self.has_ended = True
            self.result = result
            if error is None:
                return False
            if error is not upstreams_error:
                raise error
            error.__traceback__ = upstreams_traceback  # without the steps that it has only passed through
            return True
        finally:
            error = upstreams_error = None  # its traceback may hold this frame, and that cycle would hold the arguments
