"""Each limit in docs/limits.md fails as described there, and its workaround works."""

import random

import pytest
import torch
from support import Pause, Task
from torch_support import Backend, new_function

pytestmark = pytest.mark.harmless


def limit(reason):
    return pytest.mark.xfail(strict=True, reason=reason)


@pytest.mark.parametrize("own_generator", [True, pytest.param(False, marks=limit("a compile rewinds global streams"))])
@pytest.mark.parametrize("library", ["torch", "random"])
def test_random_numbers_drawn_beside_a_compile_are_not_drawn_again(library, own_generator):
    generator, stream = (torch.Generator(), random.Random()) if own_generator else (None, random)
    draw = stream.random if library == "random" else lambda: torch.rand(4, generator=generator).tolist()
    pause = Pause()
    compiling = Task(torch.compile(new_function(), backend=Backend(pause)), torch.ones(1))
    with pause:
        during = draw()
    compiling.result()
    assert draw() != during
