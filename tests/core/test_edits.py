"""Steps share one wrapper, and each can leave by itself."""

import functools
import itertools
from types import SimpleNamespace

import pytest

from autopatch.core.edits import Edits
from autopatch.core.steps import with_arguments

pytestmark = pytest.mark.harmless


def stock():
    return ""


def with_a_step(owner, edits, letter):
    def add_letter():
        return (yield) + letter

    edits.wrap(owner, "function", add_letter)


def with_a_plain_function(owner, edits, letter):
    @edits.replacing(owner, "function")
    def wrapper():
        return wrapper.__wrapped__() + (letter if edits.is_on else "")


each_way = pytest.mark.parametrize("wrap", [with_a_step, with_a_plain_function])


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_steps_leave_in_any_order(order):
    owner, patches = SimpleNamespace(function=stock), {letter: Edits() for letter in "abc"}
    for letter, edits in patches.items():
        with_a_step(owner, edits, letter)
    for letter in order:
        assert owner.function() == "".join(patches)
        assert owner.function.__wrapped__ is stock
        patches.pop(letter).undo()
    assert owner.function is stock


@each_way
def test_beneath_another_librarys_wrapper_ours_passes_calls_on(wrap):
    wrap(owner := SimpleNamespace(function=stock), edits := Edits(), "a")
    owner.function = functools.partial(owner.function)
    edits.undo()
    assert owner.function() == ""
    wrap(owner, Edits(), "a")
    assert owner.function() == "a"


def test_groundwork_is_laid_once_and_stays_until_its_last_user_ends():
    def lay(owner, edits):
        with_a_step(owner, edits, "a")

    owner, first, second = SimpleNamespace(function=stock), Edits(), Edits()
    for edits in (first, second, second):
        edits.share(lay, owner)
    first.undo()
    assert owner.function() == "a"
    second.undo()
    assert owner.function is stock


def wrapped(function, *steps):
    owner = SimpleNamespace(function=function)
    for step in steps:
        Edits().wrap(owner, "function", step)
    return owner.function


def test_a_step_can_change_repeat_or_answer_a_call():
    def twice(number):
        return (yield) + (yield with_arguments(number + 1))

    def not_for_zero(number):
        return (yield) if number else "nothing"

    function = wrapped(lambda number: [number], twice, not_for_zero)
    assert (function(1), function(number=3), function(0)) == ([1, 2], [3, 4], "nothing")


@pytest.mark.parametrize("kind", [ValueError, StopIteration, KeyboardInterrupt, GeneratorExit])
def test_upstreams_error_passes_every_step_unchanged_with_one_frame_of_ours(kind):
    def clean_up():
        try:
            return (yield)
        finally:
            cleaned.append(True)

    def fail():
        raise error

    error, cleaned = kind(), []
    with pytest.raises(kind) as caught:
        wrapped(fail, clean_up, clean_up)()
    assert caught.value is error
    assert error.__context__ is None
    assert len(cleaned) == 2
    assert [entry.name for entry in caught.traceback[1:]] == ["function", "fail"]


def test_wrong_arguments_get_upstreams_own_error():
    def step(number):
        return (yield)

    def upstream(number):
        return number

    with pytest.raises(TypeError, match="upstream"):
        wrapped(upstream, step)(1, 2)
