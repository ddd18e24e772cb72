"""Wrappers stack, and each can leave by itself."""

import functools
import itertools
from types import SimpleNamespace

import pytest

from autopatch.core.edits import Edits

pytestmark = pytest.mark.harmless


def stock():
    return ""


def with_wrapt(owner, edits, letter):
    edits.wrap(owner, "function", lambda wrapped, instance, args, kwargs: wrapped() + letter)


def with_a_plain_function(owner, edits, letter):
    @edits.replacing(owner, "function")
    def wrapper():
        return wrapper.__wrapped__() + (letter if edits.is_on else "")


each_way = pytest.mark.parametrize("wrap", [with_wrapt, with_a_plain_function])


@each_way
@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_wrappers_leave_in_any_order(wrap, order):
    owner, patches = SimpleNamespace(function=stock), {letter: Edits() for letter in "abc"}
    for letter, edits in patches.items():
        (with_wrapt if letter == "b" else wrap)(owner, edits, letter)
    for letter in order:
        assert owner.function() == "".join(patches)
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
        with_wrapt(owner, edits, "a")

    owner, first, second = SimpleNamespace(function=stock), Edits(), Edits()
    for edits in (first, second, second):
        edits.share(lay, owner)
    first.undo()
    assert owner.function() == "a"
    second.undo()
    assert owner.function is stock
