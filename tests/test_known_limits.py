"""Each limit in docs/limits.md fails as described there, and its workaround works. The GPU's are in test_gpu.py."""

import random

import pytest
import torch
from support import Pause, Task, on_thread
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


@pytest.mark.parametrize("way", ["original", pytest.param("set_stance", marks=limit("set_stance is process-wide"))])
def test_running_eagerly_on_one_thread_leaves_the_others_compiled(way):
    def eagerly():
        if way == "original":
            return pause(plain(torch.ones(1)))
        with torch.compiler.set_stance("force_eager"):
            return pause(compiled(torch.ones(1)))

    plain, backend, pause = new_function(), Backend(), Pause()
    compiled = torch.compile(plain, backend=backend)
    eager = Task(eagerly)
    with pause:
        on_thread(compiled, torch.ones(1))
    assert (eager.result(), len(backend.runs)) == (2, 1)
