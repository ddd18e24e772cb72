"""One wrapper for each attribute."""

import functools
from types import SimpleNamespace

import pytest

from autopatch.core.edits import Declined, Edits

pytestmark = pytest.mark.harmless


def wrap(owner, edits):
    stock = owner.function

    @edits.replacing(owner, "function")
    def wrapper():
        return stock(), *sorted(wrapper.patches)


def test_a_second_wrapper_is_refused():
    wrap(owner := SimpleNamespace(function=int), Edits("first"))
    with pytest.raises(Declined, match="function is already replaced, for first"):
        Edits("second").replacing(owner, "function")(lambda: None)
    assert owner.function() == (0, "first")


def test_patches_share_one_wrapper_until_the_last_leaves():
    owner, first, second = SimpleNamespace(function=int), Edits("first"), Edits("second")
    wrap(owner, first), wrap(owner, second)
    assert owner.function() == (0, "first", "second")
    first.undo()
    assert owner.function() == (0, "second")
    second.undo()
    assert owner.function is int


def test_beneath_another_librarys_wrapper_ours_passes_through_for_good():
    wrap(owner := SimpleNamespace(function=int), edits := Edits("first"))
    owner.function = functools.partial(owner.function)
    edits.undo()
    assert owner.function() == 0
    wrap(owner, Edits("first"))
    assert owner.function() == (0, "first")
