"""Random numbers that other threads draw during a compile. tests/parity has the programs that draw on one thread."""

import random

import pytest
import torch
from support import Pause, Task, messages
from torch_support import Backend, new_function

DRAWS = {"torch": lambda: torch.rand(4).tolist(), "random": random.random}


def draw_beside(draw, in_backend=int, then=None):
    pause = Pause()
    backend = Backend(lambda: (in_backend(), pause()), then)
    compiling = Task(torch.compile(new_function(), backend=backend), torch.ones(1))
    with pause:
        during = draw()
    compiling.result()
    return during


@pytest.mark.parametrize("then", [None, "aot_eager"])
@pytest.mark.parametrize("library", DRAWS)
def test_they_do_not_come_again(library, then, caplog):
    (other,) = DRAWS.keys() - {library}
    during = draw_beside(DRAWS[library], in_backend=DRAWS[other], then=then)
    assert (DRAWS[library]() != during, messages(caplog)) == (True, [])


@pytest.mark.slow
def test_a_thread_that_draws_all_the_time_gets_its_seeds_numbers():
    def numbers(go_on):
        random.seed(1), torch.manual_seed(1)
        return [[draw() for draw in DRAWS.values()] for _ in iter(go_on, False)]

    def compile_some():
        for _ in range(3):
            torch.compile(lambda x: torch.dropout(x, 0.5, False) + 1, backend="aot_eager")(torch.ones(1))
            torch.compiler.reset()

    task = Task(compile_some)
    beside = numbers(lambda: not task.done())
    assert beside == numbers(iter([True] * len(beside) + [False]).__next__)


@pytest.mark.parametrize("library", DRAWS)
def test_a_compile_that_drew_restores_as_on_stock_and_warns_once(library, caplog):
    for _ in range(2):
        random.seed(0), torch.manual_seed(0)
        first = DRAWS[library]()
        random.seed(0), torch.manual_seed(0)
        draw_beside(DRAWS[library], in_backend=DRAWS[library])
        assert DRAWS[library]() == first
    assert ["both drew" in message for message in messages(caplog)] == [True]
